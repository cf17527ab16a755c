"""Pairing the rows of two tables, in any order."""

import numpy as np

from trtcheck.core import Array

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
