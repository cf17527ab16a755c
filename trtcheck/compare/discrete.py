"""Outputs that honest rounding can change by a leap: indices, counts, and what they select."""

import numpy as np

from trtcheck.core import Array, Ranking


def misranked(actual: Array, expected: Array, scores: Array, ranking: Ranking, margin: float) -> Array:
    """The indices that are out of range, repeated, or point at a score that is no near-tie."""
    axis = ranking.axis % scores.ndim
    shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    got, wanted = actual.reshape(shape).astype(np.int64), expected.reshape(shape).astype(np.int64)
    wrong: Array = (got < 0) | (got >= scores.shape[axis])
    chosen, best = (
        np.take_along_axis(scores, np.clip(picks, 0, scores.shape[axis] - 1), axis) for picks in (got, wanted)
    )
    if not ranking.ordered:
        chosen, best = np.sort(chosen, axis), np.sort(best, axis)
    with np.errstate(invalid="ignore"):
        wrong |= np.abs(chosen - best) > margin
    order = np.argsort(got, axis, kind="stable")
    repeated = np.zeros_like(wrong)
    np.put_along_axis(repeated, order, np.diff(np.take_along_axis(got, order, axis), axis=axis, prepend=-1) == 0, axis)
    return (wrong | repeated).reshape(actual.shape)


def ranking_floor(scores: Array, rounded: Array, picks: Array, ranking: Ranking, roundoff: float) -> float:
    """How far rounding moves the scores that are in the race. Masked ones, such as -1e9, are not."""
    axis = ranking.axis % scores.ndim
    shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    best = np.abs(np.take_along_axis(scores, picks.reshape(shape).astype(np.int64), axis))
    top = float(best[np.isfinite(best)].max(initial=0))
    with np.errstate(invalid="ignore"):
        moved = np.abs(rounded - scores)[np.abs(scores) <= 30 * max(top, 1)]
    return max(float(moved[np.isfinite(moved)].max(initial=0)), roundoff * top / 4)


class Envelope:
    """The lowest and the highest value that each element took under stronger rounding."""

    def __init__(self, expected: Array, jump: float) -> None:
        self._low, self._high, self.jump = expected, expected, jump

    def add(self, other: Array) -> None:
        self._low, self._high = np.fmin(self._low, other), np.fmax(self._high, other)

    @property
    def unstable(self) -> Array:
        return np.asarray(self._high - self._low > self.jump if self.jump else self._high != self._low)

    def excuses(self, actual: Array, any_value: bool) -> Array:
        """The elements that leap in the reference too, and as far as in `actual` unless `any_value`."""
        if any_value:
            return self.unstable
        low, high = (self._low - self.jump, self._high + self.jump) if self.jump else (self._low, self._high)
        return np.asarray(self.unstable & (low <= actual) & (actual <= high))


def as_rows(array: Array, axis: int) -> Array:
    """[groups, rows, columns]: the axes before `axis` are a batch, and those after it one row."""
    shape = array.shape
    groups, columns = int(np.prod(shape[:axis])), int(np.prod(shape[axis + 1 :]))
    wide = array if array.dtype.kind in "iu" else array.astype(np.float64)
    return wide.astype(np.int64 if wide.dtype.kind in "iu" else np.float64).reshape(groups, shape[axis], columns)


def unmatched(actual: Array, expected: Array, atol: Array, rtol: float = 0) -> tuple[int, int]:
    """How many rows of each have no partner in the other, in any order. `atol` is by column."""
    extra = missing = 0
    for got, wanted in zip(actual, expected, strict=True):
        pairs = _pairs(got, wanted, atol, rtol) if got.size and wanted.size else 0
        extra, missing = extra + len(got) - pairs, missing + len(wanted) - pairs
    return extra, missing


def _pairs(got: Array, wanted: Array, atol: Array, rtol: float) -> int:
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
