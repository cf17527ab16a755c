"""The smallest error that would have failed, found by putting known errors through the judge."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from trtcheck.core import Array, Tensors
from trtcheck.core.arrays import norms
from trtcheck.core.facts import MASKED
from trtcheck.judge.discrete import ranking_margin
from trtcheck.judge.metrics import BUILT_IN
from trtcheck.judge.tolerance import Reruns
from trtcheck.judge.verdict import Judge

_STEPS = [float(f"{step}e{power}") for power in range(-7, 0) for step in (1, 1.5, 2, 3, 5, 7)]


def rounded_up(size: float, cap: float) -> float:
    """To one of a few steps, so that the figure is the same in most runs. Infinite for 100% or more."""
    return next((step for step in _steps(cap) if step >= size * (1 - 1e-6)), math.inf)


def _steps(cap: float) -> list[float]:
    return sorted({*_STEPS, cap} - {math.inf})


def smallest_error(judge: Judge, reruns: Reruns, expected: Tensors, name: str) -> float:
    """The least relative error that fails, both as a change of scale and as noise. Infinite if there is none."""
    outputs = [judge.output(other, reruns, expected, expected) for other in expected]
    together = [other.name for other in outputs if other.rule.compare != "ordered" or other.fact.top_counts]
    company = {other: expected[other] for other in (together if name in together else [name])}
    output, steps = judge.output(name, reruns, expected, expected), _steps(judge.cap)
    value, rng = output.expected, np.random.default_rng(0)

    def fails(spoilt: Array) -> bool:
        return bool(judge.compare_with(reruns, {**company, name: spoilt}, company).findings)

    def least(spoil: Callable[[float], Array]) -> float:
        with np.errstate(all="ignore"):
            return [*steps, math.inf][bisect.bisect_left(steps, True, key=lambda size: fails(spoil(1.01 * size)))]

    def least_along(direction: Array) -> float:
        length = norms(direction)[0]
        return least(lambda size: np.asarray(value + direction * np.float32(size * output.scale / length)))

    if output.is_float:
        # Fills, NaN and infinity stay as they are.
        plain = np.asarray(output.ruler.expected, np.float32)
        noise = np.where(plain == value, rng.choice(np.array([-1, 1], np.float32), value.shape), np.float32(0))
        choose = max if output.rule.compare in BUILT_IN else min  # An added metric may overlook either by design.
        return choose((least_along(direction) for direction in (plain, noise) if direction.any()), default=math.inf)

    order = rng.permutation(value.size)
    found = 0.0 if fails(_changed(value, order, 0)) else least(lambda size: _changed(value, order, size))
    if output.fact.ranking and reruns.exact and (margin := ranking_margin(output)):
        # A few picks show an error in their scores only by luck. Two that are each off by half the margin pass.
        scores = reruns.exact[output.fact.ranking.scores].astype(np.float64)
        spread = float(scores[np.abs(scores) < MASKED].std())
        return max(found, rounded_up(margin / 2 / spread, judge.cap) if spread else math.inf)
    return found


def _changed(value: Array, order: Array, size: float) -> Array:
    """This share of the elements, and one at least, moved by this share of their value, and by one at least."""
    flat, chosen = value.reshape(-1).copy(), order[: max(round(size * value.size), 1)]
    wide = flat[chosen].astype(np.float64)
    flat[chosen] = wide + np.where(wide > 0, -1, 1) * np.maximum(np.ceil(size * np.abs(wide)), 1)
    return flat.reshape(value.shape)
