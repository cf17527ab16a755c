"""An ONNX file as the reference, run by ONNX Runtime with float16 and bfloat16 widened to float32."""

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.config.settings import Settings
from trtcheck.core import (
    QUANTIZED,
    ROUNDOFF,
    Array,
    ConfigError,
    EnginePrecision,
    InputFact,
    LoadError,
    RunError,
    Shape,
    Tensors,
    dtypes,
    suggest,
)
from trtcheck.core.arrays import norms
from trtcheck.graph import definitions, empty_rows, protobuf, rounding
from trtcheck.graph import model as models
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.branches import watch_branches
from trtcheck.graph.flow import Flow
from trtcheck.graph.indices import guard_indices, truncate_one_hot_indices
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import output_facts
from trtcheck.graph.retype import widen
from trtcheck.graph.rounders import GAIN, OVERFLOW, SALT
from trtcheck.judge.tolerance import Variants
from trtcheck.references.sessions import Sessions
from trtcheck.references.source import Outline, ReferenceSource
from trtcheck.runtimes import cuda_provider, ort

_SUSPECT = 4  # A rounded run that is this many times further off than it should be may be wrong.
# The rounded graphs have thousands of small nodes. On a GPU a run takes up to four seconds beside another process.
# So each runs on one core, if that takes less than this for the plain graph.
_QUICK_SECONDS = 0.1
_EMPTY_ROW_WEIGHTS, _NUDGE = (0, 8, -8), 1e-3
_OLDEST_OPSET = 11  # The rounded graphs use Range and Round.


def _open_plain(model: ir.Model, path: Path, provider: str) -> ort.Inference:
    if provider == ort.CUDA:
        model = model.clone()
        guard_indices(model)
    return ort.open_session(model, path, provider=provider)


def _load(path: Path, operators: Mapping[str, str]) -> Flow:
    """Unlike a candidate or a `build_from` file, the reference has to use all the `operators`."""
    model = models.load(path)
    used = {node.op_type for node in model.graph.all_nodes()}
    for name in operators:
        if name not in used:
            raise ConfigError(f"`operators` names {name!r}, which {path} does not have. {suggest(name, used)}")
    return definitions.defined(model, path, operators)


def read_outline(path: Path, operators: Mapping[str, str]) -> Outline:
    """The graph need not be able to run."""
    flow = definitions.load(path, operators)
    return Outline(flow.signature, input_facts(flow))


class OnnxReference(ReferenceSource):
    has_graph = True
    input_facts: Mapping[str, InputFact]

    def __init__(self, path: Path, settings: Settings) -> None:
        super().__init__(path)
        flow = _load(path, settings.operators)
        self.model, self.signature, self.arithmetic = flow.model, flow.signature, arithmetic_of(flow)
        for spec in self.signature.outputs.values():
            if spec.dtype in ("sequence", "map", "optional"):
                raise LoadError(f"{path}: the output {spec.name!r} is a {spec.dtype}. Export tensors only.")
        self.input_facts, self.output_facts = input_facts(flow), output_facts(flow)
        self.masks = {name for name, fact in self.input_facts.items() if fact.mask}
        self.has_masked_softmax = bool(empty_rows.masked_softmaxes(flow, self.masks))
        widen(self.model)
        truncate_one_hot_indices(flow)
        provider = ort.CUDA if settings.reference_device == "auto" and not cuda_provider.problem() else ort.CPU
        self._sessions = Sessions(functools.partial(_open_plain, self.model, path), provider)
        self.runtime = ort.label(self._sessions.first.provider)
        self._message = protobuf.serialized(self.model)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.signature.check_names(inputs)
        return self._sessions.run(inputs)

    def weight_bytes(self) -> int:
        return protobuf.weight_bytes(self.model)

    def variants(self, precision: EnginePrecision) -> Variants:
        return _Rewrites(self, precision, self._sessions.first.provider)

    def equations(self, shapes: Mapping[str, Sequence[int | str]]) -> Sequence[tuple[str, str]]:
        from trtcheck.graph.sizes import equations  # Fixed shapes are spared its imports.

        return equations(self.model, shapes)

    def untaken_branches(self, calls: Iterable[Tensors]) -> list[str]:
        model = self.model.clone()
        names = watch_branches(model)
        if not names:
            return []
        session = ort.open_session(model, self.path, optimize=False)
        taken = np.zeros(len(names), bool)
        for inputs in calls:
            (flags,) = session.run(inputs).values()
            taken |= flags > 0
            if taken.all():
                break
        return [name for name, was_taken in zip(names, taken, strict=True) if not was_taken]

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> int:
        return protobuf.result_bytes(self._message, shapes, shape_tensors)


class _Rewrites(Variants):
    """Runs unoptimized copies of the graph, each made when it is first needed. They give the scores of indices too."""

    def __init__(self, source: OnnxReference, precision: EnginePrecision, provider: str) -> None:
        super().__init__(precision)
        own = source.arithmetic.quantizes
        weights_alone = precision.shown.has_weights_alone_quantized
        self.is_quantized = own == "activations"
        self._imitate = precision.name in QUANTIZED and not self.is_quantized and not (own and weights_alone)
        self.imitates_quantization = self._imitate and not weights_alone
        self.rounds_to = precision.name if self._imitate else precision.floats
        self.roundoff = ROUNDOFF[self.rounds_to]
        rankings = (fact.ranking for fact in source.output_facts.values() if fact.ranking)
        self._scores = sorted({ranking.scores for ranking in rankings} - set(source.signature.outputs))
        self._source, self._provider = source, provider
        self._errors: dict[str, ir.TensorProtocol] = {}
        self._sessions: dict[str, Sessions | None] = {}

    def exact(self, inputs: Tensors) -> Tensors | None:
        is_first = "exact" not in self._sessions
        self._load("exact")
        start = time.perf_counter()
        outputs = self._run("exact", inputs)
        if is_first and outputs and time.perf_counter() - start < 2 * _QUICK_SECONDS and self._suits_one_core(inputs):
            self.is_quick = True
            self._provider = ort.CPU
        return outputs

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        if self._provider != ort.CPU and "rounded" not in self._sessions:
            self._check_cuda_provider(inputs)
        return self._run("rounded", inputs, overflow=overflow)

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        rng = np.random.default_rng(salt)
        controls = {GAIN: gain, SALT: rng.uniform(50, 150)}
        return self._run("probe", {name: _jitter(value, rng) for name, value in inputs.items()}, controls, overflow)

    def undefined_places(self, inputs: Tensors) -> Tensors | None:
        if not self._source.has_masked_softmax:
            return None
        # Values of zero would hide what weight they get.
        nudged = dict(inputs)
        for name, value in inputs.items():
            if dtypes.is_float(value) and name not in self._source.input_facts:
                nudged[name] = np.where(value == 0, _NUDGE, value.astype(np.float32))
        fixed = [name for name, fact in self._source.output_facts.items() if not fact.random]
        runs: list[Tensors] = []
        places = {}
        for weight in _EMPTY_ROW_WEIGHTS:
            outputs = self._run("empty-row", nudged, {empty_rows.WEIGHT: weight})
            if not outputs:
                return None
            runs.append(outputs)
            differing = {name: _differing([run[name] for run in runs]) for name in fixed}
            places = {name: where for name, where in differing.items() if where.any()}
            if runs[1:] and not places:
                break
        return places

    def _suits_one_core(self, inputs: Tensors) -> bool:
        """It goes by the thread's own time, which other work on the machine does not add to."""
        with contextlib.suppress(LoadError, RunError):
            session = self._open("exact", ort.CPU, threads=1)
            start = time.thread_time()
            session.run(inputs)
            return time.thread_time() - start < _QUICK_SECONDS
        return False

    def _check_cuda_provider(self, inputs: Tensors) -> None:
        """A wrong result of the CUDA provider would pass for rounding, and widen the tolerance without limit."""
        exact = self.exact(inputs)
        if not exact or self._provider == ort.CPU:
            return
        on_gpu = _distance(self._run("rounded", inputs), exact)
        if on_gpu > _SUSPECT * self.roundoff:
            suspect = self._sessions.pop("rounded")
            self._provider = ort.CPU
            if on_gpu <= _SUSPECT * _distance(self._run("rounded", inputs), exact):
                self._provider = ort.CUDA
                self._sessions["rounded"] = suspect

    def _load(self, kind: str) -> Sessions | None:
        if kind not in self._sessions:
            self._sessions[kind] = None
            with self._noting_trouble(kind):
                provider = ort.CPU if kind in ("exact", "empty-row") else self._provider
                self._sessions[kind] = Sessions(
                    functools.partial(self._open, kind, threads=int(self.is_quick)), provider
                )
        return self._sessions[kind]

    def _run(
        self, kind: str, inputs: Tensors, controls: Mapping[str, float] = {}, overflow: bool = False
    ) -> Tensors | None:
        """The `controls` are further inputs, of which the graph gets those that it has."""
        if sessions := self._load(kind):
            controls = {**controls, OVERFLOW: math.inf if overflow else 1}
            taken = {name: np.array(value) for name, value in controls.items() if name in sessions.first.inputs}
            with self._noting_trouble(kind):
                return sessions.run({**inputs, **taken})
        return None

    @contextlib.contextmanager
    def _noting_trouble(self, kind: str) -> Iterator[None]:
        try:
            yield
        except (LoadError, RunError) as error:
            self.problem = f"the {kind} graph cannot be run: {error}"

    def _open(self, kind: str, provider: str, *, threads: int) -> ort.Inference:
        source = self._source
        model = source.model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.extend(values[name] for name in self._scores)
        if kind != "exact":
            model = protobuf.at_opset(model, _OLDEST_OPSET, source.path)
        if kind == "empty-row":
            empty_rows.weigh_empty_rows(model, source.masks)
        elif kind != "exact":
            model = rounding.rounded(model, self.precision, self._errors, probe=kind == "probe", imitate=self._imitate)
        names = [*source.signature.outputs, *self._scores]
        return ort.open_session(model, source.path, provider=provider, optimize=False, names=names, threads=threads)


def _distance(rounded: Tensors | None, exact: Tensors) -> float:
    """Gives the largest relative distance of any float output."""
    pairs = ((rounded[name], value) for name, value in exact.items() if rounded and dtypes.is_float(value))
    sizes = ((norms(got, wanted)[0], norms(wanted)[0]) for got, wanted in pairs if got.shape == wanted.shape)
    return max((error / size for error, size in sizes if 0 < size < math.inf), default=0.0)


def _differing(results: Sequence[Array]) -> Array:
    """Tells where they are not all the same. The CPU repeats all other places bit for bit."""
    first, *others = results
    if any(other.shape != first.shape for other in others):
        return np.zeros((), bool)
    return np.asarray(np.any([(other != first) & ((other == other) | (first == first)) for other in others], axis=0))


def _jitter(value: Array, rng: np.random.Generator) -> Array:
    """Moves the last bits. That shows a cancellation inside one operator, as in normalizing a constant."""
    if not dtypes.is_float(value):
        return value
    wide = value.astype(np.float32)
    moved = wide * (1 + np.float32(2**-21) * rng.standard_normal(wide.shape, np.float32))
    return np.where(wide == np.round(wide), wide, moved)
