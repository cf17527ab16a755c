"""The verdict on floats: their error may be a few times what honest rounding does to the reference."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtcheck.core import Array, Finding, Score, dtypes
from trtcheck.judge import explain, tolerance
from trtcheck.judge.discrete import Envelope
from trtcheck.judge.norms import FILLS, L2, PEAK, norms
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import FEW_PROBES, FLOAT32_NOISE, L2_FACTOR, PEAK_FACTOR, PROBES, SLICE_FACTOR, VACUOUS

FEW_ELEMENTS = 64  # With fewer, a norm is mostly luck.
_HUGE = 1 << 20
_GROSS = 4  # So many times the tolerance is more than further probes could excuse.


class Floor:
    """What rounding does to one output on one case, as measures of its ruler."""

    def __init__(self, output: Output) -> None:
        self._output, self._ruler = output, output.ruler
        jump = tolerance.jump_size(self._ruler.size[PEAK], output.roundoff) if output.fact.can_jump else math.inf
        self.envelope = Envelope(output.truth, jump)
        self.has_thresholds = output.fact.can_jump or output.reruns.variants.is_quantized
        self._share = tolerance.share_of_floor(output.reruns.variants, output.expected.size)

    @property
    def scale(self) -> float:
        """The output's L2 norm. Next to a result that cancels to nothing, a little of its usual size."""
        usual = L2_FACTOR * self._output.roundoff * self._output.pooled.usual * math.sqrt(self._output.expected.size)
        return max(float(self._ruler.size[L2]), usual / VACUOUS)

    def tolerances(self, *, probing: bool) -> Iterator[Array]:
        """Ever wider and dearer: from the profile's pooled floor, from this case's own, and from probes."""
        output, factors = self._output, self._ruler.weights(L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR)
        yield self._pooled()
        yield factors * (self.of_rounding() if output.reruns.rounded else self._of_the_table())
        if probing and self.has_thresholds:
            yield from (
                factors / L2_FACTOR * self._steady(probe) for probe in output.reruns.probes(output.name, PROBES)
            )
        elif probing:
            yield from (factors / L2_FACTOR * error for error in self._smooth_probes())

    def _smooth_probes(self) -> Iterator[Array]:
        """With no threshold to cross, a probe's opposite tells nothing new. In a huge output, luck averages out."""
        output, known = self._output, self._output.reruns.probe_errors
        for number in range(0, FEW_PROBES if output.expected.size > _HUGE else PROBES, 2):
            if (output.name, number) not in known and (outputs := output.reruns.probe(number)):
                known[output.name, number] = self._steady(outputs[output.name])
            if (output.name, number) in known:
                yield known[output.name, number]

    def of_rounding(self) -> Array:
        rounded = self._output.reruns.rounded
        assert rounded
        return self._share * self._steady(rounded[self._output.name])

    def _pooled(self) -> Array:
        pooled, ruler = self._output.pooled, self._ruler
        l2, peak = (max(self._share * floor, FLOAT32_NOISE) for floor in (pooled.l2, pooled.peak))
        allowed: Array = ruler.size * ruler.weights(L2_FACTOR * l2, PEAK_FACTOR * peak, SLICE_FACTOR * l2)
        # Fast forms of exp, tanh and erf have an error that does not shrink with the result.
        typical = min(1.0, ruler.size[L2] / math.sqrt(max(ruler.expected.size, 1)))
        noise = ruler.per_element(FLOAT32_NOISE * pooled.usual, PEAK_FACTOR * self._output.roundoff * typical)
        return np.maximum(allowed, noise)

    def _of_the_table(self) -> Array:
        output, ruler = self._output, self._ruler
        usual = output.pooled.usual if output.expected.size < FEW_ELEMENTS else 0.0
        roundings = 0 if output.pooled.is_final else tolerance.TABLE_ROUNDINGS
        floor: Array = roundings * output.roundoff * np.maximum(ruler.size, ruler.per_element(usual, 0))
        return floor

    def _steady(self, other: Array) -> Array:
        """How far another run is off, apart from its leaps, which go into the envelope."""
        other = self._output.comparable(other)
        if other.shape != self._ruler.expected.shape or math.isinf(norms(other)[0]):
            return np.zeros_like(self._ruler.size)
        if self._output.fact.can_jump:
            self.envelope.add(other)
            other = tolerance.without_jumps(other, self._output.truth, self.envelope.jump)
        return self._ruler.measure(other)


def compare_floats(output: Output, *, probing: bool, thorough: bool) -> tuple[Finding | None, Score]:
    """`thorough` measures the case's own floor even if the output passes without it."""
    ruler, floor = output.ruler, Floor(output)
    given = actual = output.comparable(output.actual)
    error, allowed = output.error, np.zeros_like(ruler.size)
    # A sample passes only if it is right. So does any case at first sight, before the exact reference is asked.
    is_capped = output.reruns.standing == "sample" or not probing
    for number, wider in enumerate(floor.tolerances(probing=probing)):
        allowed = np.maximum(allowed, wider)
        if number and ruler.is_flat:
            allowed[L2] = max(allowed[L2], allowed[PEAK] * math.sqrt(given.size))
        if is_capped and number and output.reruns.rounded:
            allowed[L2] = min(allowed[L2], VACUOUS * floor.scale)
        if number and output.fact.can_jump:
            actual = np.where(floor.envelope.excuses(given, output.fact.selected), output.truth, given)
            error = ruler.measure(actual)
        is_gross = (
            number > (FEW_PROBES if floor.has_thresholds else FEW_PROBES // 2)
            and (error[:FILLS] > _GROSS * allowed[:FILLS]).any()
        )
        if ((error <= allowed).all() and number >= thorough) or (is_gross and not floor.envelope.has_leapt):
            break
    size = ruler.size[L2] or 1.0
    score = Score(float(error[L2] / size), float(allowed[L2] / size), float(allowed[PEAK]))
    return None if (error <= allowed).all() else _finding(output, actual, error, allowed), score


def _finding(output: Output, actual: Array, error: Array, allowed: Array) -> Finding:
    ruler, component = output.ruler, int(np.argmax(error > allowed))
    size = ruler.size[component]
    distance = explain.gaps(actual, output.truth)
    if ruler.filled is not None:
        distance *= ruler.filled == (component == FILLS)
    line = allowed[PEAK] if error[PEAK] > allowed[PEAK] else allowed[L2] / math.sqrt(distance.size)
    if component == L2 and size:
        summary = f"relative error {error[L2] / size:.1e}, allowed {allowed[L2] / size:.1e} ({_basis(output, allowed)})"
    elif component <= PEAK:
        summary = (
            f"off by up to {error[PEAK]:.1e}, allowed {allowed[PEAK]:.1e} ({_basis(output, allowed, PEAK_FACTOR)})"
        )
    elif component == FILLS:
        summary = f"relative error {error[FILLS] / size:.1e} where it holds a huge constant"
        line = allowed[FILLS] / math.sqrt(ruler.fills.size)
    else:
        axis, index = ruler.place(component)
        summary = (
            f"relative error {error[component] / size:.1e} at index {index} of axis {axis}, "
            f"where values are small; allowed {allowed[component] / size:.1e}"
        )
        distance *= (np.arange(distance.shape[axis]) == index).reshape(-1, *[1] * (distance.ndim - axis - 1))
        line = allowed[component] / math.sqrt(distance.size / distance.shape[axis])
    return output.wrong(summary, np.asarray(distance >= min(line, distance.max())), distance)


def _basis(output: Output, allowed: Array, factor: float = L2_FACTOR) -> str:
    variants = output.reruns.variants
    if not output.reruns.rounded:
        return "as recorded" if output.pooled.is_final else f"the table for {variants.rounds_to.upper()}"
    if factor == L2_FACTOR and allowed[L2] == VACUOUS * Floor(output).scale:
        return "the most that a sample may be off"
    return (
        "codes that rounding can flip"
        if variants.is_quantized
        else f"{factor:g} x {variants.rounds_to.upper()} rounding"
    )


def compare_by_rule(output: Output) -> tuple[Finding | None, Score | None]:
    """With the user's `atol` and `rtol`."""
    atol, rtol, is_float = output.rule.atol or 0, output.rule.rtol or 0, dtypes.is_float(output.expected)
    wide: Any = np.float32 if is_float else np.int64
    got, wanted = output.comparable(output.actual).astype(wide, copy=False), output.truth.astype(wide, copy=False)
    distance, allowed, score = np.asarray(np.abs(got - wanted)), np.asarray(atol + rtol * np.abs(wanted)), None
    if is_float:
        size, room = norms(wanted)[0] or 1.0, norms(allowed)
        score = Score(norms(distance)[0] / size, room[0] / size, room[1])
    if not (wrong := np.asarray(~(distance <= allowed))).any():
        return None, score
    summary = f"off by up to {distance.max():.2g}, allowed atol {atol:g} + rtol {rtol:g}"
    return output.wrong(summary, wrong, distance - allowed), score


def compare_magnitude(output: Output) -> Finding | None:
    """What holds for every draw of a random output."""
    if output.fact.data_dependent or output.actual.size < 4 * FEW_ELEMENTS:
        return None
    draws = (output.actual, output.expected, *output.reruns.draws(output.name, 3))
    level, *levels = (norms(draw)[0] / math.sqrt(max(draw.size, 1)) for draw in draws)
    low, high = min(levels), max(levels)
    # The more the draws differ among themselves, the less they say about the next one.
    room = 4 * (high / low) ** 4 if low else math.inf
    if not high or math.isinf(high) or low / room <= level <= high * room:
        return None
    summary = f"root mean square {level:.2g}; the {output.against}'s random draws have {low:.2g} to {high:.2g}"
    return Finding("value", output.name, summary)
