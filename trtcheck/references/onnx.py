"""The reference: an ONNX file computed in float32, and the other opinions that a verdict may need."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from trtcheck.compare.judge import Judge
from trtcheck.config.settings import OutputRule
from trtcheck.core import dtypes
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import InputError, LoadError, RunError, suggest
from trtcheck.core.facts import InputFact
from trtcheck.core.precision import DEFAULT, QUANTIZED, ROUNDOFF, coarsest
from trtcheck.core.verdict import Verdict
from trtcheck.graph import model as models
from trtcheck.graph import rounding
from trtcheck.graph.flow import Flow
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import QUANTIZERS, graph_precisions, output_facts
from trtcheck.graph.widen import widen
from trtcheck.runtimes import ort

_OLDEST_OPSET = 11  # The rounded graphs use Range and Round.


class Reference:
    """An ONNX model, run by ONNX Runtime with float16 and bfloat16 widened to float32.

    `precision` is that of the engine it will be compared with; by default the graph's own, or tf32.
    `device` is "auto", for the CUDA provider where it works, or "cpu".
    """

    def __init__(self, path: str | os.PathLike[str], *, precision: str | None = None, device: str = "auto") -> None:
        for value, choices in ((precision or DEFAULT, ROUNDOFF), (device, ("auto", "cpu"))):
            if value not in choices:
                raise InputError(f"{value!r} is not known. {suggest(value, choices)}")
        self.path = Path(path)
        self._model = models.load(self.path)
        self._flow = Flow(self._model)
        self.signature = self._flow.signature
        for spec in self.signature.outputs.values():
            if spec.dtype in ("sequence", "map", "optional"):
                raise LoadError(f"{self.path}: the output {spec.name!r} is a {spec.dtype}. Export tensors only.")
        widen(self._model)
        provider = ort.CUDA if device == "auto" and ort.cuda_works() else ort.CPU
        self._session = ort.Session(models.copy_of(self._model), self.path, provider=provider)
        self.runtime = ort.label(self._session.provider)
        self._own_precisions = graph_precisions(self._flow)
        self._output_facts = output_facts(self._flow)
        rankings = (fact.ranking for fact in self._output_facts.values() if fact.ranking)
        self._scores = sorted({ranking.scores for ranking in rankings} - set(self.signature.outputs))
        self._expect(precision or coarsest(self._own_precisions) or DEFAULT)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs as NumPy arrays. Those that the model has as float16 or bfloat16 are float32."""
        self.signature.check_names(inputs)
        return self._session.run(inputs)

    def _expect(
        self,
        precision: str,
        seen: frozenset[str] = frozenset(),
        ranges: Mapping[str, tuple[float, float]] | None = None,
        rules: Mapping[str, OutputRule] | None = None,
    ) -> None:
        """Set what is known of the engine: its precision, the others `seen` in it, its calibrated ranges."""
        self.precision = precision
        floats, quantize = precision, None
        if precision in QUANTIZED:
            floats = coarsest((seen | self._own_precisions) - set(QUANTIZED)) or DEFAULT
            quantize = None if any(node.op_type in QUANTIZERS for node in self._flow.nodes) else precision
        self._rounding = rounding.Rounding(floats, quantize, ranges or {})
        self._variants: dict[str, ort.Session | None] = {}
        self._problem = ""
        self._judge = Judge(precision, rules or {}, self._output_facts, ROUNDOFF[quantize or floats])

    @functools.cached_property
    def _input_facts(self) -> dict[str, InputFact]:
        return input_facts(self._flow)

    def _verdict(
        self, actual: Tensors, inputs: Tensors, expected: Tensors | None = None, thorough: bool = False
    ) -> Verdict:
        expected = self.run(inputs) if expected is None else expected
        return self._judge.compare(actual, expected, Opinions(self, inputs), thorough)

    def _variant(self, kind: str) -> ort.Session | None:
        """The unoptimized session for the "exact", "rounded" or "probe" graph, if it can be made."""
        if kind not in self._variants:
            try:
                self._variants[kind] = ort.Session(
                    self._rewritten(kind),
                    self.path,
                    provider=ort.CPU if kind == "exact" else self._session.provider,
                    optimize=False,
                    names=[*self.signature.outputs, *self._scores],
                )
            except (LoadError, RuntimeError, onnx.version_converter.ConvertError) as error:
                self._variants[kind] = None
                self._problem = f"the {kind} graph cannot be run: {error}"
        return self._variants[kind]

    def _rewritten(self, kind: str) -> ModelProto:
        model, flow = models.copy_of(self._model), self._flow
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        if kind != "exact" and opset < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
            model.ir_version = max(model.ir_version, 6)
            flow = Flow(model)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._scores)
        return model if kind == "exact" else rounding.rounded(model, flow, self._rounding, probe=kind == "probe")


class Opinions:
    """Further runs of the reference on one case. Each gives None where the graph cannot be run so."""

    def __init__(self, reference: Reference, inputs: Tensors) -> None:
        self._reference, self._inputs = reference, inputs

    def exact(self) -> Tensors | None:
        return self._run("exact", self._inputs)

    def rounded(self) -> Tensors | None:
        return self._run("rounded", self._inputs)

    def probe(self, salt: int, gain: float, headroom: float = 1.0) -> Tensors | None:
        rng = np.random.default_rng(salt)
        settings = {
            rounding.GAIN: gain,
            rounding.SALT: rng.uniform(50, 150),
            rounding.CEILING: rounding.FLOAT16_MAX / headroom,
        }
        inputs = {name: _jitter(value, rng) for name, value in self._inputs.items()}
        return self._run("probe", {**inputs, **{name: np.array(value, np.float32) for name, value in settings.items()}})

    def _run(self, kind: str, inputs: Tensors) -> Tensors | None:
        session = self._reference._variant(kind)
        try:
            return session.run(inputs) if session else None
        except RunError:
            return None


def _jitter(value: Array, rng: np.random.Generator) -> Array:
    """Move the last bits. That shows a cancellation inside one operator, as in normalizing a constant."""
    if not dtypes.is_float(value):
        return value
    wide = value.astype(np.float32)
    moved = wide * (1 + np.float32(2**-21) * rng.standard_normal(wide.shape, np.float32))
    return np.where(wide == np.round(wide), wide, moved)
