"""An ONNX file as the reference, run by ONNX Runtime with float16 and bfloat16 widened to float32."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from trtcheck.core import Array, ReferenceSource, Shape, Signature, Tensors, Variants, dtypes
from trtcheck.core.errors import DeviceError, LoadError, RunError
from trtcheck.core.precision import DEFAULT, QUANTIZED, EnginePrecision, coarsest
from trtcheck.graph import model as models
from trtcheck.graph import rounding
from trtcheck.graph.flow import Flow
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import QUANTIZERS, graph_precisions, output_facts
from trtcheck.graph.widen import widen
from trtcheck.runtimes import ort

_OLDEST_OPSET = 11  # The rounded graphs use Range and Round.
# No input is to blame for these, and after one of them every case would look rejected.
_GPU_TROUBLE = re.compile("illegal memory|device-side assert|out of memory|failed to allocate", re.IGNORECASE)


class OnnxReference(ReferenceSource):
    def __init__(self, path: Path, device: str) -> None:
        super().__init__(path, device)
        self._model = models.load(path)
        self._flow = Flow(self._model)
        self.signature = self._flow.signature
        for spec in self.signature.outputs.values():
            if spec.dtype in ("sequence", "map", "optional"):
                raise LoadError(f"{path}: the output {spec.name!r} is a {spec.dtype}. Export tensors only.")
        widen(self._model)
        provider = ort.CUDA if device == "auto" and ort.cuda_works() else ort.CPU
        self._session = ort.Session(models.copy_of(self._model), path, provider=provider)
        self.runtime = ort.label(self._session.provider)
        self.precisions = graph_precisions(self._flow)
        self.input_facts, self.output_facts = input_facts(self._flow), output_facts(self._flow)

    @classmethod
    def read_signature(cls, path: Path) -> Signature:
        return models.signature_of(models.read(path))

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        return models.model_files(path)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.signature.check_names(inputs)
        try:
            return self._session.run(inputs)
        except RunError as error:
            if self._session.provider == ort.CUDA and _GPU_TROUBLE.search(error.summary):
                raise DeviceError(f'{error} (try reference_device = "cpu")') from None
            raise

    def variants(self, precision: EnginePrecision) -> Variants:
        floats, quantize = precision.name, None
        if precision.name in QUANTIZED:
            floats = coarsest({*precision.seen, *self.precisions} - set(QUANTIZED)) or DEFAULT
            quantize = None if any(node.op_type in QUANTIZERS for node in self._flow.nodes) else precision.name
        rankings = (fact.ranking for fact in self.output_facts.values() if fact.ranking)
        return _Rewrites(
            self._model,
            self._flow,
            rounding.Rounding(floats, quantize, precision.ranges),
            path=self.path,
            provider=self._session.provider,
            scores=sorted({ranking.scores for ranking in rankings} - set(self.signature.outputs)),
        )

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> int:
        results = {
            name: math.prod(max(size, 1) for size in spec.shape) * (8 if spec.dtype == "int64" else 4)
            for name, spec in models.infer(self._flow.skeleton, shapes, shape_tensors).items()
            if spec.shape is not None and name not in shapes and name not in self._flow.constants
        }
        outputs = sum(results.pop(name, 0) for name in self.signature.outputs)
        return outputs + max(results.values(), default=0)


class _Rewrites(Variants):
    """Unoptimized copies of the graph, each made when it is first asked for. They give the `scores` tensors too."""

    def __init__(
        self, model: ModelProto, flow: Flow, how: rounding.Rounding, *, path: Path, provider: str, scores: Sequence[str]
    ) -> None:
        super().__init__(how.quantize or how.floats)
        self.imitates_quantization = bool(how.quantize)
        self._model, self._flow, self._rounding = model, flow, how
        self._path, self._provider, self._scores = path, provider, scores
        self._sessions: dict[str, ort.Session | None] = {}

    def exact(self, inputs: Tensors) -> Tensors | None:
        return self._run("exact", inputs)

    def rounded(self, inputs: Tensors) -> Tensors | None:
        return self._run("rounded", inputs)

    def probe(self, inputs: Tensors, *, salt: int, gain: float, headroom: float = 1.0) -> Tensors | None:
        rng = np.random.default_rng(salt)
        settings = {
            rounding.GAIN: gain,
            rounding.SALT: rng.uniform(50, 150),
            rounding.CEILING: rounding.FLOAT16_MAX / headroom,
        }
        moved = {name: _jitter(value, rng) for name, value in inputs.items()}
        return self._run("probe", {**moved, **{name: np.array(value, np.float32) for name, value in settings.items()}})

    def _run(self, kind: str, inputs: Tensors) -> Tensors | None:
        if kind not in self._sessions:
            self._sessions[kind] = self._open(kind)
        try:
            return session.run(inputs) if (session := self._sessions[kind]) else None
        except RunError:
            return None

    def _open(self, kind: str) -> ort.Session | None:
        try:
            return ort.Session(
                self._rewritten(kind),
                self._path,
                provider=ort.CPU if kind == "exact" else self._provider,
                optimize=False,
                names=[*self._flow.signature.outputs, *self._scores],
            )
        except (LoadError, RuntimeError, onnx.version_converter.ConvertError) as error:
            self.problem = f"the {kind} graph cannot be run: {error}"
            return None

    def _rewritten(self, kind: str) -> ModelProto:
        model, flow = models.copy_of(self._model), self._flow
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        if kind != "exact" and opset < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
            model.ir_version = max(model.ir_version, 6)
            flow = Flow(model)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._scores)
        return model if kind == "exact" else rounding.rounded(model, flow, self._rounding, probe=kind == "probe")


def _jitter(value: Array, rng: np.random.Generator) -> Array:
    """Move the last bits. That shows a cancellation inside one operator, as in normalizing a constant."""
    if not dtypes.is_float(value):
        return value
    wide = value.astype(np.float32)
    moved = wide * (1 + np.float32(2**-21) * rng.standard_normal(wide.shape, np.float32))
    return np.where(wide == np.round(wide), wide, moved)
