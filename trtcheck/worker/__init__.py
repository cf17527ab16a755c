"""The process that owns the GPU, and the handle on it."""
