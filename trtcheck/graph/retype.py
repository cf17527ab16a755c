"""Changing the float types of a whole graph, of some of its nodes, or of its inputs and outputs. All work in place."""

import copy
import functools
from collections.abc import Collection, Container, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcheck.core import DTYPES, Array, Shape
from trtcheck.core.arrays import converted
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import Flow
from trtcheck.graph.values import (
    FLOAT,
    FORMER_TYPE,
    HALF_TYPES,
    Operand,
    change_attributes,
    change_tensors,
    constant_of,
    name_of,
    nodes_of,
    real_inputs,
    spec_of,
    subgraphs,
    values_of,
)

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "precision"}


def widen(model: ir.Model) -> None:
    """Turns every float16 and bfloat16 into float32."""
    retype(model, HALF_TYPES, "float32")


def retype(model: ir.Model, types: Container[int | None], dtype: str) -> None:
    """Turns every tensor of these types into `dtype`."""
    change_tensors(model, functools.partial(_converted, types, dtype))
    for value in values_of(model.graph):
        if value.dtype in types:
            value.type = copy.deepcopy(value.type)  # Clones of the model share it.
            value.dtype = ir.DataType(DTYPES[dtype].onnx)
    for node in nodes_of(model.graph):
        _retype_attributes(node, types, dtype)


def _retype_attributes(node: ir.Node, types: Container[int | None], dtype: str) -> None:
    for name in _TYPE_ATTRIBUTES.intersection(node.attributes):
        if node.attributes[name].value in types:
            node.attributes.add(ir.AttrInt64(name, DTYPES[dtype].onnx))


def _converted(types: Container[int | None], dtype: str, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Gives it in `dtype` if it has one of the `types`. A finite value stays finite."""
    if tensor.dtype not in types:
        return tensor
    values = tensor.numpy()
    row = DTYPES[dtype]
    if values.itemsize > row.numpy.itemsize:
        values = np.where(np.isinf(values), values, np.clip(values, *row.limits))
    return ir.Tensor(converted(values, row.numpy), metadata_props={FORMER_TYPE: tensor.dtype.name})


def cast_edges(model: ir.Model, dtypes: Mapping[str, str]) -> None:
    """Gives these inputs and outputs other types, by a cast."""
    builder = Builder(model)
    for value in (*real_inputs(model), *model.graph.outputs):
        if value.name not in dtypes:
            continue
        outer_type = ir.TensorType(ir.DataType(DTYPES[dtypes[str(value.name)]].onnx))
        if value.is_graph_input():
            builder.intercept(value, functools.partial(builder.Cast, to=value.dtype))
            value.type = outer_type
        else:
            outer = builder.Cast(value, to=outer_type.dtype)
            outer.type = outer_type
            outer.shape = value.shape
            builder.take_over_name(value, outer)
    model.graph.sort()


def reshape_inputs(model: ir.Model, names: Collection[str], shape: Shape) -> None:
    """Gives these inputs another shape of the same size. Their readers still get the old one."""
    builder = Builder(model)
    for value in real_inputs(model):
        if value.name in names:
            builder.intercept(value, lambda given: builder.Reshape(given, np.array(spec_of(given).shape, np.int64)))
            value.shape = ir.Shape(shape)
    model.graph.sort()


def keep_in_float32(model: ir.Model, names: Collection[str], original: ir.Model | None = None) -> None:
    """Makes these nodes of a half-precision graph compute in float32. What passes between them stays wide.

    The model has its types. The nodes' constants come from the float32 `original`, where it has the same ones.
    """
    builder = Builder(model)
    floats = Flow(model).floats
    halves = {value: DTYPES[dtype].onnx for value, dtype in floats.items() if dtype != "float32"}
    originals = {name_of(node): node.inputs for node in original.graph} if original else {}
    wide: dict[Operand, Operand] = {}  # It has a float32 form of a half-precision tensor.
    kept: set[ir.Value] = set()  # It has the half-precision results of these nodes.

    def widened(node: ir.Node, slot: int) -> ir.Value:
        if (rounded := constant_of(node.inputs[slot])) is None:
            return wide.get(node.inputs[slot]) or builder.Cast(node.inputs[slot], to=FLOAT)
        unrounded = dict(enumerate(originals.get(name_of(node), ()))).get(slot)
        return builder.constant(_best_values(rounded, constant_of(unrounded)))

    for node in list(model.graph):
        is_cast = node.op_type == "Cast"
        if is_cast and node.outputs[0] in halves and (node.inputs[0] in floats or node.inputs[0] in kept):
            # A converter may have made it a cast to its own type.
            wide[node.outputs[0]] = wide.get(node.inputs[0]) if node.inputs[0] in halves else node.inputs[0]
            kept.update(node.outputs if node.inputs[0] in kept else ())
        elif is_cast and floats.get(node.outputs[0]) == "float32" and node.inputs[0] in kept:
            node.replace_input_with(0, wide[node.inputs[0]])
        elif name_of(node) in names and not subgraphs(node):
            node.name = name_of(node)
            _retype_attributes(node, HALF_TYPES, "float32")
            change_attributes(node, functools.partial(_converted, HALF_TYPES, "float32"))
            for slot, value in enumerate(node.inputs):
                if value in halves:
                    node.replace_input_with(slot, widened(node, slot))
            for value in filter(halves.__contains__, node.outputs):
                half = builder.intercept(value, functools.partial(builder.Cast, to=halves[value]))
                value.type = ir.TensorType(FLOAT)
                wide[half] = value
                halves[half] = halves[value]
                kept.add(half)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def _best_values(rounded: ir.TensorProtocol, unrounded: ir.TensorProtocol | None) -> Array:
    values = np.asarray(rounded.numpy(), np.float32)
    if unrounded is None or unrounded.dtype != FLOAT or unrounded.shape != rounded.shape:
        return values
    # Converters clamp what float16 cannot hold, at both ends of its range.
    first, second = (np.clip(array, -FLOAT16_MAX, FLOAT16_MAX) for array in (values, unrounded.numpy()))
    return unrounded.numpy() if np.allclose(first, second, rtol=2**-7, atol=2e-7) else values
