"""Further runs of an ONNX graph, which its floors come from: exact, rounded and probed."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.core import QUANTIZED, ROUNDOFF, Array, EnginePrecision, LoadError, RunError, Tensors, dtypes, norms
from trtcheck.graph import empty_rows, protobuf
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.flow import Flow
from trtcheck.graph.indices import truncate_one_hot_indices
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import output_facts
from trtcheck.graph.retype import widen
from trtcheck.graph.rounders import GAIN, OVERFLOW, OVERFLOWING, SALT
from trtcheck.graph.rounding import Rewriter
from trtcheck.judge.tolerance import Variants
from trtcheck.references.sessions import Sessions, elements_of
from trtcheck.runtimes import ort

_SUSPECT = 4  # A rounded run that is this many times further off than it should be may be wrong.
# The rounded graphs have thousands of small nodes, which take the CUDA provider up to six seconds to load. So they run
# on the CPU if the plain graph takes less than the first time there, and on one core if it takes less than the second.
_CPU_SECONDS, _QUICK_SECONDS = 0.25, 0.1
_EMPTY_ROW_WEIGHTS, _NUDGE = (0, 8, -8), 1e-3
_OLDEST_OPSET = 11  # The rounded graphs use Range and Round.


class WideGraph:
    """Holds a graph with float16 and bfloat16 widened to float32, and what it showed before that."""

    def __init__(self, flow: Flow, path: Path) -> None:
        self.path = path
        self.model, self.signature, self.arithmetic = flow.model, flow.signature, arithmetic_of(flow)
        self.input_facts, self.output_facts = input_facts(flow), output_facts(flow)
        self.masks = {name for name, fact in self.input_facts.items() if fact.mask}
        self.has_masked_softmax = bool(empty_rows.masked_softmaxes(flow, self.masks))
        widen(self.model)
        truncate_one_hot_indices(flow)


class Rewrites(Variants):
    """Runs unoptimized copies of the graph, each made when it is first needed. They give the scores of indices too."""

    def __init__(self, source: WideGraph, precision: EnginePrecision, provider: str) -> None:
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
        self._sessions: dict[tuple[str, str], Sessions | None] = {}
        self._fits_the_cpu = 0.0
        """Inputs with up to this many elements are not worth the GPU."""

    def exact(self, inputs: Tensors) -> Tensors | None:
        is_first = not self._fits_the_cpu
        self._load("exact", ort.CPU)
        start = time.perf_counter()
        outputs = self._run("exact", inputs)
        seconds = time.perf_counter() - start
        if outputs:
            self._fits_the_cpu = max(self._fits_the_cpu, elements_of(inputs) * _CPU_SECONDS / seconds)
            if is_first and seconds < 2 * _QUICK_SECONDS and self._suits_one_core(inputs):
                self.is_quick = True
                self._provider = ort.CPU
        return outputs

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        if self._provider_for("rounded", inputs) != ort.CPU and ("rounded", ort.CUDA) not in self._sessions:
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

    def _provider_for(self, kind: str, inputs: Tensors) -> str:
        return (
            ort.CPU if kind in ("exact", "empty-row") or elements_of(inputs) <= self._fits_the_cpu else self._provider
        )

    def _check_cuda_provider(self, inputs: Tensors) -> None:
        """A wrong result of the CUDA provider would pass for rounding, and widen the tolerance without limit."""
        exact = self.exact(inputs)
        if not exact or self._provider_for("rounded", inputs) == ort.CPU:
            return
        on_gpu = _distance(self._run("rounded", inputs), exact)
        if on_gpu > _SUSPECT * self.roundoff:
            self._provider = ort.CPU
            if on_gpu <= _SUSPECT * _distance(self._run("rounded", inputs), exact):
                self._provider = ort.CUDA

    def _load(self, kind: str, provider: str) -> Sessions | None:
        if (kind, provider) not in self._sessions:
            self._sessions[kind, provider] = None
            with self._noting_trouble(kind):
                open_on = functools.partial(self._open, kind, threads=int(self.is_quick))
                self._sessions[kind, provider] = Sessions(open_on, provider)
        return self._sessions[kind, provider]

    def _run(
        self, kind: str, inputs: Tensors, controls: Mapping[str, float] = {}, overflow: bool = False
    ) -> Tensors | None:
        """The `controls` are further inputs, of which the graph gets those that it has."""
        if sessions := self._load(kind, self._provider_for(kind, inputs)):
            controls = {**controls, OVERFLOW: OVERFLOWING if overflow else 1}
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

    def _copy(self, kind: str) -> ir.Model:
        return self._source.model.clone()

    def _open(self, kind: str, provider: str, *, threads: int) -> ort.Inference:
        source = self._source
        model = self._copy(kind)
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.extend(values[name] for name in self._scores)
        if kind != "exact":
            model = protobuf.at_opset(model, _OLDEST_OPSET, source.path)
        if kind == "empty-row":
            empty_rows.weigh_empty_rows(model, source.masks)
        elif kind != "exact":
            Rewriter(model, self.precision, self._errors, probe=kind == "probe", imitate=self._imitate).rewrite()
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
