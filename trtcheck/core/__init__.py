"""Values and protocols that every other package shares. It imports none of them."""

__version__ = "0.1.0"
