"""The worker's side of a check: what is loaded, a context and its calls."""
