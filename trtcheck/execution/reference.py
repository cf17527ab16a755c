"""`trtcheck.Reference`: a reference for users' own tests, with the judge that goes with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from trtcheck.cases.feeds import masks_of
from trtcheck.config.settings import Settings
from trtcheck.core import Array, ReferenceSource
from trtcheck.core.errors import InputError, suggest
from trtcheck.core.precision import DEFAULT, ROUNDOFF, EnginePrecision, coarsest
from trtcheck.judge.verdict import Judge


class Reference:
    """An ONNX model, run by ONNX Runtime with float16 and bfloat16 widened to float32.

    `precision` is that of the engine it will be compared with; by default the graph's own, or tf32.
    `device` is "auto", for the CUDA provider where it works, or "cpu".
    """

    def __init__(self, path: str | os.PathLike[str], *, precision: str | None = None, device: str = "auto") -> None:
        from trtcheck.references.onnx import OnnxReference

        for value, choices in ((precision or DEFAULT, ROUNDOFF), (device, ("auto", "cpu"))):
            if value not in choices:
                raise InputError(f"{value!r} is not known. {suggest(value, choices)}")
        source = OnnxReference(Path(path), Settings(reference_device=cast(Any, device)))
        name = precision or coarsest(source.arithmetic.precisions) or DEFAULT
        variants = source.variants(EnginePrecision(name, shown=source.arithmetic))
        masks = masks_of(source.signature, source.input_facts or {}, {})
        self._use(source, Judge(variants, facts=source.output_facts, masks=masks))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs as NumPy arrays. Those that the model has as float16 or bfloat16 are float32."""
        return self.source.run(inputs)

    def _use(self, source: ReferenceSource, judge: Judge) -> None:
        self.source, self.judge, self.precision = source, judge, judge.variants.precision.name
        self.path, self.signature, self.runtime = source.path, source.signature, source.runtime


class EngineReference(Reference):
    """For a fixture, whose engine has its reference and its judge already."""

    def __init__(self, source: ReferenceSource, judge: Judge) -> None:
        self._use(source, judge)
