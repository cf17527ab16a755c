"""What trtcheck asks of a graph's tensors and nodes. An operand that is left out is None."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from trtcheck.core import DTYPES, Array, Signature, TensorSpec

Operand = ir.Value | None
Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# The domain of a node that a Python function computes, and the key of its metadata that names the function.
PYTHON = "trtcheck.python"
# This key of a node's metadata names the tensor that says how many of its rows are valid.
COUNTED_BY = "trtcheck.counted_by"
# This key of a constant's metadata has the type that the file gave it.
FORMER_TYPE = "trtcheck.former_type"
# Names that exporters give to sizes they know nothing about. Two of them are not the same size.
_PLACEHOLDER = re.compile(r"|\?|-1|\*|none|unknown|dynamic", re.IGNORECASE)
_NAMES = {row.onnx: row.name for row in DTYPES.values()}
_FLOATS = {name for name, row in DTYPES.items() if row.is_float}


def dtype_of(value: Operand) -> str:
    """Gives a name from `DTYPES`, or else ONNX's own, such as "double" or "sequence", or else "unknown"."""
    if value is None or value.type is None:
        return "unknown"
    if isinstance(value.type, ir.TensorType):
        return _NAMES.get(value.type.dtype) or value.type.dtype.name.lower()
    return type(value.type).__name__.removesuffix("Type").lower()


def is_float(value: Operand) -> bool:
    return dtype_of(value) in _FLOATS


def is_bool(value: Operand) -> bool:
    return dtype_of(value) == "bool"


def spec_of(value: Operand) -> TensorSpec:
    name = str(value.name) if value else ""
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType):
        return TensorSpec(name, dtype_of(value), None)
    sizes = tuple(max(dim, -1) if isinstance(dim, int) else -1 for dim in value.shape)
    names = ("" if isinstance(dim, int) else dim.value or "" for dim in value.shape)
    return TensorSpec(name, dtype_of(value), sizes, tuple("" if _PLACEHOLDER.fullmatch(dim) else dim for dim in names))


def constant_of(value: Operand) -> ir.TensorProtocol | None:
    return ir.convenience.get_const_tensor(value) if value else None


def array_of(constant: ir.Value) -> Array:
    tensor = constant_of(constant)
    assert tensor is not None
    return tensor.numpy()


def names_of(values: Iterable[Operand]) -> list[str]:
    return [value.name for value in values if value and value.name]


def result_of(node: ir.Node) -> ir.Value:
    """Gives the node's first result. An RNN may leave out its first output."""
    return next((value for value in node.outputs if value.name), ir.Value(name=""))


def name_of(node: ir.Node) -> str:
    """Gives the name by which `keep_float32` knows it."""
    return node.name or str(result_of(node).name)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.data.values() if type(attribute.value) is ir.Graph]


def nodes_of(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Gives each node, and then those within it.

    onnx-ir's `all_nodes` is slower, and fails at a subgraph that a function takes as an attribute.
    """
    for node in graph:
        yield node
        for body in subgraphs(node):
            yield from nodes_of(body)


def graphs_of(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Gives the graph, and all within it."""
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from graphs_of(body)


def outputs_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Gives the inputs, initializers and results of the graph, and of all within it."""
    for scope in graphs_of(graph):
        yield from (*scope.inputs, *scope.initializers.values(), *outputs_of(scope))


def forget_types(values: Iterable[ir.Value]) -> None:
    """Drops their types and shapes, except for the outputs of a graph."""
    for value in values:
        if not value.is_graph_output():
            value.type = value.shape = None


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


@functools.cache
def schema_of(operator: str, opset: int) -> Any:
    """Gives None for an operator that ONNX does not have in that opset."""
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def real_inputs(model: ir.Model) -> list[ir.Value]:
    """Leaves out the weights, which older exporters list as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def signature_of(model: ir.Model) -> Signature:
    """Gives the model's inputs and outputs, with float64 as the float32 that an engine has for it."""

    def edges(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
        specs = map(spec_of, values)
        return {spec.name: replace(spec, dtype="float32") if spec.dtype == "double" else spec for spec in specs}

    return Signature(edges(real_inputs(model)), edges(model.graph.outputs))


def every_graph(model: ir.Model) -> Iterator[ir.Graph]:
    """Gives those of its local functions too."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from graphs_of(graph)


def tensors_of(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in every_graph(model):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        yield from (attribute.value for node in graph for attribute in _tensor_attributes(node))


def change_tensors(model: ir.Model, change: Change) -> None:
    """Replaces each initializer, and each attribute that is a tensor."""
    for graph in every_graph(model):
        for value in graph.initializers.values():
            assert value.const_value is not None
            tensor = value.const_value = change(value.const_value)
            value.type = ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(tensor.shape.numpy())
        for node in graph:
            change_attributes(node, change)


def change_attributes(node: ir.Node, change: Change) -> None:
    for attribute in _tensor_attributes(node):
        if (tensor := change(attribute.value)) is not attribute.value:
            node.attributes.add(ir.AttrTensor(attribute.name, tensor))


def _tensor_attributes(node: ir.Node) -> list[ir.Attr]:
    attributes = node.attributes.data.values()
    return [
        attribute for attribute in attributes if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref()
    ]
