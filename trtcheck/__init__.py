"""Check TensorRT engines against ONNX Runtime.

The names in ``__all__`` are the public API; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtcheck.core import Profile, Verdict
    from trtcheck.core.errors import TrtcheckError
    from trtcheck.execution.reference import Reference
    from trtcheck.harness.check import Check
    from trtcheck.judge.metric import Metric
    from trtcheck.runtimes.tensorrt.engine import Engine
    from trtcheck.testing import assert_matches, inputs

__all__ = ["Check", "Engine", "Metric", "Profile", "Reference", "TrtcheckError", "Verdict", "assert_matches", "inputs"]

# pytest imports this package at every start, so each module waits until it is named.
_HOMES = {
    **dict.fromkeys(("Profile", "Verdict", "__version__"), "core"),
    **dict.fromkeys(("assert_matches", "inputs"), "testing"),
    "Check": "harness.check",
    "Engine": "runtimes.tensorrt.engine",
    "Metric": "judge.metric",
    "Reference": "execution.reference",
    "TrtcheckError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtcheck' has no attribute {name!r}")
    return getattr(import_module(f"trtcheck.{_HOMES[name]}"), name)
