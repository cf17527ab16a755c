"""Adding nodes to a model. A rewrite that adds one ahead of its operands ends with `model.graph.sort()`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcheck.graph.values import Operand, names_of, nodes_of, values_of

Definition = Callable[["Builder", ir.Node], Sequence[ir.Value]]
"""It adds the nodes that take another's place, and gives their results. With none, that node stays."""


class Builder:
    """`builder.Add(x, 1.0)` adds a node and gives its result. A Python float takes the type of the tensor beside it."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.place: ir.Graph | ir.Node = model.graph
        """New nodes go at the end of this graph, or before this node."""
        taken = {*names_of(values_of(model.graph)), *(node.name for node in nodes_of(model.graph))}
        self._names = (f"~{number}" for number in itertools.count() if f"~{number}" not in taken)
        self._scalars: dict[tuple[type, object], ir.Value] = {}

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return lambda *operands, **attributes: self.add(operator, operands, **attributes).outputs[0]

    def _insert(self, nodes: list[ir.Node]) -> None:
        if isinstance(self.place, ir.Node):
            self.place.prepend(nodes)
        else:
            self.place.extend(nodes)

    def add(self, operator: str, operands: Sequence[Any], results: int = 1, **attributes: Any) -> ir.Node:
        peers = operands[1:] if operator == "Where" else operands
        like = next((value for value in peers if isinstance(value, ir.Value)), None)
        inputs = [self._as_value(operand, like) for operand in operands]
        outputs = [ir.Value(name=self.new_name()) for _ in range(results)]
        settings = ir.convenience.convert_attributes(attributes)
        node = ir.Node("", operator, inputs, settings, outputs=outputs, name=outputs[0].name)
        self._insert([node])
        return node

    def _as_value(self, operand: Any, like: Operand) -> Operand:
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
        """Gives it with one axis, as the parts of a shape have."""
        return self.Gather(self.Shape(tensor), [axis])

    def reshaped(self, tensor: Operand, *sizes: ir.Value | int) -> ir.Value:
        parts = ([size] if isinstance(size, int) else size for size in sizes)
        return self.Reshape(tensor, self.Concat(*parts, axis=0), allowzero=1)

    def intercept(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Gives all that read the value its changed copy. That takes over its type, and the name of a node's result."""
        uses = value.uses()
        changed = change(value)
        changed.type = value.type
        changed.shape = value.shape
        for node, slot in uses:
            node.replace_input_with(slot, changed)
        if value.producer():
            self.take_over_name(value, changed)
        return changed

    def take_over_name(self, old: ir.Value, new: ir.Value) -> None:
        """Swaps their names. The new value also becomes the graph's output, if the old one was."""
        old.name, new.name = new.name, old.name
        assert old.graph is not None
        outputs = old.graph.outputs
        for place, output in enumerate(outputs):
            if output is old:
                outputs[place] = new

    def replace(self, node: ir.Node, results: Sequence[Operand]) -> None:
        pairs = {old: self.Identity(new) for old, new in zip(node.outputs, results, strict=False) if old.name}
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], list(pairs), list(pairs.values()))

    def splice(self, body: ir.Graph, operands: Sequence[Operand]) -> list[ir.Value]:
        """Moves another graph's nodes here, to run on the operands, and gives its outputs."""
        given = dict(itertools.zip_longest(body.inputs, operands))
        given |= {value: self.constant(value.const_value) for value in body.initializers.values()}
        results = list(body.outputs)
        nodes = list(body)
        for node in nodes_of(body):
            node.name = ""
            for slot, value in enumerate(node.inputs):
                node.replace_input_with(slot, given.get(value, value))
        for value in values_of(body):
            if value.name and value not in given:
                value.name = self.new_name()
        body.outputs.clear()
        body.remove(nodes)
        self._insert(nodes)
        return [given.get(value) or value for value in results]
