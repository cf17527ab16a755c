"""The smallest error that would have failed, found by putting known errors through the judge."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from trtcheck.core import Array, Tensors, norms
from trtcheck.core.facts import MASKED
from trtcheck.judge.metrics import BUILT_IN
from trtcheck.judge.ties import ranking_margin
from trtcheck.judge.tolerance import Reruns
from trtcheck.judge.verdict import Judge

_STEPS = [float(f"{step}e{power}") for power in range(-7, 0) for step in (1, 1.5, 2, 3, 5, 7)]


def _first_step(cap: float, is_enough: Callable[[float], bool]) -> float:
    """Gives one of a few steps, so that the figure is the same in most runs. It is infinite if none is enough."""
    steps = sorted({*_STEPS, cap, math.inf})
    return steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=is_enough)]


def rounded_up(size: float, cap: float) -> float:
    return _first_step(cap, lambda step: step >= size * (1 - 1e-6))


def smallest_error(judge: Judge, reruns: Reruns, expected: Tensors, name: str) -> float:
    """Gives the least relative error that fails, both as a change of scale and as noise, or else infinity."""
    outputs = {other: judge.output(other, reruns, expected, expected) for other in expected}
    output = outputs[name]
    value = expected[name]
    company = {
        key: expected[key] for key, own in outputs.items() if own.rule.compare != "ordered" or own.fact.top_counts
    }
    if name not in company:
        company = {name: value}
    rng = np.random.default_rng(0)

    def fails(spoilt: Array) -> bool:
        return bool(judge.compare_with(reruns, {**company, name: spoilt}, company).findings)

    def least(spoil: Callable[[float], Array]) -> float:
        with np.errstate(all="ignore"):
            return _first_step(judge.cap, lambda size: fails(spoil(1.01 * size)))

    def least_along(direction: Array) -> float:
        length = norms(direction)[0]
        return least(lambda size: np.asarray(value + direction * (size * output.scale / length)))

    if output.is_float:
        # Fills, NaN and infinity stay as they are.
        plain = np.asarray(output.ruler.expected, np.float32)
        noise = (plain == value) * rng.choice(np.array([-1, 1], np.float32), value.shape)
        choose = max if output.rule.compare in BUILT_IN else min  # An added metric may overlook either by design.
        return choose((least_along(direction) for direction in (plain, noise) if direction.any()), default=math.inf)

    order = rng.permutation(value.size)
    found = 0.0 if fails(_changed(value, order, 0)) else least(lambda size: _changed(value, order, size))
    ranking = output.fact.ranking
    if ranking and reruns.exact and (margin := ranking_margin(output, ranking)):
        # A few picks show an error in their scores only by luck. Two that are each off by half the margin pass.
        scores = reruns.exact[ranking.scores].astype(float)
        spread = float(scores[np.abs(scores) < MASKED].std())
        return max(found, rounded_up(margin / 2 / spread, judge.cap)) if spread else math.inf
    return found


def _changed(value: Array, order: Array, share: float) -> Array:
    """Moves this share of the elements by this share of their value, but at least one element, and at least by one."""
    changed = value.copy()
    chosen = order[: max(round(share * value.size), 1)]
    wide = changed.flat[chosen].astype(float)
    changed.flat[chosen] = wide + np.where(wide > 0, -1, 1) * np.maximum(np.ceil(share * np.abs(wide)), 1)
    return changed
