"""A supervised process that runs functions, and the handle on it. It knows nothing of engines."""
