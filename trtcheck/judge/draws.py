"""The verdict on a random output: it has to look like one more draw of the reference."""

import math
from itertools import islice

import numpy as np

from trtcheck.core import Array, Finding
from trtcheck.judge.floats import Floor
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import L2

_DRAWS = 56
_FOR_MEAN = 8
# The draws' range is widened by this many times itself on either side. That is some 11 standard deviations.
_ROOM = 2
_STATISTICS = ("size", "mean", "distance from the mean draw", "share of the mean draw", "root mean square")
_NORMS = [2, 4]


def compare_draws(output: Output) -> Finding | None:
    """Draws are made only until their range takes the engine's result in."""
    draws = (output.comparable(draw).astype(float) for draw in output.reruns.draws(output.name, _DRAWS))
    first = output.truth.astype(float)
    # Where the length is random too, there is nothing to hold a draw against place by place.
    centre = np.zeros(()) if output.fact.data_dependent else sum(islice(draws, _FOR_MEAN), first) / (_FOR_MEAN + 1)
    unit = centre / (_rms(centre) or 1.0)

    def statistics(values: Array) -> Array:
        return np.array([values.size, _mean(values), _rms(values - centre), _mean(values * unit), _rms(values)])

    if output.rule.has_tolerance:
        rounding = (output.rule.atol or 0) + (output.rule.rtol or 0) * _rms(first)
    else:
        rounding = min(Floor(output).usual()[L2], output.cap) / math.sqrt(first.size or 1)
    got = statistics(output.result.astype(float))
    seen = []
    for draw in draws:
        seen.append(statistics(draw))
        low, high = np.min(seen, 0), np.max(seen, 0)
        least, most = low - _ROOM * (high - low), high + _ROOM * (high - low)
        # A norm is positive, so its room below is a factor.
        least[_NORMS] = low[_NORMS] * (low[_NORMS] / np.maximum(high[_NORMS], 1e-30)) ** _ROOM
        excess = np.maximum(least - got, got - most)
        excess[1:] -= rounding
        if (excess <= 0).all():
            return None
    if not seen:
        return None
    worst = np.argmax(excess > 0)
    usual = f"{len(seen)} random draws of the reference have {low[worst]:.3g} to {high[worst]:.3g}"
    return Finding("value", output.name, f"its {_STATISTICS[worst]} is {got[worst]:.3g}; {usual}")


def _mean(values: Array) -> float:
    return float(values.sum() / (values.size or 1))


def _rms(values: Array) -> float:
    return math.sqrt(_mean(values**2))
