"""Judging one tensor by the nodes between it and tensors that are given."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.config.settings import OutputRule
from trtcheck.core import (
    HALVES,
    QUANTIZED,
    ROUNDOFF,
    Arithmetic,
    Array,
    EnginePrecision,
    Score,
    Tensors,
    all_finite,
    is_finite,
    norms,
)
from trtcheck.core.facts import MASKED
from trtcheck.graph import cut
from trtcheck.graph.arithmetic import formats_of
from trtcheck.graph.flow import MOVES, PLUMBING, PRODUCTS, QUANTIZERS, WEIGHTED, Flow
from trtcheck.graph.retype import cast_edges, widen
from trtcheck.graph.values import Operand, constant_of, is_float, name_of, names_of, values_of
from trtcheck.judge.tolerance import VACUOUS, Usual
from trtcheck.judge.verdict import Judge
from trtcheck.references.rewrites import Rewrites, WideGraph
from trtcheck.runtimes import ort

SETTLED = "trtcheck.settled"
"""This key marks a weight that is just as the subject should have it."""
_HUGE = 1e9
_ONE_ROUNDING = 0.4  # This is the usual size of a rounding error, as a share of the largest.
_KEPT_BYTES = 16 << 20  # Finding the tensors that are no longer needed takes a walk over the whole graph.


def is_unsettled(value: Operand) -> bool:
    """Tells whether it is a weight of which the subject may have a quantized form."""
    tensor = constant_of(value) if is_float(value) else None
    return tensor is not None and tensor.size > 1 and SETTLED not in tensor.metadata_props


class Runnable(cut.Cutter):
    def __init__(self, model: ir.Model, path: Path) -> None:
        super().__init__(model)
        self.path = path

    def run(self, names: Sequence[str], given: Tensors) -> dict[str, Array]:
        session = ort.open_session(self.piece_for(names, given), self.path, optimize=False)
        return session.run({name: given[name] for name in session.inputs})

    def live(self, known: Tensors) -> set[str]:
        """Gives the tensors that the outputs are still to be computed from, the `known` ones among them."""
        return self.needed(self.outputs, known)[1]

    def release(self, known: dict[str, Array], *others: dict[str, Array]) -> None:
        """Lets go of the tensors that no output is still to be computed from."""
        if sum(value.nbytes for value in known.values()) > _KEPT_BYTES:
            live = self.live(known)
            for tensors in (known, *others):
                for name in tensors.keys() - live:
                    if self.values[name].producer():
                        del tensors[name]


class Standard:
    """Holds the graph that layers are held against, and how its nodes may round."""

    def __init__(self, flow: Flow, path: Path, precision: EnginePrecision) -> None:
        """It takes over the flow's model."""
        self.flow = flow
        formats = formats_of(flow, precision)
        wide = set()
        for node in flow.nodes:
            node.name = name_of(node)
            if set(HALVES).isdisjoint((formats.of(node).own, *formats.of(node).operands)):
                wide.add(node.name)
        shown = Arithmetic(float32_nodes=frozenset(wide))
        self.precision = replace(precision, name=precision.floats, shown=shown)
        self.codes = set(names_of(flow.data.intersection(flow.results_of("QuantizeLinear"))))
        self.places = self.codes.union(names_of(flow.data.intersection(flow.inexact, flow.floats)))
        """A layer can end at these tensors. A mask is none of them, so that each piece shows where it is padded."""
        widen(flow.model)
        self.plain = self.quantized = Runnable(flow.model, path)
        """The second also has the quantizers of what is held against it."""
        self.coarsen: Callable[[ir.Model], None] | None = None
        """It quantizes a piece's constants, for the floor."""
        self.imitated: EnginePrecision | None = None
        """Products have this precision, where no quantizer could be carried over."""
        self.quantization = precision.name if precision.name in QUANTIZED else "int8"
        self.may_sum_in_half = False

    def describe(self, name: str, given: Tensors) -> tuple[str, tuple[str, ...]]:
        """Gives the label of the main node between the given tensors and this one, and the names of all."""
        every = self.plain.needed([name], given)[0]
        live = [node for node in every if self.flow.data.intersection(node.outputs)]
        nodes = [node for node in live if node.op_type not in PLUMBING] or live or every
        if not nodes:
            return f"the output {name!r}", ()
        main = max(reversed(nodes), key=lambda node: (node.op_type in PRODUCTS, node.op_type not in MOVES))
        return f"{main.op_type} {main.name!r}", tuple(map(name_of, nodes))


class _Floor(Rewrites):
    may_probe = False
    """Probes take many runs, so only a layer that is about to be blamed gets them."""

    def __init__(self, graph: WideGraph, standard: Standard) -> None:
        operators = {node.op_type for node in graph.model.graph}
        imitated = standard.imitated if operators & PRODUCTS else None
        super().__init__(graph, imitated or standard.precision, ort.CPU)
        self._coarsen = standard.coarsen if any(map(is_unsettled, values_of(graph.model.graph))) else None
        # Quantization makes the floor as large as the error, and not several times smaller.
        self.is_quantized = bool(operators & QUANTIZERS or self._coarsen)
        if self.is_quantized:
            self.rounds_to = standard.quantization

    def exact(self, inputs: Tensors) -> Tensors | None:
        return self._run("exact", inputs)

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        return super().probe(inputs, salt=salt, gain=gain) if self.may_probe else None

    def _copy(self, kind: str) -> ir.Model:
        model = super()._copy(kind)
        if self._coarsen and kind in ("rounded", "probe"):
            self._coarsen(model)
        return model


class Piece:
    """Holds the nodes that lead from given tensors to one more, and what the subject has made of that."""

    def __init__(self, standard: Standard, name: str, actual: Array, given: Tensors, plain: Array) -> None:
        """`plain` is what the standard makes of the given tensors without the subject's quantizers."""
        self.name = name
        self.actual = actual
        is_spoilt = not all_finite(actual) and all_finite(plain)  # No quantizer's scale excuses that.
        graph = standard.plain if is_spoilt else standard.quantized
        model = graph.piece_for([name], given)
        if name in standard.codes:
            cast_edges(model, {name: "float32"})
            actual, plain = actual.astype(np.float32), plain.astype(np.float32)
        self.inputs = {name: given[name] for name in names_of(model.graph.inputs)}
        wide = WideGraph(Flow(model), graph.path)
        self._floor = _Floor(wide, standard)
        self._outputs = {name: actual}
        self._expected = {name: plain} if graph is standard.plain else self._floor.exact(self.inputs) or {}
        self.expected = self._expected.get(name)

        fact = wide.output_facts[name]
        facts = {name: replace(fact, fills=fact.fills or (MASKED,))}
        least = _ONE_ROUNDING * ROUNDOFF[standard.precision.floats]
        if standard.may_sum_in_half:
            least = max(least, _summing_floor(wide.model))
        rules = {name: OutputRule(non_finite=not is_finite(self._expected))}  # It may have inherited them.
        self._judge = Judge(self._floor, rules, facts, {name: Usual(l2=least, peak=least)}, max_tolerance=VACUOUS)
        # Most layers are well within the least that a floor can be, and are spared the rounded run.
        self._compare(thorough=False)
        if self.is_doubtful and not self.finding:
            self._compare()

    @property
    def is_doubtful(self) -> bool:
        """An honest layer is about as far off as its floor. One that is further may have been matched wrongly."""
        return bool(self.finding or (self.score.used > 0.5 and not self._floor.is_quantized))

    def fault(self) -> str:
        """Says how it is out of tolerance, after all that could excuse it."""
        if self.finding and not self._floor.may_probe:
            self._floor.may_probe = True
            self._compare()
        return self.finding.summary if self.finding else ""

    def _compare(self, *, thorough: bool = True) -> None:
        verdict = self._judge.compare(self._outputs, self._expected, self.inputs, thorough=thorough)
        self.finding = next((finding for finding in verdict.findings if finding.kind != "coarse"), None)
        self.score = verdict.scores.get(self.name, Score(0, 0, 0))


def _summing_floor(model: ir.Model) -> float:
    """A kernel may keep a long sum in float16. On TensorRT-RTX that added up to twice this, for 27 to 2,880 terms."""
    terms = [0]
    for node in model.graph:
        weight = constant_of(node.inputs[1]) if node.op_type in WEIGHTED else None
        if weight is not None and weight.size:
            terms.append(weight.size // weight.shape.numpy()[channel_axis(node)])
    return ROUNDOFF["fp16"] * math.sqrt(max(terms)) / 16


def channel_axis(node: ir.Node) -> int:
    """Gives the axis of a product's weight that its result's channels lie along."""
    is_last = node.op_type == "MatMul" or (node.op_type == "Gemm" and not node.attributes.get_int("transB", 0))
    return -1 if is_last else int(node.op_type == "ConvTranspose")


def distance(other: Array | None, base: Array) -> float:
    """Gives it relative to the size of `base`. Equal NaN and infinities agree, and so do any two fills of a mask."""
    if other is None or other.shape != base.shape:
        return _HUGE
    size, peak = norms(base)
    error = norms(other, base)[0]
    if peak >= MASKED or math.isinf(error):
        sides = [
            np.clip(np.nan_to_num(np.asarray(side, np.float32), nan=_HUGE), -_HUGE, _HUGE) for side in (other, base)
        ]
        other, base = (np.where(np.maximum(*sides) <= -MASKED, 0, side) for side in sides)
        size, error = norms(base)[0], norms(other, base)[0]
    return min(error / (size or 1), _HUGE)
