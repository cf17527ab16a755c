"""Where values go in a graph, subgraphs included."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from trtcheck.core import DTYPES, WIDE_INTEGERS
from trtcheck.graph.values import (
    Operand,
    constant_of,
    dtype_of,
    is_float,
    nodes_of,
    real_inputs,
    result_of,
    signature_of,
    spec_of,
    subgraphs,
    values_of,
)

Passes = Callable[[ir.Node, int], bool]
"""It tells whether a walk goes on through this input of a node."""

# The inputs of each operator that decide the size of its result.
SIZE_SLOTS = {
    "Reshape": (1,), "Expand": (1,), "Tile": (1,), "ConstantOfShape": (0,), "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4), "TopK": (1,), "Resize": (1, 2, 3), "Upsample": (1,), "Pad": (1, 3),
    "Split": (1,), "OneHot": (1,), "Loop": (0,), "NonZero": (0,), "Unique": (0,), "Compress": (1,),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
}  # fmt: skip
# Operators that keep the order of their first input's elements, and those that only move them.
RESHAPES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
MOVES = RESHAPES | {"Transpose", "Expand", "Slice", "Split", "Tile", "Gather", "GatherElements", "GatherND"}
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
CASTS = {"Cast", "CastLike"}
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
# Operators that pick among values, by the input that holds them.
SELECTIONS = {"ArgMax": 0, "ArgMin": 0, "TopK": 0, "Hardmax": 0, "NonMaxSuppression": 1}
# Operators that do most of a model's work. The first have a weight as their second input.
WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
PRODUCTS = {*WEIGHTED, "Einsum", "Attention", "LSTM", "GRU", "RNN"}
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
# These change only how values are stored.
PLUMBING = {*CASTS, *QUANTIZERS, "DequantizeLinear"}
# The type of their result is not that of their first input.
_NOT_LIKE_INPUT = {"Shape", "Size", "IsNaN", "IsInf", "If", "Loop", "Scan", "NonZero", "ArgMax", "ArgMin"}
_NOT_LIKE_INPUT |= {"NonMaxSuppression", *CASTS, *QUANTIZERS, *COMPARISONS}
_WIDE_FLOATS = ("float32", "float16", "bfloat16")


def by_value(node: ir.Node, slot: int) -> bool:
    """Tells whether the values in this input matter to the node, and not just its shape."""
    return node.op_type not in ("Shape", "Size") and (node.op_type, slot) != ("CastLike", 1)


def unchanged(node: ir.Node, slot: int) -> bool:
    """Tells whether this input's values come out as they went in."""
    return node.op_type == "Concat" or (slot == 0 and node.op_type in MOVES | CASTS)


def unchanged_or(*operators: str) -> Passes:
    """Gives a walk that also goes through these operators."""
    return lambda node, slot: unchanged(node, slot) or node.op_type in operators


def sets_size(node: ir.Node, slot: int) -> bool:
    return slot in SIZE_SLOTS.get(node.op_type, ())


def sources_of(value: Operand, operators: set[str]) -> list[ir.Value]:
    """Gives the value, and then what it was before each of these operators that made it."""
    chain = []
    while value:
        chain.append(value)
        node = value.producer()
        value = node.inputs[0] if node and node.op_type in operators else None
    return chain


def fill_of(value: ir.Value) -> ir.TensorProtocol | None:
    """Gives a constant's values, or the one that a ConstantOfShape repeats."""
    node = value.producer()
    if node and node.op_type == "ConstantOfShape":
        return node.attributes.get_tensor("value", ir.tensor([0.0]))
    return constant_of(value)


def scalar(value: Operand) -> float | None:
    """Gives the value of a constant that is one number, however far it has been expanded."""
    tensor = fill_of(sources_of(value, MOVES | CASTS)[-1]) if value else None
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item())


def _crossings(node: ir.Node) -> Iterator[tuple[Operand, ir.Value]]:
    """Gives each value that enters or leaves one of the node's subgraphs, with what it becomes."""
    for body in subgraphs(node):
        entering, leaving = list(body.inputs), list(body.outputs)
        yield from zip(node.inputs, entering, strict=False)
        if node.op_type == "Loop":
            yield from zip(leaving, entering[1:], strict=False)
            leaving = leaving[1:]
        elif node.op_type == "Scan":
            states = len(entering) - node.attributes.get_int("num_scan_inputs", 0)
            yield from zip(leaving[:states], entering, strict=False)
        yield from zip(leaving, node.outputs, strict=False)


class Flow:
    """It needs a model that has its types. What it has worked out once stays as it is if the model then changes."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.signature = signature_of(model)
        self.inputs, self.outputs = real_inputs(model), list(model.graph.outputs)
        self.nodes = list(nodes_of(model.graph))
        self.crosses_from: dict[Operand, list[Operand]] = defaultdict(list)
        self._crosses_to: dict[Operand, list[Operand]] = defaultdict(list)
        for node in self.nodes:
            for source, target in _crossings(node):
                self._crosses_to[source].append(target)
                self.crosses_from[target].append(source)
        self.shape_inputs = set(filter(self._is_shape_tensor, self.inputs))
        self.data = self.downstream(set(self.inputs) - self.shape_inputs)
        """These depend on the values of the inputs, and not only on shapes."""
        self.floats = self._floats()
        """It has the dtype of each float32, float16 and bfloat16 tensor."""

    def downstream(self, sources: Iterable[Operand], passes: Passes = by_value) -> set[ir.Value]:
        """Gives the sources and all that is computed from them."""

        def results(value: ir.Value) -> Iterator[Operand]:
            yield from self._crosses_to.get(value, ())
            for node, slot in value.uses():
                if passes(node, slot):
                    yield from node.outputs

        return _closure(sources, results)

    def upstream(self, sinks: Iterable[Operand], passes: Passes = by_value) -> set[ir.Value]:
        def operands(value: ir.Value) -> Iterator[Operand]:
            yield from self.crosses_from.get(value, ())
            if node := value.producer():
                yield from (source for slot, source in enumerate(node.inputs) if passes(node, slot))

        return _closure(sinks, operands)

    def uses(self, value: ir.Value, passes: Passes = unchanged) -> list[tuple[ir.Node, int]]:
        """Gives every node that reads the value, or what `passes` makes of it, with the slot."""
        reached = sorted(self.downstream([value], passes), key=lambda tensor: str(tensor.name))
        return [use for tensor in reached for use in tensor.uses()]

    def results_of(self, *operators: str) -> list[ir.Value]:
        return [node.outputs[0] for node in self.nodes if node.op_type in operators]

    def _is_shape_tensor(self, value: ir.Value) -> bool:
        """That is TensorRT's word for a small integer input that is used as sizes."""
        shape = spec_of(value).shape
        if dtype_of(value) not in WIDE_INTEGERS or shape is None or shape[1:] or not all(0 < n <= 16 for n in shape):
            return False
        uses = self.uses(value, unchanged_or("Add", "Sub", "Mul", "Div", "Min", "Max"))
        return any(sets_size(node, slot) and node.op_type not in ("NonZero", "Unique") for node, slot in uses)

    def _floats(self) -> dict[ir.Value, str]:
        floats = {value: dtype for value in values_of(self.model.graph) if (dtype := dtype_of(value)) in _WIDE_FLOATS}
        # ONNX infers no types at or after an operator of another domain.
        for node in self.nodes:
            if node.inputs and node.op_type not in _NOT_LIKE_INPUT and "Sequence" not in node.op_type:
                like = node.inputs[-1 if node.op_type == "Where" else 0]
                if like in floats and not result_of(node).dtype:
                    floats[result_of(node)] = floats[like]
        return floats

    @functools.cached_property
    def inexact(self) -> set[ir.Value]:
        """These floats come from float inputs, weights or chance, and not from whole numbers and scalars alone."""

        def gives_floats(node: ir.Node, slot: int) -> bool:
            result = result_of(node)
            return by_value(node, slot) and (is_float(result) or dtype_of(result) not in DTYPES)

        operands = {value for node in self.nodes for value in node.inputs if is_float(value)}
        weights = (value for value in operands if (tensor := constant_of(value)) is not None and tensor.size > 1)
        made = self.results_of(*RANDOM, "DequantizeLinear", "MatMulInteger")
        return self.downstream([*filter(is_float, self.inputs), *weights, *made], gives_floats)


def _closure(start: Iterable[Operand], neighbours: Callable[[ir.Value], Iterable[Operand]]) -> set[ir.Value]:
    seen: set[ir.Value] = set()
    pending = list(start)
    while pending:
        value = pending.pop()
        if value and value not in seen:
            seen.add(value)
            pending += neighbours(value)
    return seen
