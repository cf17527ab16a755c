"""Outputs that honest rounding can change by a jump: indices, counts, and what they select."""

import numpy as np

from trtcheck.core import Array, Finding, Ranking, dtypes
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import FEW_PROBES, PEAK_FACTOR, PROBES

_FEW_TIES = 4


def compare_integers(output: Output, *, probing: bool, places: Array | bool = True) -> Finding | None:
    """`places` are those that hold whole numbers, in an output of floats."""
    is_float = dtypes.is_float(output.expected)
    actual, expected = (side.astype(np.float32) if is_float else side for side in (output.actual, output.expected))
    wrong = differing = np.asarray((actual != expected) & places)
    if not wrong.any():
        return None
    summary, ranking, reruns = "differs, and has to be exact", output.fact.ranking, output.reruns
    if probing and ranking and reruns.exact:
        scores, margin = reruns.exact[ranking.scores].astype(np.float64), ranking_margin(output)
        wrong = _misranked(actual, expected, scores, ranking, margin)
        summary = f"picks an index twice, or one whose score is over {margin:.2g} from the right one's"
        if not wrong.any() and _are_too_many(output, inexact := _misranked(actual, expected, scores, ranking, 0)):
            wrong, summary = inexact, "picks another index far more often than rounding makes the reference do"
    elif probing and output.fact.can_jump and reruns.exact:
        envelope, summary = Envelope(expected, 0), "differs where no value is near a tie or a threshold"
        for number, probe in enumerate(reruns.jumps(output.name, PROBES)):
            if probe.shape == expected.shape:
                envelope.add(_unrounded(output, probe) if output.is_float else probe.astype(expected.dtype))
            wrong = np.asarray(differing & ~envelope.excuses(actual, output.fact.selected))
            if not wrong.any() or (number >= FEW_PROBES and not envelope.has_jumped):
                break
    return output.wrong(summary, wrong) if wrong.any() else None


def compare_whole(output: Output, *, probing: bool) -> Finding | None:
    """Whole numbers are exact in floats too. Extreme values may go beyond what the engine's floats count to."""
    expected, places = output.expected, np.zeros(output.expected.shape, bool)
    for axis, indices in output.usual.whole if output.reruns.category != "extreme" else ():
        if axis < 0:
            places[...] = True
        elif indices.max() < expected.shape[axis]:
            np.moveaxis(places, axis, 0)[indices] = True
    if not places.any():
        return None
    is_whole = (expected == np.round(expected)) & (np.abs(expected) < 2**23) & ~output.ruler.filled
    return compare_integers(output, probing=probing, places=places & is_whole)


def _unrounded(output: Output, probe: Array) -> Array:
    """A probe also rounds an index that is too large for the precision, which is no tie. A count does move so."""
    step = np.abs(output.expected) * output.roundoff
    is_rounded = (step > 1) & (np.abs(probe - output.expected) < 4 * PEAK_FACTOR * step) & (not output.fact.stepped)
    return np.where(is_rounded, output.expected, np.round(probe))


def ranking_margin(output: Output) -> float:
    """How far below the right one's a chosen index's score may be."""
    ranking, exact = output.fact.ranking, output.reruns.exact
    assert ranking and exact
    scores, rounded = exact[ranking.scores], (output.reruns.rounded or exact)[ranking.scores]
    if not dtypes.is_float(scores) or rounded.shape != scores.shape:
        return 0.0
    return PEAK_FACTOR * _ranking_floor(scores, rounded, output.expected, ranking, output.roundoff)


def _are_too_many(output: Output, near_misses: Array) -> bool:
    """Each may be a tie, but a wide margin must not excuse them all."""
    count = int(np.count_nonzero(near_misses))
    probes = (probe for probe in output.reruns.jumps(output.name, FEW_PROBES) if probe.shape == near_misses.shape)
    return count > _FEW_TIES and all(
        count > _FEW_TIES + 2 * np.count_nonzero(probe != output.expected) for probe in probes
    )


def _as_indices(picks: Array, scores: Array, axis: int) -> Array:
    """In the shape that `np.take_along_axis` takes."""
    return picks.reshape(*scores.shape[:axis], -1, *scores.shape[axis + 1 :]).astype(np.int64)


def _misranked(actual: Array, expected: Array, scores: Array, ranking: Ranking, margin: float) -> Array:
    """The indices that are out of range, repeated, or point at a score that is no near-tie."""
    axis = ranking.axis % scores.ndim
    got, wanted = _as_indices(actual, scores, axis), _as_indices(expected, scores, axis)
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


def _ranking_floor(scores: Array, rounded: Array, picks: Array, ranking: Ranking, roundoff: float) -> float:
    """How far rounding moves the scores that are in the race. Masked ones, such as -1e9, are not."""
    axis = ranking.axis % scores.ndim
    best = np.abs(np.take_along_axis(scores, _as_indices(picks, scores, axis), axis))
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

    @property
    def has_jumped(self) -> bool:
        return self._low is not self._high and bool(self.unstable.any())

    def excuses(self, actual: Array, any_value: bool) -> Array:
        """The elements that jump in the reference too, and as far as in `actual` unless `any_value`."""
        if any_value:
            return self.unstable
        low, high = (self._low - self.jump, self._high + self.jump) if self.jump else (self._low, self._high)
        return np.asarray(self.unstable & (low <= actual) & (actual <= high))
