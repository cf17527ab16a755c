"""An engine with its reference, and the process that they live in. `Session` is the way to them."""
