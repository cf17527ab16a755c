"""Where expected outputs come from: the kinds of `ReferenceSource`.

Each is imported when it is needed, since its library takes seconds to load.
"""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Settings, file_of, is_code, is_onnx
from trtcheck.core import LoadError, Profile, Signature, extensions, nearby
from trtcheck.references.source import ReferenceSource


def load(path: Path, settings: Settings, profiles: Sequence[Profile]) -> ReferenceSource:
    """A kind that does not name its tensors goes by the engine's `profiles`."""
    if is_onnx(path):
        from trtcheck.references.onnx import OnnxReference

        return OnnxReference(path, settings)
    from trtcheck.references.opaque import FunctionReference, PlanReference

    if not is_code(path):
        return PlanReference(path, settings, profiles[0])
    code = None
    if extensions.is_function(path):
        code = _code_at(path)
        torch = sys.modules.get("torch")
        if not (torch and isinstance(code, torch.nn.Module | torch.export.ExportedProgram)):
            return FunctionReference(path, settings, profiles[0], code)
    try:
        from trtcheck.references.torch import TorchReference
    except ImportError as error:
        raise LoadError(f"{path} needs torch ({error}). Install the version that saved it.") from None
    return TorchReference(path, settings, profiles[0], code)


def _code_at(path: Path) -> Any:
    """A class, or a function that takes nothing, is called to make the reference."""
    code = extensions.named(str(path))
    if inspect.isclass(code) or (inspect.isfunction(code) and not inspect.signature(code).parameters):
        with extensions.blaming(nearby(path), LoadError):
            code = code()
    if not callable(code):
        raise LoadError(f"{path} gives a {type(code).__name__}. Name a function of the inputs, or a torch module.")
    return code


def read_signature(path: Path) -> Signature:
    """Reads an ONNX file, which need not be able to run."""
    from trtcheck.graph.model import read
    from trtcheck.graph.values import signature_of

    return signature_of(read(path))


def files_of(path: Path) -> list[Path]:
    """Gives the files that its results depend on, as far as can be told."""
    from trtcheck.graph.model import model_files

    if is_onnx(path):
        return model_files(path)
    name = file_of(path)
    return [Path(getattr(sys.modules.get(name), "__file__", None) or name)]
