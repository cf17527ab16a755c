"""A copy of a graph that rounds as an engine would, node by node.

The *plain* copy rounds once. The *probe* copy instead adds each rounding error again, multiplied by
a pseudo-random factor that its inputs GAIN and SALT control. Values that the precision holds
exactly, such as the ones and zeros of a mask, stay exact in both.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.core import HALVES, ROUNDOFF, EnginePrecision
from trtcheck.graph import composites
from trtcheck.graph import model as models
from trtcheck.graph.arithmetic import Formats, formats_of
from trtcheck.graph.flow import (
    CASTS,
    COMPARISONS,
    MOVES,
    QUANTIZERS,
    SELECTIONS,
    SIZE_SLOTS,
    Flow,
    result_of,
    unchanged,
)
from trtcheck.graph.rounders import Rounder
from trtcheck.graph.weights import Weights

# Their results are as exact as their operands.
_EXACT = {"Concat", "Relu", "MaxPool", "Neg", "Abs", "Where", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"}
# Inputs that are settings of an operator, which no engine holds in its compute precision.
_SETTINGS = {
    **{operator: SIZE_SLOTS[operator] for operator in ("Resize", "Upsample", "Range", "OneHot")},
    "NonMaxSuppression": (2, 3, 4), "QuantizeLinear": (1, 2), "DequantizeLinear": (1, 2), "Shape": (0,), "Size": (0,),
}  # fmt: skip
_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_RECURRENT = ("RNN", "GRU", "LSTM")
# The operands that tensor cores multiply, which are all that TF32 rounds.
_MULTIPLIED = {
    **dict.fromkeys((*_WEIGHTED, "DeformConv"), (0, 1)),
    **dict.fromkeys(("Einsum", "Attention"), (0, 1, 2, 4, 5)),
    **dict.fromkeys(_RECURRENT, (0, 1, 2, 5)),
}
_SUMS = {"ReduceSum", "ReduceMean", "GlobalAveragePool"}


def rounded(
    model: ModelProto, weights: Weights, precision: EnginePrecision, *, probe: bool = False, imitate: bool = False
) -> None:
    """Rewrite the widened `model` in place. Its outputs keep their order, not their names.

    It gains the inputs that `Rounder` names. `imitate` quantizes as the engine does, although this graph does not.
    """
    flow = Flow(model)
    formats = formats_of(flow, precision)
    if precision.floats in HALVES:
        formats = composites.expand(model, flow, formats)
        flow = Flow(model)
    rounder = Rounder(probe=probe)
    # A probe shakes a small constant element by element, like any other tensor.
    small = (tensor for tensor in model.graph.initializer if not probe and tensor.name not in weights)
    constants = {tensor.name: tensor for tensor in small if tensor.name in flow.floats}
    rewriter = _Rewriter(
        flow, formats, rounder, weights=weights, constants=constants, imitated=precision if imitate else None
    )
    rewriter.rewrite(model.graph, _Scope(), is_top=True)
    used = {name for graph in models.graphs(model.graph) for node in graph.node for name in node.input}
    for entries in (model.graph.initializer, model.graph.input):
        for index in reversed(range(len(entries))):
            if entries[index].name in constants and entries[index].name not in used:
                del entries[index]
    rounder.finish(model.graph)


def emulate_halves(model: ModelProto, typed: Flow) -> None:
    """Round just the results that were float16 or bfloat16 before `model` was widened, in place."""
    rounder = Rounder(probe=False)
    for graph in reversed(list(models.graphs(model.graph))):
        with rounder.collecting() as nodes:
            for node in graph.node:
                rounder.add(node)
                for slot, name in enumerate(list(node.output)):
                    if typed.floats.get(name, "float32") != "float32" and node.op_type not in {*MOVES, "Constant"}:
                        node.output[slot] = f"{name}~wide"
                        coarse = rounder.store(node.output[slot], typed.floats[name])
                        rounder.add(helper.make_node("Identity", [coarse], [name]))
        models.replace(graph.node, nodes)
    rounder.finish(model.graph)


@dataclass
class _Scope:
    """What a graph, and those within it, can read. Both go by the tensors' old names."""

    stored: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each result as the engine holds it, with the precision that it has been rounded to."""
    converted: dict[tuple[str, str], str] = field(default_factory=dict)
    """Each tensor in a coarser precision that a reader wanted."""


class _Rewriter:
    def __init__(
        self,
        flow: Flow,
        formats: Formats,
        rounder: Rounder,
        *,
        weights: Weights,
        constants: dict[str, TensorProto],
        imitated: EnginePrecision | None,
    ) -> None:
        self._flow, self._formats, self._rounder, self._imitated = flow, formats, rounder, imitated
        self._weights, self._constants = weights, constants
        self._coded = imitated.shown.quantized_tensors if imitated else frozenset()
        self._exact, self._given = _exact_nodes(flow), flow.downstream(flow.signature.inputs, unchanged)

    def rewrite(self, graph: GraphProto, outer: _Scope, *, is_top: bool = False) -> None:
        scope = _Scope(dict(outer.stored), dict(outer.converted))
        with self._rounder.collecting() as nodes:
            for node in graph.node:
                self._rewrite_node(node, scope)
            for value in graph.output:
                if value.name in self._flow.floats:
                    precision = self._formats.outputs.get(value.name, self._formats.default.own) if is_top else ""
                    held = self._operand(value.name, precision if precision in HALVES else "", scope)
                    value.name = self._rounder.emit(
                        "Identity", self._as_quantized(value.name, held) if is_top else held
                    )
        models.replace(graph.node, nodes)

    def _rewrite_node(self, original: NodeProto, scope: _Scope) -> None:
        node, format_ = NodeProto(), self._formats.of(original)
        node.CopyFrom(original)
        # What is only moved is rounded by the node that reads it: the rows of a table, and not the whole table.
        rounds = not (node.op_type in {*MOVES, *CASTS, "Constant"} or result_of(node) in self._exact)
        rounds = rounds and not models.subgraphs(node)
        operands = {}
        for slot, name in enumerate(original.input):
            if name in self._flow.floats and not self._is_setting(original, slot):
                operands[name] = precision = _stored_as(original, slot, format_.of_operand(slot)) if rounds else ""
                node.input[slot] = self._for_reader(original, slot, self._operand(name, precision, scope), precision)
        for body in models.subgraphs(node):
            self.rewrite(body, scope)
        self._rounder.add(node)
        own = "fp32" if format_.own == "tf32" else format_.own
        for name in filter(self._flow.floats.__contains__, node.output):
            if name in self._coded:
                scope.stored[name] = self._quantized(name), own
            elif rounds and node.op_type not in _EXACT:
                is_shaken = own in HALVES and (node.op_type in _SUMS or format_.is_approximate)
                value = self._rounder.shake(name, own) if is_shaken else name
                scope.stored[name] = self._rounder.round(value, own, may_overflow=name in self._flow.data), own
            elif not models.subgraphs(node):
                held = (operands[source] or scope.stored.get(source, ("", ""))[1] for source in operands)
                scope.stored[name] = name, min(held, key=_coarseness, default="")

    def _is_setting(self, node: NodeProto, slot: int) -> bool:
        is_fixed_exponent = (node.op_type, slot) == ("Pow", 1) and node.input[1] not in self._flow.data
        return is_fixed_exponent or slot in _SETTINGS.get(node.op_type, ())

    def _operand(self, name: str, precision: str, scope: _Scope) -> str:
        if name not in scope.stored and name in self._coded:
            scope.stored[name] = self._quantized(name), self._formats.default.own
        value, held = scope.stored.get(name, (name, ""))
        if _coarseness(held) >= _coarseness(precision):
            return value
        if (name, precision) not in scope.converted:
            if value in self._weights:
                coarse = self._rounder.round_weight(name, precision, self._weights)
            elif value in self._constants:
                coarse = self._rounder.round_constant(numpy_helper.to_array(self._constants[name]), precision)
            else:
                coarse = self._rounder.round(value, precision, may_overflow=name in self._flow.data)
            scope.converted[name, precision] = coarse
        return scope.converted[name, precision]

    def _for_reader(self, node: NodeProto, slot: int, value: str, precision: str) -> str:
        """What happens to an operand because of the operator that reads it."""
        name = node.input[slot]
        # Each partial sum rounds, and terms that cancel show it. An operand that was itself rounded stands for that.
        if precision in HALVES and slot == 0 and node.op_type in {*_SUMS, *_MULTIPLIED} and name in self._given:
            value = self._rounder.shake(value, precision)
        if (node.op_type in _WEIGHTED and slot < 2) or (node.op_type in _RECURRENT and slot < 3):
            return self._as_quantized(name, value)
        deciding = SELECTIONS.get(node.op_type, 0 if node.op_type in QUANTIZERS else None)
        # Engines may break an exact tie either way.
        is_deciding = precision and slot == deciding and name in self._flow.data
        return self._rounder.shake(value, precision) if is_deciding else value

    def _as_quantized(self, name: str, value: str) -> str:
        if not self._imitated or name in self._coded:
            return value
        is_spared = self._imitated.shown.has_weights_alone_quantized and name in self._flow.data
        return value if is_spared else self._quantized(value)

    def _quantized(self, value: str) -> str:
        assert self._imitated
        kind = "int4" if self._imitated.shown.quantizes == "4-bit weights" else self._imitated.name
        return self._rounder.quantize(value, kind)


def _coarseness(precision: str) -> float:
    return ROUNDOFF.get(precision, 0.0)


def _stored_as(node: NodeProto, slot: int, precision: str) -> str:
    """What an operator of another domain does is not known, so it counts as a product."""
    is_multiplied = node.domain not in models.STANDARD_DOMAINS or slot in _MULTIPLIED.get(node.op_type, ())
    return "fp32" if precision == "tf32" and not is_multiplied else precision


def _exact_nodes(flow: Flow) -> set[str]:
    """Those that work out a size, an integer or a condition in floats, from whole numbers alone."""

    def floats(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in flow.floats]

    def are_whole(names: list[str]) -> bool:
        return not any(name in flow.inexact and name in flow.data for name in names)

    ends, sinks = set(), []
    for node in flow.nodes:
        sizes = floats(node.input[slot] for slot in SIZE_SLOTS.get(node.op_type, ()) if slot < len(node.input))
        sinks += [name for name in sizes if name not in flow.data]
        if node.op_type in CASTS | COMPARISONS and not flow.is_float(node.output[0]) and are_whole(floats(node.input)):
            ends.add(node.output[0])
            sinks += floats(node.input)
    return ends | flow.upstream(sinks, lambda node, slot: node.input[slot] in flow.floats and node.op_type != "Shape")
