"""The verdict on a random output: it has to look like one more draw of the reference."""

import math
from itertools import islice

import numpy as np

from trtcheck.core import Array, Finding
from trtcheck.judge.floats import Floor
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import L2

_DRAWS, _FOR_MEAN = 56, 8
# The draws' range is widened by this many times itself on either side. That is some 11 standard deviations.
_ROOM = 2
_NORMS = [2, 4]


def compare_draws(output: Output) -> Finding | None:
    """Draws are made only until their range takes the engine's result in."""
    draws = (output.comparable(draw).astype(np.float64) for draw in output.reruns.draws(output.name, _DRAWS))
    first = output.truth.astype(np.float64)
    # Where the length is random too, there is nothing to hold a draw against place by place.
    centre = np.zeros(()) if output.fact.data_dependent else sum(islice(draws, _FOR_MEAN), first) / (_FOR_MEAN + 1)
    unit = centre / (_rms(centre) or 1.0)
    names = ("size", "mean", "distance from the mean draw", "share of the mean draw", "root mean square")

    def figures(values: Array) -> Array:
        count = max(values.size, 1)
        share = (values * unit).sum() / count
        return np.array([values.size, values.sum() / count, _rms(values - centre), share, _rms(values)])

    if output.rule.has_tolerance:
        rounding = (output.rule.atol or 0) + (output.rule.rtol or 0) * _rms(first)
    else:
        rounding = min(Floor(output).pooled()[L2], output.cap) / math.sqrt(max(first.size, 1))
    got, slack = figures(output.comparable(output.actual).astype(np.float64)), rounding * np.array([0, 1, 1, 1, 1])
    seen = []
    for draw in draws:
        seen.append(figures(draw))
        low, high = np.min(seen, 0), np.max(seen, 0)
        least, most = low - _ROOM * (high - low), high + _ROOM * (high - low)
        # A norm is positive, so its room below is a factor.
        least[_NORMS] = low[_NORMS] * (low[_NORMS] / np.maximum(high[_NORMS], 1e-30)) ** _ROOM
        excess = np.maximum(least - got, got - most) - slack
        if (excess <= 0).all():
            return None
    if not seen:
        return None
    worst = int(np.argmax(excess > 0))
    usual = f"{len(seen)} random draws of the reference have {low[worst]:.3g} to {high[worst]:.3g}"
    return Finding("value", output.name, f"its {names[worst]} is {got[worst]:.3g}; {usual}")


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))
