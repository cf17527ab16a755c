"""Whole numbers are exact, except at a tie: where honest rounding changes an index, a count, or what they select."""

from contextlib import suppress

import numpy as np

from trtcheck.core import Array, Finding, Ranking, dtypes
from trtcheck.judge.explain import gaps
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import ALL_WHOLE, FEW_PROBES, PEAK_FACTOR

_FEW_TIES = 4


class Envelope:
    """Holds the lowest and the highest value that each element took under stronger rounding."""

    def __init__(self, expected: Array, jump: float) -> None:
        self._low = self._high = expected
        self.jump = jump
        self.has_jumped: Array = np.zeros((), bool)

    def add(self, run: Array) -> None:
        self._low = np.fmin(self._low, run)
        self._high = np.fmax(self._high, run)
        # Booleans cannot be subtracted.
        self.has_jumped = self._high - self._low > self.jump if self.jump else self._high != self._low

    def excuses(self, actual: Array, any_value: bool) -> Array:
        """Marks the elements that jump in the reference too, and as far as in `actual` unless `any_value`."""
        if any_value:
            return self.has_jumped
        return self.has_jumped & (self._low - self.jump <= actual) & (actual <= self._high + self.jump)


def compare_integers(output: Output, places: Array | bool = True) -> Finding | None:
    """In an output of floats, `places` marks those that hold whole numbers."""
    actual, expected = output.actual, output.expected
    if dtypes.is_float(expected):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    wrong = differing = (actual != expected) & places
    if not wrong.any():
        return None
    if output.is_exact and output.fact.ranking:
        return _compare_picks(output, output.fact.ranking)
    if not (output.is_exact and output.fact.can_jump):
        return output.wrong("differs, and has to be exact", wrong)

    envelope = Envelope(expected, 0)
    for number, run in enumerate(output.reruns.rounded_and_probes(output.name)):
        if run.shape == expected.shape:
            envelope.add(_unrounded(output, run) if output.is_float else run.astype(expected.dtype))
        wrong = differing & ~envelope.excuses(actual, output.fact.selected)
        if not wrong.any():
            return None
        if number >= FEW_PROBES and not envelope.has_jumped.any():
            break
    return output.wrong("differs where no value is near a tie or a threshold", wrong)


def compare_whole(output: Output) -> Finding | None:
    """Whole numbers are exact in floats too. Extreme values may go beyond what the engine's floats count to."""
    if not output.usual.whole or output.reruns.category == "extreme":
        return None
    expected = output.expected
    places = np.zeros(expected.shape, bool)
    for index in output.usual.whole:
        with suppress(IndexError):  # This case may be smaller than the ordinary ones.
            places[index] = True
    is_whole = (expected == np.round(expected)) & (np.abs(expected) < ALL_WHOLE) & ~output.ruler.filled
    return compare_integers(output, places & is_whole)


def _unrounded(output: Output, probe: Array) -> Array:
    """A probe also rounds an index that is too large for the precision, which is no tie. A count does move so."""
    step = np.abs(output.expected) * output.roundoff
    is_rounded = (step > 1) & (np.abs(probe - output.expected) < 4 * PEAK_FACTOR * step) & (not output.fact.stepped)
    return np.where(is_rounded, output.expected, np.round(probe))


def _compare_picks(output: Output, ranking: Ranking) -> Finding | None:
    """An index has to be in range, be picked only once, and point at a score that is nearly the right one's."""
    assert output.reruns.exact
    scores = output.reruns.exact[ranking.scores].astype(float)
    axis = ranking.axis % scores.ndim
    picks, chosen = _picked(output.actual, scores, axis)
    _, best = _picked(output.expected, scores, axis)
    if not ranking.ordered:
        chosen, best = np.sort(chosen, axis), np.sort(best, axis)
    with np.errstate(invalid="ignore"):
        distance = np.abs(chosen - best).reshape(output.actual.shape)

    is_invalid = np.empty(picks.shape, bool)
    repeats = np.diff(np.sort(picks, axis), axis=axis, prepend=-1) == 0
    np.put_along_axis(is_invalid, np.argsort(picks, axis, kind="stable"), repeats, axis)
    is_invalid |= (picks < 0) | (picks >= scores.shape[axis])
    margin = ranking_margin(output, ranking)
    wrong = is_invalid.reshape(distance.shape) | (distance > margin)
    if wrong.any():
        return output.wrong(
            f"picks an index twice, or one whose score is over {margin:.2g} from the right one's", wrong
        )

    # Each may be a tie, but a wide margin must not excuse them all.
    excess = np.count_nonzero(distance > 0) - _FEW_TIES
    runs = (run for run in output.reruns.rounded_and_probes(output.name, FEW_PROBES) if run.shape == distance.shape)
    if excess > 0 and all(excess > 2 * np.count_nonzero(run != output.expected) for run in runs):
        return output.wrong("picks another index far more often than rounding makes the reference do", distance > 0)
    return None


def ranking_margin(output: Output, ranking: Ranking) -> float:
    """Gives how far below the right one's a chosen index's score may be."""
    exact = output.reruns.exact
    assert exact
    scores = exact[ranking.scores]
    rounded = (output.reruns.rounded or exact)[ranking.scores]
    if not dtypes.is_float(scores) or rounded.shape != scores.shape:
        return 0.0
    _, best = _picked(output.expected, scores, ranking.axis % scores.ndim)
    top = _largest_finite(best)
    is_in_the_race = np.abs(scores) <= 30 * max(top, 1)  # A masked score, such as -1e9, is not.
    moved = _largest_finite(gaps(rounded, scores)[is_in_the_race])
    return PEAK_FACTOR * max(moved, output.roundoff * top / 4)


def _picked(indices: Array, scores: Array, axis: int) -> tuple[Array, Array]:
    """Gives the indices with the rank of the scores, and the score that each points at."""
    picks = indices.reshape(*scores.shape[:axis], -1, *scores.shape[axis + 1 :]).astype(np.int64)
    return picks, np.take_along_axis(scores, picks.clip(0, scores.shape[axis] - 1), axis)


def _largest_finite(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
