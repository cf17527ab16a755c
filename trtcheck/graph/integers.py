"""What the graph says about an integer input: an index, a position, a length, an offset."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from trtcheck.core import InputFact, TensorSpec, is_named
from trtcheck.core.facts import Extent, names_positions
from trtcheck.graph.flow import COMPARISONS, Flow, unchanged
from trtcheck.graph.model import attribute
from trtcheck.graph.uses import Use, input_axis

_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}
# By the operator and the slot of its indices: the slot of the table, and the table's axis unless an attribute has it.
_TABLES = {
    ("Gather", 1): (0, None), ("GatherElements", 1): (0, None), ("ScatterElements", 1): (0, None),
    ("Scatter", 1): (0, None), ("RoiAlign", 2): (0, 0), ("RotaryEmbedding", 3): (1, 0),
    ("NegativeLogLikelihoodLoss", 1): (0, 1), ("SoftmaxCrossEntropyLoss", 1): (0, 1),
    ("EmbedLayerNormalization", 0): (2, 0), ("EmbedLayerNormalization", 1): (3, 0),
}  # fmt: skip


def index(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    ranges, limit = [], None
    for use in uses:
        if use.place == ("TensorScatter", 2):
            return _write_index(flow, use)
        sizes = [flow.scalar(use.node.input[1])] if use.place == ("OneHot", 0) else []
        for table, axis in _indexed(flow, use):
            size = table.shape[axis] if table.shape else -1
            limit = limit if size >= 0 or use.scale != 1 or use.offset else input_axis(flow, table, axis) or limit
            # Every batch has a first image.
            sizes.append(1 if size < 0 and not limit and use.node.op_type == "RoiAlign" else size)
        for count in (count for count in sizes if count and count > 0):
            low, high = sorted(map(use.source_of, (0, count - 1)))
            ranges.append((max(math.ceil(low), 0), math.floor(high)))
    if ranges:
        bounds = (max(low for low, _ in ranges), min(high for _, high in ranges))
        return InputFact("indexes a table", range=bounds, limit=limit) if bounds[0] <= bounds[1] else None
    return InputFact(f"indexes axis {limit[1]} of {limit[0]!r}", limit=limit) if limit else None


def _indexed(flow: Flow, use: Use) -> Iterator[tuple[TensorSpec, int]]:
    node = use.node
    slot, axis = _TABLES.get(use.place, (None, None))
    if node.op_type == "RotaryEmbedding" and node.domain == "com.microsoft":
        slot, axis = (2, 0) if use.slot == 1 else (None, None)
    if slot is not None and (table := flow.specs.get(node.input[slot])):
        yield table, attribute(node, "axis", 0) if axis is None else axis
    elif use.place in (("GatherND", 1), ("ScatterND", 1)):
        table, indices = (flow.specs.get(name) for name in node.input[:2])
        if table and indices and indices.shape:
            first = attribute(node, "batch_dims", 0)
            yield from ((table, first + column) for column in range(indices.shape[-1]))


def _write_index(flow: Flow, use: Use) -> InputFact:
    """The update has to fit into the cache behind it."""
    axis, tables = attribute(use.node, "axis", -2), map(flow.specs.get, use.node.input[:2])
    cache, update = (_extent(flow, table, axis) if table else None for table in tables)
    if cache is None or update is None:
        return InputFact("is where a cache is written", range=(0, 0))
    return InputFact("is where a cache is written", limit=cache, span=update)


def _extent(flow: Flow, table: TensorSpec, axis: int) -> Extent | None:
    return table.shape[axis] if table.shape and table.shape[axis] >= 0 else input_axis(flow, table, axis)


def positions(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    rotates = any(use.node.op_type == "RotaryEmbedding" for use in uses)
    if rotates or names_positions(spec):
        bounds = index(flow, spec, uses) or InputFact("")
        return dataclasses.replace(bounds, kind="positions", limit=None, reason="rotates" if rotates else "by its name")
    return None


def length(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    if len(spec.shape or ()) > 1 or spec.dtype == "bool":
        return None
    places = flow.downstream((node.output[0] for node in flow.nodes if node.op_type == "Range"), unchanged)
    # A packed sequence has its lengths sorted first.
    for node, slot in flow.uses(
        spec.name, lambda node, slot: unchanged(node, slot) or (node.op_type, slot) == ("TopK", 0)
    ):
        if (node.op_type, slot) in _LENGTHS:
            table = flow.specs.get(node.input[0])
            limit = input_axis(flow, table, attribute(node, "time_axis", 0)) if table else None
            return InputFact(f"is a length of a {node.op_type}", "length", limit=limit)
        if node.op_type in COMPARISONS - {"Equal"} and node.input[1 - slot] in places:
            return InputFact("is compared with positions", "length")
    return None


def offsets(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """Where each bag starts in a flat list of indices, as in torch's EmbeddingBag."""
    if spec.dtype == "bool" or len(spec.shape or ()) != 1:
        return None
    lists = [
        name
        for name, other in flow.signature.inputs.items()
        if name != spec.name and len(other.shape or ()) == 1 and not flow.is_float(name)
    ]
    starts = [use.node.input[0] for use in uses if use.place == ("Slice", 1)]
    ends = flow.upstream(starts) if any(use.place == ("Slice", 2) for use in uses) else set()
    found = [name for name in lists if name in ends] or (lists if is_named(spec.name, "offsets") else [])
    return InputFact(f"divides {found[0]!r}", "offsets", limit=(found[0], 0)) if len(found) == 1 else None
