"""Check TensorRT engines against ONNX Runtime.

The names in ``__all__`` are the public API; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtcheck.checks.added import Check
    from trtcheck.core import Profile, Verdict
    from trtcheck.core.errors import TrtcheckError
    from trtcheck.judge.metrics import Metric
    from trtcheck.runtimes.tensorrt.engine import Engine
    from trtcheck.testing import Reference, assert_matches, inputs

__all__ = ["Check", "Engine", "Metric", "Profile", "Reference", "TrtcheckError", "Verdict", "assert_matches", "inputs"]

# pytest imports this package at every start, so each module waits until it is named.
_HOMES = {
    **dict.fromkeys(("Profile", "TrtcheckError", "Verdict", "__version__"), "core"),
    **dict.fromkeys(("Reference", "assert_matches", "inputs"), "testing"),
    "Check": "checks.added",
    "Engine": "runtimes.tensorrt.engine",
    "Metric": "judge.metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtcheck' has no attribute {name!r}")
    return getattr(import_module(f"trtcheck.{_HOMES[name]}"), name)
