"""Check TensorRT engines against ONNX Runtime.

The names in ``__all__`` are the public API; every submodule is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtcheck.core import __version__ as __version__
from trtcheck.core.errors import TrtcheckError

if TYPE_CHECKING:
    from trtcheck.compare.metric import Metric
    from trtcheck.core.specs import Profile
    from trtcheck.core.verdict import Verdict
    from trtcheck.execution.reference import Reference
    from trtcheck.harness.check import Check
    from trtcheck.runtimes.tensorrt.engine import Engine
    from trtcheck.testing import assert_matches, inputs

__all__ = ["Check", "Engine", "Metric", "Profile", "Reference", "TrtcheckError", "Verdict", "assert_matches", "inputs"]

# pytest imports this package at every start, so the heavy modules wait until they are named.
_HOMES = {
    "Check": "harness.check",
    "Metric": "compare.metric",
    "Verdict": "core.verdict",
    "Engine": "runtimes.tensorrt.engine",
    "Profile": "core.specs",
    "Reference": "execution.reference",
    "assert_matches": "testing",
    "inputs": "testing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtcheck' has no attribute {name!r}")
    return getattr(import_module(f"trtcheck.{_HOMES[name]}"), name)
