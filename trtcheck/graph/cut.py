"""Pieces of a graph, and a look at the tensors inside it. Tensors go by their names, which two graphs can share."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtcheck.core import Shape
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import change_tensors, names_of, nodes_of, outputs_of


def reads(node: ir.Node) -> set[str]:
    """Gives its inputs, and whatever its subgraphs take from outside."""
    return {name for reader in nodes_of([node]) for name in names_of(reader.inputs)}


def needed(model: ir.Model, outputs: Collection[str], stop: Collection[str] = ()) -> tuple[list[ir.Node], set[str]]:
    """Gives the nodes that compute `outputs` when the tensors in `stop` are given, and all that they read."""
    wanted = set(outputs)
    nodes = []
    for node in reversed(model.graph):
        if any(name in wanted and name not in stop for name in names_of(node.outputs)):
            nodes.append(node)
            wanted |= reads(node)
    return nodes[::-1], wanted


def piece(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], shapes: Mapping[str, Shape]) -> ir.Model:
    """Gives a part of the model. It has the `shapes` that were seen for some inputs, and none that were inferred."""
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    for value in outputs_of(graph):
        value.shape = None
    for value in graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape([None if size < 0 else size for size in shapes[str(value.name)]])
    return ir.Model(graph, ir_version=model.ir_version)


def exposing(model: ir.Model, names: Sequence[str], view: str = "values") -> ir.Model:
    """Gives a copy whose outputs are the "values", the "shapes" or the "peaks" of these tensors, in order."""
    model = model.clone()
    builder = Builder(model)
    values = ir.convenience.create_value_mapping(model.graph)
    views = {"values": builder.Identity, "shapes": builder.Shape, "peaks": lambda x: builder.ReduceMax(builder.Abs(x))}
    model.graph.outputs[:] = [views[view](values[name]) for name in names]
    if view == "peaks":
        change_tensors(model, _within_float16)
    return model


def _within_float16(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Clamps a constant as a conversion to float16 does, so that a mask's -1e9 is no overflow."""
    if tensor.dtype != ir.DataType.FLOAT:
        return tensor
    return ir.Tensor(np.asarray(np.clip(tensor.numpy(), -FLOAT16_MAX, FLOAT16_MAX), np.float32))


def label(node: ir.Node) -> str:
    name = f" {node.name!r}" if node.name else ""
    return f"{node.op_type}{name}, which makes {node.outputs[0].name!r}"
