"""Check TensorRT engines against ONNX Runtime.

The names in ``__all__`` are the public API; every submodule is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtcheck.core.errors import TrtcheckError

if TYPE_CHECKING:
    from trtcheck.core.specs import Profile
    from trtcheck.references.onnx import Reference
    from trtcheck.runtimes.tensorrt.engine import Engine
    from trtcheck.testing import assert_matches, inputs

__version__ = "0.1.0"
__all__ = ["Engine", "Profile", "Reference", "TrtcheckError", "assert_matches", "inputs"]

# pytest imports this package at every start, so the heavy modules wait until they are named.
_HOMES = {
    "Engine": "runtimes.tensorrt.engine",
    "Profile": "core.specs",
    "Reference": "references.onnx",
    "assert_matches": "testing",
    "inputs": "testing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtcheck' has no attribute {name!r}")
    return getattr(import_module(f"trtcheck.{_HOMES[name]}"), name)
