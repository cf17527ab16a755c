"""A few small models to try trtcheck on."""
