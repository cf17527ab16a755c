"""The nodes that read an input, also after it was scaled and shifted by constants."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from trtcheck.core.facts import Extent, Range, fact_from_name
from trtcheck.graph.flow import Flow, scalar
from trtcheck.graph.values import Operand, is_bool, is_float, spec_of


@dataclass(frozen=True)
class Use:
    """The node reads `scale * input + offset` at `slot`."""

    node: ir.Node
    slot: int
    scale: float = 1.0
    offset: float = 0.0

    @property
    def place(self) -> tuple[str, int]:
        return self.node.op_type, self.slot

    @property
    def operand(self) -> Operand:
        return self.node.inputs[self.slot]

    @property
    def other(self) -> Operand:
        """This is the other operand of a node that has two."""
        return self.node.inputs[1 - self.slot]

    def source_of(self, value: float) -> float:
        """Gives the input that the node reads as `value`."""
        return (value - self.offset) / self.scale

    def range_for(self, low: float, high: float) -> Range:
        """Gives the inputs that the node reads as this range."""
        low, high = sorted(map(self.source_of, (low, high)))
        return low, high


class Input:
    """What a rule gets to see of one input of the graph."""

    def __init__(self, flow: Flow, value: ir.Value) -> None:
        self.flow = flow
        self.value = value
        self.spec = spec_of(value)
        self.name = self.spec.name
        self.shape = self.spec.shape or ()
        self.rank = len(self.shape)
        self.by_name = fact_from_name(self.spec)
        self.is_float, self.is_bool = is_float(value), is_bool(value)
        self.uses = uses_of(flow, value)

    def same_axis(self, tensor: Operand, axis: int) -> tuple[str, int] | None:
        """Gives the axis of an input that has the same size as this axis of a tensor."""
        table = spec_of(tensor)
        inputs = self.flow.signature.inputs
        axis %= len(table.shape or (0,))
        if table.name in inputs:
            return table.name, axis
        for name, spec in inputs.items():
            if table.dim_name(axis) and table.dim_name(axis) in spec.dim_names:
                return name, spec.dim_names.index(table.dim_name(axis))
        return None

    def extent(self, tensor: Operand, axis: int) -> Extent | None:
        size = size_of(tensor, axis)
        return size if size >= 0 else self.same_axis(tensor, axis)


def size_of(tensor: Operand, axis: int) -> int:
    """Gives -1 if it is not known. An axis that the tensor lacks is left for ONNX Runtime to refuse."""
    shape = spec_of(tensor).shape or (-1,)
    return shape[axis % len(shape)]


def uses_of(flow: Flow, value: ir.Value) -> list[Use]:
    found = []
    pending = [(value, 1.0, 0.0)]
    seen = set()
    while pending:
        source, scale, offset = pending.pop()
        for node, slot in flow.uses(source):
            found.append(Use(node, slot, scale, offset))
            if (step := linear_step(node, slot)) and node not in seen:
                seen.add(node)
                pending.append((node.outputs[0], scale * step[0], offset * step[0] + step[1]))
    return found


def linear_step(node: ir.Node, slot: int) -> tuple[float, float] | None:
    """Gives what the node multiplies this operand by, and then adds, if both are constants."""
    if node.op_type == "Neg":
        return -1.0, 0.0
    other = scalar(node.inputs[1 - slot]) if node.op_type in ("Add", "Sub", "Mul", "Div") else None
    if other is None or not math.isfinite(other):
        return None
    if node.op_type == "Add":
        return 1.0, other
    if node.op_type == "Sub":
        return (-1.0, other) if slot else (1.0, -other)
    if other and node.op_type == "Mul":
        return other, 0.0
    return (1 / other, 0.0) if other and slot == 0 else None
