"""The double as TensorRT-RTX, whose contexts can share a runtime cache."""

from tensorrt import *  # noqa: F403
from tensorrt import __version__  # noqa: F401
