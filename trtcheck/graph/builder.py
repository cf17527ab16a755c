"""Adding nodes to a model. They go at the end of their graph, so a rewrite ends with `model.graph.sort()`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcheck.graph.values import Operand

Definition = Callable[["Builder", ir.Node], Sequence[ir.Value]]
"""It adds the nodes that take another's place, and gives their results. With none, that node stays."""


class Builder:
    """`builder.Add(x, 1.0)` adds a node and gives its result. A Python float takes the type of the tensor beside it."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        """New nodes go here."""
        taken = {*ir.convenience.create_value_mapping(model.graph), *(node.name for node in model.graph.all_nodes())}
        self._names = (f"~{number}" for number in itertools.count() if f"~{number}" not in taken)
        self._scalars: dict[tuple[type, object], ir.Value] = {}

    def work_beside(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.graph = node.graph

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return functools.partial(self._first_result, operator)

    def _first_result(self, operator: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.add(operator, operands, **attributes).outputs[0]

    def add(self, operator: str, operands: Sequence[Any], results: int = 1, **attributes: Any) -> ir.Node:
        peers = operands[1:] if operator == "Where" else operands
        like = next((value for value in peers if isinstance(value, ir.Value)), None)
        inputs = [self._operand(operand, like) for operand in operands]
        outputs = [ir.Value(name=self.new_name()) for _ in range(results)]
        settings = ir.convenience.convert_attributes(attributes)
        return ir.Node("", operator, inputs, settings, outputs=outputs, name=outputs[0].name, graph=self.graph)

    def _operand(self, operand: Any, like: Operand) -> Operand:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if type(operand) is float:
            constant = self.constant(np.float32(operand))
            return self.CastLike(constant, like) if like else constant
        return self.constant(operand)

    def new_name(self) -> str:
        return next(self._names)

    def constant(self, content: Any) -> ir.Value:
        """Adds an initializer with a tensor, an array, a list or a number. Equal numbers share one."""
        key = (type(content), content if np.isscalar(content) else object())
        if key not in self._scalars:
            tensor = content if hasattr(content, "numpy") else ir.Tensor(np.asarray(content))
            self._scalars[key] = ir.val(self.new_name(), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            self.model.graph.register_initializer(self._scalars[key])
        return self._scalars[key]

    def scalar_input(self, name: str) -> ir.Value:
        value = ir.val(name, ir.DataType.FLOAT, [])
        self.model.graph.inputs.append(value)
        return value

    def size(self, tensor: Operand, axis: int) -> ir.Value:
        """The result has one axis, as the parts of a shape do."""
        return self.Gather(self.Shape(tensor), [axis])

    def reshaped(self, tensor: Operand, *sizes: ir.Value | int) -> ir.Value:
        parts = ([size] if isinstance(size, int) else size for size in sizes)
        return self.Reshape(tensor, self.Concat(*parts, axis=0), allowzero=1)

    def intercept(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Gives all that read the value its changed copy. That takes over its type, and the name of a node's result."""
        uses, changed = value.uses(), change(value)
        changed.type, changed.shape = value.type, value.shape
        for node, slot in uses:
            node.replace_input_with(slot, changed)
        if value.producer():
            self.take_over_name(value, changed)
        return changed

    def take_over_name(self, old: ir.Value, new: ir.Value) -> None:
        """The new value also becomes the graph's output, if the old one was."""
        old.name, new.name = new.name, old.name
        for place, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[place] = new

    def replace(self, node: ir.Node, results: Sequence[Operand]) -> None:
        pairs = {old: self.Identity(new) for old, new in zip(node.outputs, results, strict=False) if old.name}
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], [], list(pairs), list(pairs.values()))

    def splice(self, body: ir.Graph, operands: Sequence[Operand]) -> list[ir.Value]:
        """Moves another graph's nodes here, to run on the operands, and gives its outputs."""
        given = dict(itertools.zip_longest((value for value in body.inputs if not value.is_initializer()), operands))
        given |= {value: self.constant(value.const_value) for value in body.initializers.values()}
        results, nodes = list(body.outputs), list(body)
        inner_inputs = [value for graph in body.subgraphs() for value in graph.inputs]
        for node in body.all_nodes():
            node.name = ""
            for slot, value in enumerate(node.inputs):
                node.replace_input_with(slot, given.get(value, value))
        for value in (*inner_inputs, *(value for node in body.all_nodes() for value in node.outputs)):
            value.name = value.name and self.new_name()
        for value in (value for node in nodes for value in node.outputs):
            value.type = value.shape = None
        body.outputs.clear()
        body.remove(nodes)
        self.graph.extend(nodes)
        return [given.get(value) or value for value in results]
