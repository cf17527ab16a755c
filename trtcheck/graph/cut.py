"""Pieces of a graph, and a look at the tensors inside it. Tensors go by their names, which two graphs can share."""

import functools
from collections.abc import Collection, Container, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from trtcheck.core import Tensors
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import FLOAT, change_tensors, names_of, nodes_of, outputs_of


def reads(node: ir.Node) -> set[str]:
    """Gives its inputs, and whatever its subgraphs take from outside."""
    return {name for reader in nodes_of([node]) for name in names_of(reader.inputs)}


class Cutter:
    """Cuts pieces from a model, which must not change meanwhile."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self.outputs = names_of(model.graph.outputs)
        self._places = {node: place for place, node in enumerate(model.graph)}
        self._reads = functools.cache(lambda node: reads(node) & self.values.keys())

    def place_of(self, name: str) -> int:
        """Gives the number of the node that makes the tensor."""
        node = self.values[name].producer()
        return self._places[node] if node else 0

    def needed(self, outputs: Iterable[str], given: Container[str] = ()) -> tuple[list[ir.Node], set[str]]:
        """Gives the nodes that compute `outputs` from the `given` tensors, in order, and all the tensors on the way."""
        nodes = set()
        tensors = set(outputs)
        pending = list(tensors)
        while pending:
            name = pending.pop()
            if name not in given and (node := self.values[name].producer()):
                nodes.add(node)
                pending += self._reads(node) - tensors
                tensors |= self._reads(node)
        return sorted(nodes, key=self._places.__getitem__), tensors

    def piece(self, outputs: Sequence[str], given: Collection[str], *, with_unread: bool = False) -> ir.Model:
        """Gives those nodes as a model. Its inputs are the `given` tensors that they read, or else all."""
        nodes, tensors = self.needed(outputs, given)
        tensors.update(given if with_unread else ())
        tensors -= set(names_of(outputs_of(nodes)))
        edge = [self.values[name] for name in sorted(tensors)]
        view = ir.GraphView(
            [self.values[name] for name in given if name in tensors],
            [self.values[name] for name in outputs],
            nodes=nodes,
            initializers=[value for value in edge if value.is_initializer()],
            opset_imports=dict(self.model.opset_imports),
            name=self.model.graph.name,
        )
        return ir.Model(view.clone(), ir_version=self.model.ir_version, functions=list(self.model.functions.values()))

    def piece_for(self, outputs: Sequence[str], given: Tensors) -> ir.Model:
        """Gives a piece whose inputs have the ranks of these arrays, and their types where the model has none."""
        model = self.piece(outputs, given)
        for value in model.graph.inputs:
            array = given[str(value.name)]
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape = ir.Shape([None] * array.ndim)
        return model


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
    if tensor.dtype != FLOAT:
        return tensor
    return ir.Tensor(np.asarray(np.clip(tensor.numpy(), -FLOAT16_MAX, FLOAT16_MAX), np.float32))


def label(node: ir.Node) -> str:
    name = f" {node.name!r}" if node.name else ""
    return f"{node.op_type}{name}, which makes {node.outputs[0].name!r}"
