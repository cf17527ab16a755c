"""The smallest error that would have failed, found by putting known errors through the judge."""

import bisect
from collections.abc import Callable

import numpy as np

from trtcheck.core import Array, Tensors
from trtcheck.core.facts import MASKED
from trtcheck.judge.discrete import ranking_margin
from trtcheck.judge.norms import L2, norms
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import VACUOUS, Reruns
from trtcheck.judge.verdict import Judge

_SIZES = [
    size for power in range(-7, 0) for step in (1, 1.5, 2, 3, 5, 7) if (size := float(f"{step}e{power}")) <= VACUOUS
]


def smallest_errors(judge: Judge, reruns: Reruns, expected: Tensors, name: str) -> list[float | None]:
    """For each kind of error, its least relative size that fails. None if not even half of the output does."""
    output = judge.output(name, reruns, expected, expected)
    rules = [judge.output(other, reruns, expected, expected) for other in expected]
    together = [other.name for other in rules if other.rule.compare != "ordered" or other.fact.top_counts]
    company = {other: expected[other] for other in (together if name in together else [name])}

    def fails(spoilt: Array) -> bool:
        return bool(judge.compare_with(reruns, {**company, name: spoilt}, company).findings)

    def least(spoil: Callable[[float], Array]) -> float | None:
        if not output.is_float and fails(spoil(0)):
            return 0.0
        with np.errstate(all="ignore"):
            index = bisect.bisect_left(_SIZES, True, key=lambda size: fails(spoil(size)))
        return _SIZES[index] if index < len(_SIZES) else None

    value, rng = output.expected, np.random.default_rng(0)
    if not value.size:
        return [None]
    if not output.is_float:
        order, ranking = rng.permutation(value.size), output.fact.ranking
        hidden = [_hidden_by_margin(output, reruns.exact[ranking.scores])] if ranking and reruns.exact else []
        return [least(lambda size: _changed(value, order, size)), *hidden]
    # Fills, NaN and infinity stay as they are.
    plain = np.asarray(output.ruler.expected if output.ruler.size[L2] else output.truth, np.float32)
    noise = rng.choice(np.array([-1, 1], np.float32), value.shape) * np.float32(norms(plain)[0] / value.size**0.5)
    noise = np.where(plain == value, noise, 0)
    return [least(lambda size, error=error: np.asarray(value + np.float32(size) * error)) for error in (plain, noise)]  # type: ignore[misc]


def _hidden_by_margin(output: Output, scores: Array) -> float | None:
    """A few picks show an error in their scores only by luck. Two scores that are each off by half the margin pass."""
    with np.errstate(invalid="ignore"):
        racing = scores[np.abs(scores) < MASKED].astype(np.float64)
    margin = ranking_margin(output)
    if not margin:
        return 0.0
    spread = float(racing.std()) if racing.size > 1 else 0.0
    return next((size for size in _SIZES if size * spread >= margin / 2), None)


def _changed(value: Array, order: Array, size: float) -> Array:
    """This share of the elements, and one at least, moved by this share of their value, and by one at least."""
    flat, chosen = value.reshape(-1).copy(), order[: max(round(size * value.size), 1)]
    wide = flat[chosen].astype(np.float64)
    flat[chosen] = wide + np.where(wide > 0, -1, 1) * np.maximum(np.ceil(size * np.abs(wide)), 1)
    return flat.reshape(value.shape)
