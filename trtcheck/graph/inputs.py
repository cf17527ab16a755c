"""What the graph says about the values that each input may hold."""

import math

from onnx import NodeProto

from trtcheck.core import DTYPES, InputFact, TensorSpec, fact_from_name
from trtcheck.graph.flow import COMPARISONS, Flow, by_value, sets_size, unchanged
from trtcheck.graph.model import attribute

_LENGTH_SLOTS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}


def input_facts(flow: Flow) -> dict[str, InputFact]:
    facts = {}
    for name, spec in flow.signature.inputs.items():
        if name in flow.shape_inputs or spec.dtype not in DTYPES:
            continue
        rules = (_positive, _scale) if flow.is_float(name) else (_index, _mask, _length, _divisor, _count)
        fact = next((fact for rule in rules if (fact := rule(flow, spec))), None) or fact_from_name(spec)
        if fact:
            facts[name] = fact
    return facts


def _offsets(flow: Flow, name: str) -> list[tuple[NodeProto, int, int]]:
    """Each use of the input's values, with the constant that was added to them on the way."""
    found, pending, seen = [], [(name, 0)], set()
    while pending:
        source, offset = pending.pop()
        for node, slot in flow.uses(source):
            found.append((node, slot, offset))
            if node.op_type in ("Add", "Sub") and node.output[0] not in seen:
                added = flow.scalar(node.input[1 - slot])
                if added is not None and math.isfinite(added) and (node.op_type == "Add" or slot == 0):
                    seen.add(node.output[0])
                    pending.append((node.output[0], offset + int(added if node.op_type == "Add" else -added)))
    return found


def _index(flow: Flow, spec: TensorSpec) -> InputFact | None:
    ranges, limit = [], None
    for node, slot, offset in _offsets(flow, spec.name):
        size = None
        if (node.op_type, slot) == ("OneHot", 0):
            size = flow.scalar(node.input[1])
        elif slot == 1 and node.op_type in ("Gather", "GatherElements", "ScatterElements"):
            table, axis = flow.specs.get(node.input[0]), attribute(node, "axis", 0)
            if table and table.shape:
                size = table.shape[axis]
                limit = limit if size >= 0 else _input_axis(flow, table, axis)
        elif node.op_type == "EmbedLayerNormalization" and slot < 2 and (table := flow.specs.get(node.input[slot + 2])):
            size = table.shape[0] if table.shape else None
        if size and size > 0:
            ranges.append((max(-offset, 0), int(size) - 1 - offset))
    if ranges:
        bounds = (max(low for low, _ in ranges), min(high for _, high in ranges))
        return InputFact("indexes a table", range=bounds, limit=limit) if bounds[0] <= bounds[1] else None
    return InputFact(f"indexes axis {limit[1]} of {limit[0]!r}", limit=limit) if limit else None


def _input_axis(flow: Flow, table: TensorSpec, axis: int) -> tuple[str, int] | None:
    """The input axis that has the same size as this one."""
    axis %= len(table.shape or (0,))
    if table.name in flow.signature.inputs:
        return table.name, axis
    for name, spec in flow.signature.inputs.items():
        if table.dim_name(axis) and table.dim_name(axis) in spec.dim_names:
            return name, spec.dim_names.index(table.dim_name(axis))
    return None


def _mask(flow: Flow, spec: TensorSpec) -> InputFact | None:
    def switches(node: NodeProto, slot: int) -> bool:
        if node.op_type == "Sub":
            return slot == 1 and flow.scalar(node.input[0]) == 1
        if node.op_type == "Equal":
            return flow.scalar(node.input[1 - slot]) in (0, 1)
        return (node.op_type, slot) in (("Where", 0), ("Not", 0), ("And", 0), ("And", 1))

    if len(spec.shape or ()) < 2:
        return None
    uses = flow.uses(spec.name)
    switched = flow.downstream(out for node, slot in uses if switches(node, slot) for out in node.output)
    if any(node.op_type in ("Softmax", "Attention") and set(node.input) & switched for node in flow.nodes):
        return InputFact("masks a Softmax", "mask")
    kinds = {node.op_type for node, _ in uses}
    if {"Mul", "ReduceSum"} <= kinds and spec.dtype != "uint8":
        return InputFact("weights a mean", "mask")
    return None


def _length(flow: Flow, spec: TensorSpec) -> InputFact | None:
    if len(spec.shape or ()) > 1 or spec.dtype == "bool":
        return None
    positions = flow.downstream((node.output[0] for node in flow.nodes if node.op_type == "Range"), unchanged)
    for node, slot in flow.uses(spec.name):
        if (node.op_type, slot) in _LENGTH_SLOTS:
            table = flow.specs.get(node.input[0])
            limit = _input_axis(flow, table, attribute(node, "time_axis", 0)) if table else None
            return InputFact(f"is a length of a {node.op_type}", "length", limit=limit)
        if node.op_type in COMPARISONS - {"Equal"} and node.input[1 - slot] in positions:
            return InputFact("is compared with positions", "length")
    return None


def _divisor(flow: Flow, spec: TensorSpec) -> InputFact | None:
    if any(slot == 1 and node.op_type in ("Div", "Mod") for node, slot in flow.uses(spec.name)):
        return InputFact("is a divisor", range=(1, 100))
    return None


def _magnitude_sets_size(flow: Flow, name: str) -> bool:
    def grows(node: NodeProto, slot: int) -> bool:
        return by_value(node, slot) and node.op_type not in COMPARISONS | {"ArgMax", "ArgMin", "TopK", "NonZero"}

    unbounded = ("Range", "ConstantOfShape", "Expand", "Tile", "Resize", "Pad", "Loop")
    return any(sets_size(node, slot) and node.op_type in unbounded for node, slot in flow.uses(name, grows))


def _count(flow: Flow, spec: TensorSpec) -> InputFact | None:
    if spec.dtype != "bool" and _magnitude_sets_size(flow, spec.name):
        return InputFact("decides the size of a result", range=(1, 8))
    return None


def _positive(flow: Flow, spec: TensorSpec) -> InputFact | None:
    for node, slot in flow.uses(spec.name):
        if node.op_type in ("Log", "Sqrt", "Reciprocal") or (node.op_type, slot) == ("Div", 1):
            return InputFact(f"feeds a {node.op_type}", range=(0.01, 100.0))
        if node.op_type in ("Asin", "Acos"):
            return InputFact(f"feeds an {node.op_type}", range=(-1.0, 1.0))
    return None


def _scale(flow: Flow, spec: TensorSpec) -> InputFact | None:
    is_knob = spec.shape is not None and -1 not in spec.shape and math.prod(spec.shape) <= 8
    if is_knob and _magnitude_sets_size(flow, spec.name):
        return InputFact("scales the size of a result", range=(0.1, 1.2))
    return None
