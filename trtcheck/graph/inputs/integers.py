"""What the graph says about an integer input: an index, a position, a length, an offset."""

import dataclasses
import math
from collections.abc import Iterator

from trtcheck.core.facts import InputFact, is_named, names_positions
from trtcheck.graph.flow import COMPARISONS, scalar, unchanged, unchanged_or
from trtcheck.graph.inputs.uses import Input, Use, size_of
from trtcheck.graph.values import Operand, is_float, names_of, spec_of

_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}
# By the operator and the slot of its indices: the slot of the table, and the table's axis unless an attribute has it.
_TABLES = {
    ("Gather", 1): (0, None), ("GatherElements", 1): (0, None), ("ScatterElements", 1): (0, None),
    ("Scatter", 1): (0, None), ("RoiAlign", 2): (0, 0), ("RotaryEmbedding", 3): (1, 0),
    ("NegativeLogLikelihoodLoss", 1): (0, 1), ("SoftmaxCrossEntropyLoss", 1): (0, 1),
    ("EmbedLayerNormalization", 0): (2, 0), ("EmbedLayerNormalization", 1): (3, 0),
}  # fmt: skip


def index(given: Input) -> InputFact | None:
    ranges = []
    limit = None
    for use in given.uses:
        if use.place == ("TensorScatter", 2):
            along = use.node.attributes.get_int("axis", -2)
            cache, update = (given.extent(table, along) for table in use.node.inputs[:2])
            if cache is None or update is None:
                return InputFact("is where a cache is written", range=(0, 0))
            return InputFact("is where a cache is written", limit=cache, span=update)
        sizes = [scalar(use.node.inputs[1])] if use.place == ("OneHot", 0) else []
        for table, axis in _indexed(use):
            size = size_of(table, axis)
            if size < 0 and (use.scale, use.offset) == (1, 0):
                limit = given.same_axis(table, axis) or limit
            # Every batch has a first image.
            sizes.append(1 if size < 0 and not limit and use.node.op_type == "RoiAlign" else size)
        for count in (count for count in sizes if count and count > 0):
            low, high = use.range_for(0, count - 1)
            ranges.append((max(math.ceil(low), 0), math.floor(high)))
    if ranges:
        bounds = (max(low for low, _ in ranges), min(high for _, high in ranges))
        return InputFact("indexes a table", range=bounds, limit=limit) if bounds[0] <= bounds[1] else None
    return InputFact(f"indexes axis {limit[1]} of {limit[0]!r}", limit=limit) if limit else None


def _indexed(use: Use) -> Iterator[tuple[Operand, int]]:
    """Gives each table that the use looks up, with the axis."""
    node = use.node
    tables = _TABLES
    if node.op_type == "RotaryEmbedding" and node.domain == "com.microsoft":
        tables = {("RotaryEmbedding", 1): (2, 0)}
    if use.place in tables:
        slot, axis = tables[use.place]
        yield node.inputs[slot], node.attributes.get_int("axis", 0) if axis is None else axis
    elif use.place in (("GatherND", 1), ("ScatterND", 1)) and (shape := spec_of(use.operand).shape):
        first = node.attributes.get_int("batch_dims", 0)
        yield from ((node.inputs[0], first + column) for column in range(shape[-1]))


def positions(given: Input) -> InputFact | None:
    rotates = any(use.node.op_type == "RotaryEmbedding" for use in given.uses)
    if rotates or names_positions(given.spec):
        bounds = index(given) or InputFact("")
        return dataclasses.replace(bounds, kind="positions", limit=None, reason="rotates" if rotates else "by its name")
    return None


def length(given: Input) -> InputFact | None:
    if given.rank > 1 or given.is_bool:
        return None
    places = given.flow.downstream(given.flow.results_of("Range"), unchanged)
    # A packed sequence has its lengths sorted first.
    for node, slot in given.flow.uses(given.value, unchanged_or("TopK")):
        if (node.op_type, slot) in _LENGTHS:
            limit = given.same_axis(node.inputs[0], node.attributes.get_int("time_axis", 0))
            return InputFact(f"is a length of a {node.op_type}", "length", limit=limit)
        if node.op_type in COMPARISONS - {"Equal"} and node.inputs[1 - slot] in places:
            return InputFact("is compared with positions", "length")
    return None


def offsets(given: Input) -> InputFact | None:
    """Finds where each bag starts in a flat list of indices, as in torch's EmbeddingBag."""
    if given.is_bool or given.rank != 1:
        return None
    others = (value for value in given.flow.inputs if value is not given.value and not is_float(value))
    lists = [value for value in others if len(value.shape or ()) == 1]
    starts = [use.node.inputs[0] for use in given.uses if use.place == ("Slice", 1)]
    sliced = given.flow.upstream(starts) if any(use.place == ("Slice", 2) for use in given.uses) else set()
    found = names_of(sliced.intersection(lists) or (lists if is_named(given.name, "offsets") else []))
    return InputFact(f"divides {found[0]!r}", "offsets", limit=(found[0], 0)) if len(found) == 1 else None
