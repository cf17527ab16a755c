"""Where expected outputs come from: one module for each kind of `ReferenceSource`.

Each is imported when it is needed, since its library takes seconds to load.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from trtcheck.config.settings import Settings, file_of, is_code, is_onnx
from trtcheck.core import Profile, Signature
from trtcheck.core.extensions import is_function
from trtcheck.references.source import ReferenceSource


def load(path: Path, settings: Settings, profiles: Sequence[Profile]) -> ReferenceSource:
    """A kind that does not name its tensors goes by the engine's `profiles`."""
    if is_onnx(path):
        from trtcheck.references.onnx import OnnxReference

        return OnnxReference(path, settings)
    if not is_code(path):
        from trtcheck.references.other_engine import PlanReference

        return PlanReference(path, settings, profiles[0])
    from trtcheck.references import function

    code = function.code_at(path) if is_function(path) else None
    if code is None or function.is_of_torch(code):
        return function.torch_kind(path)(path, settings, profiles[0], code)
    return function.FunctionReference(path, settings, profiles[0], code)


def read_signature(path: Path) -> Signature:
    """Reads an ONNX file, which need not be able to run."""
    from trtcheck.graph.model import read
    from trtcheck.graph.values import signature_of

    return signature_of(read(path))


def files_of(path: Path) -> list[Path]:
    """What its results depend on, as far as can be told."""
    from trtcheck.graph import model as models

    if is_onnx(path):
        return models.model_files(path)
    return [Path(getattr(sys.modules.get(file_of(path)), "__file__", None) or file_of(path))]
