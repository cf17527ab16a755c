"""Outputs whose rows may come in another order. Those with as many rows, as boxes and scores have, go together.

Rows are held as [groups, rows, columns]: the axes before that of the rows are a batch, and those after it one row.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from trtcheck.core import Array, ConfigError, Finding, Verdict
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import FEW_PROBES, PEAK_FACTOR, TABLE_ROUNDINGS

_MANY_ROWS = 8
_SAMPLED_ROWS = 128
Table = dict[Output, int]
"""It has the outputs that go together, each with the axis of its rows."""


def _differing_axes(first: Array, second: Array) -> list[int]:
    if first.ndim != second.ndim:
        return []
    return [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]


def varying_axis(output: Output) -> int | None:
    """Gives the axis along which rounding can change the output's length."""
    if not (output.fact.data_dependent and output.fact.can_jump):
        return None
    others = output.reruns.probes(output.name, 4) if output.has_expected_shape else [output.actual]
    return next((axis for other in others for axis in _differing_axes(other, output.expected)), None)


def has_possible_length(output: Output) -> bool:
    """Tells whether its shape, which is not the expected one, is within those that rounding reaches."""
    axis = varying_axis(output)
    if axis is None or len(_differing_axes(output.actual, output.expected)) > 1:
        return False
    lengths = {output.expected.shape[axis]}
    for number, run in enumerate(output.reruns.rounded_and_probes(output.name)):
        lengths.add(run.shape[axis])
        if min(lengths) <= output.actual.shape[axis] <= max(lengths):
            return True
        if number >= FEW_PROBES and len(lengths) == 1:
            break
    return False


def compare_rows(outputs: Sequence[Output]) -> Verdict:
    findings = []
    left = sorted(outputs, key=lambda output: -output.expected.ndim)
    while left:
        leader = left.pop(0)
        axis = _row_axis(leader)
        if axis is None:
            continue
        table = {leader: axis}
        for other in left.copy():
            own = axis if other.rule.axis is None else _row_axis(other)
            if own is not None and _leading_sizes(other, own) == _leading_sizes(leader, axis):
                table[other] = own
                left.remove(other)
        if finding := _compare_table(table):
            findings.append(finding)
    return Verdict(findings)


def _leading_sizes(output: Output, axis: int) -> object:
    return output.actual.shape[: axis + 1], output.expected.shape[: axis + 1]


def _row_axis(output: Output) -> int | None:
    rank = output.expected.ndim
    if output.is_unordered:
        if not -rank <= (output.rule.axis or 0) < rank:
            raise ConfigError(
                f"The output {output.name!r} has {rank} axes, so it has no rows there. Correct its `axis`."
            )
        if output.rule.axis is not None:
            return output.rule.axis % rank
    if not rank:
        return None
    if not (output.is_unordered and output.has_expected_shape) and (axis := varying_axis(output)) is not None:
        return axis
    counts = output.fact.top_counts
    if output.is_unordered or None in counts:
        return max(rank - 2, 0)
    # The first axis is a batch, unless no other has the length of a TopK.
    return next((axis for axis in (*range(1, rank), 0) if output.expected.shape[axis] in counts), None)


def _joined(table: Table, arrays: Iterable[Array]) -> Array | None:
    """Puts one run's outputs side by side. Gives None if their shapes differ in more than the number of rows."""
    parts = []
    for (output, axis), array in zip(table.items(), arrays, strict=True):
        if array.ndim != output.expected.ndim or set(_differing_axes(array, output.expected)) - {axis}:
            return None
        values = np.nan_to_num(output.comparable(array).astype(float), posinf=0, neginf=0)
        shape = array.shape
        parts.append(values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return np.concatenate(parts, axis=2) if len({part.shape[1] for part in parts}) == 1 else None


def _compare_table(table: Table) -> Finding | None:
    """As many rows may lack a partner as do under stronger rounding."""
    leader, *others = table
    got = _joined(table, [output.actual for output in table])
    wanted = _joined(table, [output.truth for output in table])
    if got is None or wanted is None:
        return leader.wrong_shape()
    if np.array_equal(got, wanted):
        return None

    atol, rtol = _tolerances(table, wanted)
    lacking = np.array(unmatched(got, wanted, atol, rtol))
    if not lacking.any():
        return None
    if any(output.fact.can_jump or not output.rule.has_tolerance for output in table):
        excused = np.zeros(2)
        runs = zip(*(output.reruns.rounded_and_probes(output.name) for output in table), strict=True)
        for number, arrays in enumerate(runs):
            if (run := _joined(table, arrays)) is not None:
                excused = np.maximum(excused, unmatched(run, wanted, atol, rtol))
            if (lacking <= excused).all():
                return None
            if number >= FEW_PROBES and lacking.max() > 4 * excused.max() + 4:
                break

    extra, missing = lacking
    rows = f"{leader.against}'s {math.prod(wanted.shape[:2])} rows"
    if others:
        rows += " of " + " and ".join(repr(output.name) for output in table)
    return Finding("value", leader.name, f"in any order, {missing} of the {rows} are missing and {extra} are extra")


def _tolerances(table: Table, wanted: Array) -> tuple[Array, Array]:
    """Gives atol and rtol for each column."""
    rounded = next(iter(table)).reruns.rounded
    run = _joined(table, [rounded[output.name] for output in table]) if rounded else None
    noise = None if run is None else _noise_by_column(run, wanted)
    atol, rtol = np.zeros((2, wanted.shape[2]))
    own = slice(0)
    for output, axis in table.items():
        own = slice(own.stop, own.stop + math.prod(output.expected.shape[axis + 1 :]))
        if output.rule.has_tolerance:
            atol[own] = output.rule.atol or 0
            rtol[own] = output.rule.rtol or 0
        elif output.is_float and noise is not None:
            # The cap is on the error of all elements together, and one may have a few times that.
            most = 4 * output.cap / math.sqrt(output.expected.size or 1)
            atol[own] = np.minimum(2 * PEAK_FACTOR * noise[own], most)
            rtol[own] = PEAK_FACTOR * output.roundoff
        elif output.is_float:
            sizes = np.abs(wanted[:, :, own]).max(axis=(0, 1), initial=0)
            largest = sizes.max(initial=output.usual.rms)
            scale = np.maximum(sizes, min(largest, 1.0)) if wanted.shape[1] >= _MANY_ROWS else largest
            floor = max(output.usual.peak or TABLE_ROUNDINGS * output.roundoff, output.roundoff)
            atol[own] = PEAK_FACTOR * floor * scale
    return atol, rtol


def _noise_by_column(run: Array, expected: Array) -> Array:
    """Gives how far rows lie from their nearest expected ones. Only the nearer half counts: others may be new."""
    if not run.size or not expected.size:
        return np.zeros(expected.shape[2])
    stride = math.ceil(math.prod(run.shape[:2]) / _SAMPLED_ROWS)
    distances, gaps = [], []
    for got, wanted in zip(run, expected, strict=True):
        spread = wanted.std(axis=0) + 1e-30
        for row in got[::stride]:
            apart = np.abs(wanted - row)
            weighted = (apart / spread).sum(axis=1)
            distances.append(weighted.min())
            gaps.append(apart[weighted.argmin()])
    nearer = np.argsort(distances, kind="stable")[: math.ceil(len(gaps) / 2)]
    return np.asarray(np.sqrt(np.square(gaps)[nearer].mean(axis=0)))


def unmatched(actual: Array, expected: Array, atol: Array, rtol: Array | float = 0) -> tuple[int, int]:
    """Gives how many rows of each have no partner in the other, in any order. The tolerances are by column."""
    pairs = sum(
        _count_pairs(got, wanted, atol, rtol) for got, wanted in zip(actual, expected, strict=True) if wanted.size
    )
    return math.prod(actual.shape[:2]) - pairs, math.prod(expected.shape[:2]) - pairs


def _count_pairs(got: Array, wanted: Array, atol: Array, rtol: Array | float) -> int:
    """Gives the size of a largest matching, by augmenting paths: near-duplicate rows defeat a greedy one."""
    # Sorted by the most varied column, a row can have partners only within a window.
    key = np.argmax([len(np.unique(column)) for column in wanted.T])
    got, wanted = (rows[np.argsort(rows[:, key])] for rows in (got, wanted))
    reach = atol + rtol * np.abs(wanted)
    window = reach[:, key].max()
    starts = np.searchsorted(wanted[:, key], got[:, key] - window)
    ends = np.searchsorted(wanted[:, key], got[:, key] + window, "right")

    owner = np.full(len(wanted), -1)
    for row in range(len(got)):
        seen: set[int] = set()
        # Each entry is a row that needs a partner, and the partners that change hands if it finds one.
        pending: list[tuple[int, list[int]]] = [(row, [])]
        while pending:
            current, path = pending.pop()
            near = slice(starts[current], ends[current])
            options = near.start + np.flatnonzero((np.abs(wanted[near] - got[current]) <= reach[near]).all(axis=1))
            free = options[owner[options] < 0]
            if free.size:
                owner[[*path, free[0]]] = [row, *owner[path]]
                break
            unseen = set(options.tolist()) - seen
            seen |= unseen
            pending += [(owner[option], [*path, option]) for option in unseen]
    return int(np.count_nonzero(owner >= 0))
