"""Where expected outputs come from: one module for each kind of `ReferenceSource`."""

from pathlib import Path

from trtcheck.core import ReferenceSource


def kind_of(path: Path) -> type[ReferenceSource]:
    """The only place that tells the kinds apart. An ONNX file may have any name."""
    from trtcheck.references.onnx import OnnxReference

    return OnnxReference
