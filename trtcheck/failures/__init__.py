"""A failure from its finding to its bundle: shrinking it, telling it, storing it and trying it again."""
