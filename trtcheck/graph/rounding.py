"""A copy of a graph that rounds as an engine would, node by node.

The *plain* copy rounds once. The *probe* copy instead adds each rounding error again, multiplied by
a pseudo-random factor that its inputs GAIN and SALT control. Values that the precision holds
exactly, such as the ones and zeros of a mask, stay exact in both.
"""

import functools

import onnx_ir as ir

from trtcheck.core.precision import HALVES, ROUNDOFF, EnginePrecision
from trtcheck.graph import composites, protobuf
from trtcheck.graph.arithmetic import formats_of
from trtcheck.graph.flow import (
    CASTS,
    COMPARISONS,
    MOVES,
    QUANTIZERS,
    SELECTIONS,
    SIZE_SLOTS,
    WEIGHTED,
    Flow,
    sets_size,
    unchanged,
)
from trtcheck.graph.rounders import Rounder
from trtcheck.graph.values import forget_types, is_float, outputs_of, result_of, subgraphs

_UNROUNDED = {*MOVES, *CASTS, "Constant"}
# Their results are as exact as their operands.
_EXACT = {"Concat", "Relu", "MaxPool", "Neg", "Abs", "Where", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"}
# Inputs that are settings of an operator, which no engine holds in its compute precision.
_SETTINGS = {
    **{operator: SIZE_SLOTS[operator] for operator in ("Resize", "Upsample", "Range", "OneHot")},
    "NonMaxSuppression": (2, 3, 4), "QuantizeLinear": (1, 2), "DequantizeLinear": (1, 2), "Shape": (0,), "Size": (0,),
}  # fmt: skip
_RECURRENT = ("RNN", "GRU", "LSTM")
# The operands that tensor cores multiply, which are all that TF32 rounds.
_MULTIPLIED = {
    **dict.fromkeys((*WEIGHTED, "DeformConv"), (0, 1)),
    **dict.fromkeys(("Einsum", "Attention"), (0, 1, 2, 4, 5)),
    **dict.fromkeys(_RECURRENT, (0, 1, 2, 5)),
}
_SUMS = {"ReduceSum", "ReduceMean", "GlobalAveragePool"}


def emulate_halves(typed: Flow) -> None:
    """Rounds just the results that were float16 or bfloat16 before the flow's model was widened."""
    rounder = Rounder(typed.model, probe=False)
    for node in typed.nodes:
        rounder.place = node
        for value in node.outputs:
            if typed.floats.get(value, "float32") != "float32" and node.op_type not in {*MOVES, "Constant"}:
                rounder.intercept(value, functools.partial(rounder.store, typed.floats[value]))
    typed.model.graph.sort()


class Rewriter(Rounder):
    """Takes over a widened model. Its outputs keep their order, and it gains the inputs that `Rounder` names.

    `errors` keeps the weights' rounding errors. `imitate` quantizes as the engine does, although this graph does not.
    """

    def __init__(
        self,
        model: ir.Model,
        precision: EnginePrecision,
        errors: dict[str, ir.TensorProtocol],
        *,
        probe: bool,
        imitate: bool,
    ) -> None:
        flow = Flow(model)
        self._formats = formats_of(flow, precision)
        if precision.floats in HALVES and composites.expand(flow, self._formats):
            flow = Flow(model)
        super().__init__(model, probe=probe)
        self._flow, self._errors, self._imitate = flow, errors, imitate
        self._shown = shown = precision.shown
        self._quantization = "int4" if shown.quantizes == "4-bit weights" else precision.name
        self._coded = shown.quantized_tensors if imitate else frozenset()
        self._weights = set(protobuf.weights_of(model))
        self._exact = _exact_results(flow)
        self._given = flow.downstream(flow.inputs, unchanged)
        self._stored: dict[ir.Value, tuple[ir.Value, str]] = {}
        """It has each result as the engine holds it, with the precision that it has been rounded to."""
        self._converted: dict[tuple[ir.Value, str], ir.Value] = {}
        """It has each tensor in a coarser precision that a reader wanted."""

    def rewrite(self) -> None:
        self._rewrite_graph(self.model.graph)
        forget_types(outputs_of(self.model.graph))  # ONNX Runtime works them out again, and they are slow to hand over.

    def _rewrite_graph(self, graph: ir.Graph) -> None:
        outer = dict(self._stored), dict(self._converted)
        for node, following in zip(list(graph), [*graph, graph][1:], strict=True):
            self._rewrite_node(node, following)
        self.place = graph
        for slot, value in enumerate(graph.outputs):
            if value in self._flow.floats:
                held = self._output(value) if graph is self.model.graph else self._operand(value, "")
                result = graph.outputs[slot] = self.Identity(held)
                result.type = value.type
                result.shape = value.shape
        # What a subgraph has made cannot be read outside it.
        self._stored, self._converted = outer

    def _output(self, value: ir.Value) -> ir.Value:
        precision = self._formats.outputs.get(str(value.name), self._formats.default.own)
        return self._as_quantized(value, self._operand(value, precision if precision in HALVES else ""))

    def _rewrite_node(self, node: ir.Node, following: ir.Node | ir.Graph) -> None:
        format_ = self._formats.of(node)
        bodies = subgraphs(node)
        floats = self._flow.floats
        # What is only moved is rounded by the node that reads it: the rows of a table, and not the whole table.
        rounds = not (node.op_type in _UNROUNDED or result_of(node) in self._exact or bodies)
        held = []
        self.place = node
        for slot, value in enumerate(node.inputs):
            if value in floats and not self._is_setting(node, slot):
                precision = format_.of_operand(slot) if rounds else ""
                # An operator of another domain is not known, so it counts as a product.
                if precision == "tf32" and not node.domain and slot not in _MULTIPLIED.get(node.op_type, ()):
                    precision = "fp32"
                node.replace_input_with(slot, self._for_reader(node, slot, value, precision))
                held.append(precision or self._stored.get(value, (value, ""))[1])
        for body in bodies:
            self._rewrite_graph(body)
        self.place = following
        own = "fp32" if format_.own == "tf32" else format_.own
        for value in filter(floats.__contains__, node.outputs):
            if value.name in self._coded:
                self._stored[value] = self.quantize(value, self._quantization), own
            elif rounds and node.op_type not in _EXACT:
                is_shaken = own in HALVES and (node.op_type in _SUMS or format_.is_approximate)
                result = self.shake(value, own) if is_shaken else value
                self._stored[value] = self.round(result, own, may_overflow=value in self._flow.data), own
            elif not bodies:
                self._stored[value] = value, min(held, key=_coarseness, default="")

    def _is_setting(self, node: ir.Node, slot: int) -> bool:
        is_fixed_exponent = (node.op_type, slot) == ("Pow", 1) and node.inputs[1] not in self._flow.data
        return is_fixed_exponent or slot in _SETTINGS.get(node.op_type, ())

    def _operand(self, original: ir.Value, precision: str) -> ir.Value:
        if original not in self._stored and original.name in self._coded:
            self._stored[original] = self.quantize(original, self._quantization), self._formats.default.own
        value, held = self._stored.get(original, (original, ""))
        if _coarseness(held) >= _coarseness(precision):
            return value
        if (original, precision) not in self._converted:
            if value in self._weights:
                coarse = self.round_weight(value, precision, self._errors)
            elif value.is_initializer() and not self._probe:  # A probe shakes it element by element.
                coarse = self.round_constant(value, precision)
            else:
                coarse = self.round(value, precision, may_overflow=original in self._flow.data)
            self._converted[original, precision] = coarse
        return self._converted[original, precision]

    def _for_reader(self, node: ir.Node, slot: int, original: ir.Value, precision: str) -> ir.Value:
        """Gives the operand, with what happens to it because of the operator that reads it."""
        value = self._operand(original, precision)
        # Each partial sum rounds, and terms that cancel show it. An operand that was itself rounded stands for that.
        if precision in HALVES and slot == 0 and node.op_type in {*_SUMS, *_MULTIPLIED} and original in self._given:
            value = self.shake(value, precision)
        if (node.op_type in WEIGHTED and slot < 2) or (node.op_type in _RECURRENT and slot < 3):
            return self._as_quantized(original, value)
        deciding = 0 if node.op_type in QUANTIZERS else SELECTIONS.get(node.op_type)
        if precision and slot == deciding and original in self._flow.data:  # Engines may break an exact tie either way.
            return self.shake(value, precision)
        return value

    def _as_quantized(self, original: ir.Value, value: ir.Value) -> ir.Value:
        is_spared = self._shown.has_weights_alone_quantized and original in self._flow.data
        if not self._imitate or is_spared or original.name in self._coded:
            return value
        return self.quantize(value, self._quantization)


def _coarseness(precision: str) -> float:
    return ROUNDOFF.get(precision, 0.0)


def _exact_results(flow: Flow) -> set[ir.Value]:
    """Gives those that work out a size, an integer or a condition in floats, from whole numbers alone."""
    ends = set()
    sinks = []
    rounding = flow.inexact & flow.data
    for node in flow.nodes:
        floats = {slot: value for slot, value in enumerate(node.inputs) if value in flow.floats}
        sinks += [value for slot, value in floats.items() if sets_size(node, slot) and value not in flow.data]
        if (
            node.op_type in CASTS | COMPARISONS
            and not is_float(node.outputs[0])
            and rounding.isdisjoint(floats.values())
        ):
            ends.add(node.outputs[0])
            sinks += floats.values()
    return ends | flow.upstream(sinks, lambda node, slot: node.inputs[slot] in flow.floats and node.op_type != "Shape")
