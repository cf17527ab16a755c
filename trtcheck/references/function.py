"""A Python function as the reference: from a dict of arrays to a dict or a sequence of them, or to one alone."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Settings
from trtcheck.core import Array, EnginePrecision, LoadError, Profile, RunError, Tensors, extensions, nearby
from trtcheck.judge.tolerance import Variants
from trtcheck.references.opaque import OpaqueReference, Shaken
from trtcheck.references.source import ReferenceSource


def code_at(path: Path) -> Any:
    """A class, or a function that takes nothing, is called to make the reference."""
    code = extensions.named(str(path))
    if inspect.isclass(code) or (inspect.isfunction(code) and not inspect.signature(code).parameters):
        with extensions.blaming(nearby(path), LoadError):
            code = code()
    if not callable(code):
        raise LoadError(f"{path} gives a {type(code).__name__}. Name a function of the inputs, or a torch module.")
    return code


def is_of_torch(code: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(code, torch.nn.Module | torch.export.ExportedProgram))


def torch_kind(path: Path) -> Callable[[Path, Settings, Profile, Any], ReferenceSource]:
    try:
        from trtcheck.references.torch import TorchReference
    except ImportError as error:
        raise LoadError(f"{path} needs torch ({error}). Install the version that saved it.") from None
    return TorchReference


class FunctionReference(OpaqueReference):
    runtime = "a Python function"

    def __init__(self, path: Path, settings: Settings, like: Profile, function: Callable[[Tensors], Any]) -> None:
        super().__init__(path, settings, like)
        self._function = function

    def compute(self, inputs: dict[str, Array]) -> Mapping[str, Any] | Sequence[Any]:
        with extensions.blaming(nearby(self.path), RunError):
            results = self._function(inputs)
        return results if isinstance(results, Mapping | list | tuple) else [results]

    def variants(self, precision: EnginePrecision) -> Variants:
        return _ShakenWithin(self, precision)


class _ShakenWithin(Shaken):
    """What the function leaves to torch is rounded too."""

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        with contextlib.ExitStack() as stack:
            if sys.modules.get("torch"):
                from trtcheck.references.torch_rounding import Rounding

                stack.enter_context(Rounding(self.precision.floats, salt=salt, gain=gain).applied())
            return super().probe(inputs, salt=salt, gain=gain)
