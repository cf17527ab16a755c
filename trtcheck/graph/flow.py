"""Where values go in a graph, subgraphs included."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx
from onnx import ModelProto, NodeProto

from trtcheck.core import DTYPES, WIDE_INTEGERS
from trtcheck.graph import model as models

Passes = Callable[[NodeProto, int], bool]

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
# Operators that do most of a model's work.
PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN"}
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
# The type of their result is not that of their first input.
_NOT_LIKE_INPUT = {"Shape", "Size", "IsNaN", "IsInf", "If", "Loop", "Scan", "NonZero", "ArgMax", "ArgMin"}
_NOT_LIKE_INPUT |= {"NonMaxSuppression", *CASTS, *QUANTIZERS, *COMPARISONS}
_WIDE_FLOATS = ("float32", "float16", "bfloat16")


def by_value(node: NodeProto, slot: int) -> bool:
    """Whether the values in this input matter to the node, and not just its shape."""
    return node.op_type not in ("Shape", "Size") and (node.op_type, slot) != ("CastLike", 1)


def unchanged(node: NodeProto, slot: int) -> bool:
    """Whether this input's values come out as they went in."""
    return node.op_type == "Concat" or (slot == 0 and node.op_type in MOVES | CASTS)


def sets_size(node: NodeProto, slot: int) -> bool:
    return slot in SIZE_SLOTS.get(node.op_type, ())


def result_of(node: NodeProto) -> str:
    """A name that tells the node from all others. An RNN may leave out its first output."""
    return next(filter(None, node.output), "")


def _crossings(node: NodeProto) -> Iterator[NodeProto]:
    """Identity nodes that stand for the way values enter and leave the node's subgraphs."""
    for body in models.subgraphs(node):
        entering, leaving = [value.name for value in body.input], [value.name for value in body.output]
        pairs = list(zip(node.input, entering, strict=False))
        if node.op_type == "Loop":
            pairs += zip(leaving, entering[1:], strict=False)
            leaving = leaving[1:]
        elif node.op_type == "Scan":
            states = len(entering) - models.attribute(node, "num_scan_inputs", 0)
            pairs += zip(leaving[:states], entering, strict=False)
        for source, target in [*pairs, *zip(leaving, node.output, strict=False)]:
            yield onnx.helper.make_node("Identity", [source], [target])


class Flow:
    def __init__(self, model: ModelProto) -> None:
        self.skeleton = models.skeleton(model)
        self.signature = models.signature_of(self.skeleton)
        self.specs = models.infer(self.skeleton)
        self.constants = dict(models.constants(self.skeleton.graph))
        self.nodes = [node for graph in models.graphs(self.skeleton.graph) for node in graph.node]
        self.readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self.writers: dict[str, list[NodeProto]] = defaultdict(list)
        links = [link for node in self.nodes for link in _crossings(node)]
        for node in [*self.nodes, *links]:
            for slot, name in enumerate(node.input):
                if name:
                    self.readers[name].append((node, slot))
            for name in filter(None, node.output):
                self.writers[name].append(node)

    def downstream(self, sources: Iterable[str], passes: Passes = by_value) -> set[str]:
        """The sources and all that is computed from them."""
        return _closure(
            sources,
            lambda name: (out for node, slot in self.readers[name] if passes(node, slot) for out in node.output),
        )

    def upstream(self, sinks: Iterable[str], passes: Passes = by_value) -> set[str]:
        def sources(name: str) -> Iterator[str]:
            for node in self.writers[name]:
                yield from (source for slot, source in enumerate(node.input) if passes(node, slot))

        return _closure(sinks, sources)

    def uses(self, name: str, passes: Passes = unchanged) -> list[tuple[NodeProto, int]]:
        """Every node that reads `name`, or what `passes` makes of it."""
        return [use for tensor in sorted(self.downstream([name], passes)) for use in self.readers[tensor]]

    def is_float(self, name: str) -> bool:
        spec = self.specs.get(name)
        return bool(spec and spec.dtype in DTYPES and DTYPES[spec.dtype].is_float)

    def is_bool(self, name: str) -> bool:
        return name in self.specs and self.specs[name].dtype == "bool"

    def scalar(self, name: str) -> float | None:
        """The value of a constant that is one number, however far it has been expanded."""
        while name not in self.constants and len(self.writers[name]) == 1:
            node = self.writers[name][0]
            if node.op_type == "ConstantOfShape":
                return float(onnx.numpy_helper.to_array(node.attribute[0].t).item()) if node.attribute else 0.0
            if node.op_type == "Constant" and node.attribute[0].name in ("value_float", "value_int"):
                return float(onnx.helper.get_attribute_value(node.attribute[0]))
            if node.op_type not in MOVES | CASTS:
                return None
            name = node.input[0]
        tensor = self.constants.get(name)
        is_number = tensor is not None and math.prod(tensor.dims) == 1 and tensor.data_type != tensor.STRING
        return float(onnx.numpy_helper.to_array(tensor).item()) if is_number and tensor else None

    @functools.cached_property
    def shape_inputs(self) -> set[str]:
        """The small integer inputs that are used as sizes. TensorRT calls them shape tensors."""

        def arithmetic(node: NodeProto, slot: int) -> bool:
            return unchanged(node, slot) or node.op_type in ("Add", "Sub", "Mul", "Div", "Min", "Max")

        return {
            name
            for name, spec in self.signature.inputs.items()
            if spec.dtype in WIDE_INTEGERS
            and spec.shape is not None
            and len(spec.shape) <= 1
            and all(0 < size <= 16 for size in spec.shape)
            and any(
                sets_size(node, slot) and node.op_type not in ("NonZero", "Unique")
                for node, slot in self.uses(name, arithmetic)
            )
        }

    @functools.cached_property
    def data(self) -> set[str]:
        """The tensors that depend on the values of the inputs, and not only on shapes."""
        return self.downstream(set(self.signature.inputs) - self.shape_inputs)

    @functools.cached_property
    def floats(self) -> dict[str, str]:
        """The dtype of each float32, float16 and bfloat16 tensor."""
        floats = {name: spec.dtype for name, spec in self.specs.items() if spec.dtype in _WIDE_FLOATS}
        # ONNX infers no types at or after an operator of another domain.
        for node in self.nodes:
            name, like = result_of(node), node.input[-1:] if node.op_type == "Where" else node.input[:1]
            is_like = node.op_type not in _NOT_LIKE_INPUT and "Sequence" not in node.op_type
            if name and name not in self.specs and is_like and like and like[0] in floats:
                floats[name] = floats[like[0]]
        return floats

    @functools.cached_property
    def inexact(self) -> set[str]:
        """The floats that come from float inputs, weights or chance, and not from whole numbers and scalars alone."""
        weights = (name for name, tensor in self.constants.items() if math.prod(tensor.dims) > 1)
        made = (node.output[0] for node in self.nodes if node.op_type in RANDOM | {"DequantizeLinear", "MatMulInteger"})
        sources = {name for name in (*self.signature.inputs, *weights) if self.is_float(name)} | set(made)
        return self.downstream(sources, lambda node, slot: by_value(node, slot) and self._may_give_floats(node))

    def _may_give_floats(self, node: NodeProto) -> bool:
        spec = self.specs.get(result_of(node))
        return not spec or spec.dtype not in DTYPES or self.is_float(spec.name)


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    seen = set(filter(None, start))
    pending = list(seen)
    while pending:
        for name in neighbours(pending.pop()):
            if name and name not in seen:
                seen.add(name)
                pending.append(name)
    return seen
