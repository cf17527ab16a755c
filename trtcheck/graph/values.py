"""What trtcheck asks of a graph's tensors and nodes. An operand that is left out is None."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from trtcheck.core import DTYPES, Array, Signature, TensorSpec

Operand = ir.Value | None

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
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def real_inputs(model: ir.Model) -> list[ir.Value]:
    """Older exporters list the weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def signature_of(model: ir.Model) -> Signature:
    """Gives the model's inputs and outputs, with float64 as the float32 that an engine has for it."""

    def edges(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
        specs = {spec.name: spec for spec in map(spec_of, values)}
        doubles = (name for name, spec in specs.items() if spec.dtype == "double")
        return specs | {name: dataclasses.replace(specs[name], dtype="float32") for name in doubles}

    return Signature(edges(real_inputs(model)), edges(model.graph.outputs))


def tensors_of(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
    yield from (attribute.value for _, attribute in _tensor_attributes(model))


def change_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replaces each initializer, and each attribute that is a tensor."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            tensor = value.const_value = change(value.const_value)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node, attribute in list(_tensor_attributes(model)):
        node.attributes.add(ir.AttrTensor(attribute.name, change(attribute.value)))


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield node, attribute
