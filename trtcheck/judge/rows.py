"""Outputs whose rows may come in another order. Those with as many rows, as boxes and scores have, go together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trtcheck.core import Array, ConfigError, Finding
from trtcheck.judge import tolerance
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import FEW_PROBES, PEAK_FACTOR, PROBES

_MANY_ROWS = 8
Table = list[tuple[Output, int]]
"""Outputs, each with the axis of its rows."""


def differing_axes(first: Array, second: Array) -> list[int]:
    if first.ndim != second.ndim:
        return []
    return [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]


def varying_axis(output: Output) -> int | None:
    """The axis along which rounding can change the output's length."""
    if not (output.fact.data_dependent and output.fact.can_jump):
        return None
    has_its_shape = output.actual.shape == output.expected.shape
    others = list(output.reruns.probes(output.name, 4)) if has_its_shape else [output.actual]
    return next((axis for other in others for axis in differing_axes(other, output.expected)), None)


def has_possible_length(output: Output) -> bool:
    """Whether its shape, which is not the expected one, is within those that rounding reaches."""
    if len(axes := differing_axes(output.actual, output.expected)) != 1 or varying_axis(output) is None:
        return False
    lengths = [output.expected.shape[axes[0]]]
    for number, probe in enumerate(output.reruns.jumps(output.name, PROBES)):
        lengths.append(probe.shape[axes[0]])
        if min(lengths) <= output.actual.shape[axes[0]] <= max(lengths):
            return True
        if number >= FEW_PROBES and len(set(lengths)) == 1:
            break
    return False


def compare_rows(outputs: Sequence[Output]) -> Iterator[Finding]:
    left = sorted(outputs, key=lambda output: -output.expected.ndim)
    while left:
        leader = left.pop(0)
        if (axis := _row_axis(leader)) is None:
            continue
        table = [(leader, axis), *((other, own) for other in left if (own := _joins(other, leader, axis)) is not None)]
        left = [other for other in left if all(other is not member for member, _ in table)]
        if finding := _compare(table):
            yield finding


def _row_axis(output: Output) -> int | None:
    axis, shape, counts = output.rule.axis, output.expected.shape, output.fact.top_counts
    is_told = output.rule.compare == "unordered"
    if is_told and (not shape or (axis is not None and not -len(shape) <= axis < len(shape))):
        raise ConfigError(
            f"The output {output.name!r} has {len(shape)} axes, so it has no rows there. Correct its `axis`."
        )
    if axis is not None and is_told:
        return axis % len(shape)
    if (not is_told or output.actual.shape != shape) and (varying := varying_axis(output)) is not None:
        return varying
    if is_told or (shape and None in counts):
        return max(len(shape) - 2, 0)
    # The first axis is a batch, unless no other has the length of a TopK.
    return next((axis for axis in (*range(1, len(shape)), 0) if shape and shape[axis] in counts), None)


def _joins(output: Output, leader: Output, axis: int) -> int | None:
    """Its own axis, if it has the leader's rows."""
    own = axis if output.rule.axis is None else _row_axis(output)
    if own is None or own >= output.expected.ndim:
        return None
    pairs = ((output.actual, leader.actual), (output.expected, leader.expected))
    return own if all(ours.shape[: own + 1] == theirs.shape[: axis + 1] for ours, theirs in pairs) else None


def _joined(table: Table, arrays: Sequence[Array]) -> Array | None:
    """None for a run whose shapes differ in more than the number of rows."""
    parts = []
    for (output, axis), array in zip(table, arrays, strict=True):
        if array.ndim != output.expected.ndim or not set(differing_axes(array, output.expected)) <= {axis}:
            return None
        parts.append(as_rows(output.comparable(array), axis))
    return np.concatenate(parts, axis=2) if len({part.shape[1] for part in parts}) == 1 else None


def _compare(table: Table) -> Finding | None:
    """As many rows may lack a partner as do under stronger rounding."""
    leader = table[0][0]
    got = _joined(table, [output.actual for output, _ in table])
    wanted = _joined(table, [output.truth for output, _ in table])
    if got is None or wanted is None:
        return leader.wrong_shape()
    if np.array_equal(got, wanted):
        return None
    atol, rtol = _tolerances(table, wanted)
    lacking, slack = np.array(unmatched(got, wanted, atol, rtol)), np.zeros(2)
    runs = zip(*(output.reruns.jumps(output.name, PROBES) for output, _ in table), strict=True)
    is_fixed = all(output.rule.has_tolerance and not output.fact.can_jump for output, _ in table)
    for number, arrays in enumerate(runs if lacking.any() and not is_fixed else ()):
        if (other := _joined(table, arrays)) is not None:
            slack = np.maximum(slack, unmatched(other, wanted, atol, rtol))
        if (lacking <= slack).all() or (number >= FEW_PROBES and lacking.max() > 4 * slack.max() + 4):
            break
    if (lacking <= slack).all():
        return None
    others = "".join(f" and {output.name!r}" for output, _ in table[1:])
    rows = (
        f"{leader.against}'s {wanted.shape[0] * wanted.shape[1]} rows{f' of {leader.name!r}{others}' if others else ''}"
    )
    return Finding(
        "value", leader.name, f"in any order, {lacking[1]} of the {rows} are missing and {lacking[0]} are extra"
    )


def _tolerances(table: Table, wanted: Array) -> tuple[Array, Array]:
    """atol and rtol by column."""
    rounded = table[0][0].reruns.rounded
    other = _joined(table, [rounded[output.name] for output, _ in table]) if rounded else None
    noise = None if other is None else noise_by_column(other, wanted)
    atol, rtol, start = np.zeros(wanted.shape[2]), np.zeros(wanted.shape[2]), 0
    for output, axis in table:
        own = slice(start, start := start + int(np.prod(output.expected.shape[axis + 1 :])))
        if output.rule.has_tolerance:
            atol[own], rtol[own] = output.rule.atol or 0, output.rule.rtol or 0
        elif output.is_float and noise is not None:
            # The cap is on the error of all elements together, and one may have a few times that.
            most = 4 * output.cap / math.sqrt(max(output.expected.size, 1))
            atol[own], rtol[own] = np.minimum(2 * PEAK_FACTOR * noise[own], most), PEAK_FACTOR * output.roundoff
        elif output.is_float:
            sizes = np.abs(wanted[:, :, own]).max(axis=(0, 1), initial=0)
            whole = max(float(sizes.max(initial=0)), output.usual.rms)
            scale = np.maximum(sizes, min(whole, 1.0)) if wanted.shape[1] >= _MANY_ROWS else whole
            floor = max(output.usual.peak, output.roundoff * (1 if output.usual.peak else tolerance.TABLE_ROUNDINGS))
            atol[own] = PEAK_FACTOR * floor * scale
    return atol, rtol


_SAMPLED_ROWS = 128


def as_rows(array: Array, axis: int) -> Array:
    """[groups, rows, columns]: the axes before `axis` are a batch, and those after it one row."""
    shape = array.shape
    groups, columns = int(np.prod(shape[:axis])), int(np.prod(shape[axis + 1 :]))
    return np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0).reshape(groups, shape[axis], columns)


def unmatched(actual: Array, expected: Array, atol: Array, rtol: Array | float = 0) -> tuple[int, int]:
    """How many rows of each have no partner in the other, in any order. The tolerances are by column."""
    extra = missing = 0
    for got, wanted in zip(actual, expected, strict=True):
        pairs = _pairs(got, wanted, atol, rtol) if got.size and wanted.size else 0
        extra, missing = extra + len(got) - pairs, missing + len(wanted) - pairs
    return extra, missing


def _pairs(got: Array, wanted: Array, atol: Array, rtol: Array | float) -> int:
    """The size of a largest matching, by augmenting paths: near-duplicate rows defeat a greedy one."""
    key = int(np.argmax([len(np.unique(column)) for column in wanted.T]))
    got, wanted = (rows[np.argsort(rows[:, key], kind="stable")] for rows in (got, wanted))
    reach = atol + rtol * np.abs(wanted)
    window = float(reach[:, key].max())
    starts = np.searchsorted(wanted[:, key], got[:, key] - window, "left")
    ends = np.searchsorted(wanted[:, key], got[:, key] + window, "right")

    def partners(row: int) -> Array:
        near = slice(starts[row], ends[row])
        found: Array = starts[row] + np.flatnonzero((np.abs(wanted[near] - got[row]) <= reach[near]).all(axis=1))
        return found

    owner = np.full(len(wanted), -1)
    for row in range(len(got)):
        came_from: dict[int, int] = {}
        pending = [(row, -1)]
        while pending:
            current, held = pending.pop()
            options = partners(current)
            if (free := options[owner[options] < 0]).size:
                owner[free[0]] = current
                while held >= 0:
                    owner[held], held = ((owner[came_from[held]] if came_from[held] >= 0 else row), came_from[held])
                break
            for option in options.tolist():
                if option not in came_from:
                    came_from[option] = held
                    pending.append((int(owner[option]), option))
    return int(np.count_nonzero(owner >= 0))


def noise_by_column(other: Array, expected: Array) -> Array:
    """How far rows lie from their nearest expected ones. Only the nearer half counts: others may have been replaced."""
    gaps = []
    for got, wanted in zip(other, expected, strict=True):
        spread = wanted.std(axis=0) + 1e-30 if wanted.size else 0
        for row in got[:: -(-other.shape[0] * len(got) // _SAMPLED_ROWS) or 1] if wanted.size else ():
            apart = np.abs(wanted - row)
            distances = (apart / spread).sum(axis=1)
            gaps.append((distances.min(), apart[distances.argmin()]))
    nearer = [gap for _, gap in sorted(gaps, key=lambda entry: entry[0])[: (len(gaps) + 1) // 2]]
    return np.asarray(np.sqrt(np.mean(np.square(nearer), axis=0)) if nearer else np.zeros(expected.shape[2]))
