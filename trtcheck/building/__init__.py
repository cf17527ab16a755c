"""Building an engine again: the settings that it was shipped with, conversions, and the builder."""
