"""The nodes that read an input, also after it was scaled and shifted by constants."""

import math
from dataclasses import dataclass

from onnx import NodeProto

from trtcheck.core import TensorSpec
from trtcheck.graph.flow import Flow


@dataclass(frozen=True)
class Use:
    """The node reads `scale * input + offset` at `slot`."""

    node: NodeProto
    slot: int
    scale: float = 1.0
    offset: float = 0.0

    @property
    def place(self) -> tuple[str, int]:
        return self.node.op_type, self.slot

    def source_of(self, value: float) -> float:
        """The input that the node reads as `value`."""
        return (value - self.offset) / self.scale


def uses_of(flow: Flow, name: str) -> list[Use]:
    found, pending, seen = [], [(name, 1.0, 0.0)], set()
    while pending:
        source, scale, offset = pending.pop()
        for node, slot in flow.uses(source):
            found.append(Use(node, slot, scale, offset))
            if (step := linear_step(flow, node, slot)) and node.output[0] not in seen:
                seen.add(node.output[0])
                pending.append((node.output[0], scale * step[0], offset * step[0] + step[1]))
    return found


def linear_step(flow: Flow, node: NodeProto, slot: int) -> tuple[float, float] | None:
    """What the node multiplies this operand by, and then adds, if both are constants."""
    if node.op_type == "Neg":
        return -1.0, 0.0
    other = flow.scalar(node.input[1 - slot]) if node.op_type in ("Add", "Sub", "Mul", "Div") else None
    if other is None or not math.isfinite(other):
        return None
    if node.op_type in ("Add", "Sub"):
        return (1.0, other) if node.op_type == "Add" else (-1.0, other) if slot else (1.0, -other)
    if other and node.op_type == "Mul":
        return other, 0.0
    return (1 / other, 0.0) if other and slot == 0 else None


def input_axis(flow: Flow, table: TensorSpec, axis: int) -> tuple[str, int] | None:
    """The input axis that has the same size as this one."""
    axis %= len(table.shape or (0,))
    if table.name in flow.signature.inputs:
        return table.name, axis
    for name, spec in flow.signature.inputs.items():
        if table.dim_name(axis) and table.dim_name(axis) in spec.dim_names:
            return name, spec.dim_names.index(table.dim_name(axis))
    return None
