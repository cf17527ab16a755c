"""A stand-in for cuda-bindings. `cuda` itself is a namespace package, here as in NVIDIA's."""

import os

__version__ = os.environ.get("DOUBLE_BINDINGS", "13.0.double")
