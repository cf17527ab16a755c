"""The verdict on floats: their error may be a few times the floor, and never more than the cap."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtcheck.core import Array, Finding, Score, dtypes, percent
from trtcheck.core.arrays import norms
from trtcheck.judge import explain, tolerance
from trtcheck.judge.discrete import Envelope
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import FILLS, FIRST_SLICE, L2, PEAK, SMALL
from trtcheck.judge.tolerance import FEW_PROBES, FLOAT32_NOISE, L2_FACTOR, PART_FACTOR, PEAK_FACTOR, PROBES

_FEW_ELEMENTS = 64  # With fewer, a norm is mostly luck.
_HUGE = 1 << 20
_LEAST_SCORE = 0.1  # A small slice may lose less than this, as the tail of a Softmax does.
_GROSS = 4  # So many times the tolerance is more than further probes could excuse.


class Floor:
    """What rounding does to one output on one case. Each tolerance is a measure of the output's ruler."""

    def __init__(self, output: Output) -> None:
        self._output, self._ruler, variants = output, output.ruler, output.reruns.variants
        jump = tolerance.jump_size(self._ruler.size[PEAK], output.roundoff) if output.fact.can_jump else math.inf
        self.envelope = Envelope(output.truth, jump)
        self.factor = L2_FACTOR
        if variants.is_quantized or (output.is_median and output.reruns.rounded):
            self.factor = tolerance.quantized_factor(output.expected.size)
        self._factors = self._ruler.weights(L2_FACTOR, PEAK_FACTOR, PART_FACTOR) / L2_FACTOR

    def pooled(self) -> Array:
        usual, ruler = self._output.usual, self._ruler
        floors = (max(self.factor * floor, L2_FACTOR * FLOAT32_NOISE) for floor in (usual.l2, usual.peak, usual.l2))
        allowed = self._factors * ruler.size * ruler.weights(*floors)
        # Fast forms of exp, tanh and erf have an error that does not shrink with the result.
        noise = ruler.per_element(FLOAT32_NOISE * usual.rms, PEAK_FACTOR * self._output.roundoff * min(1.0, ruler.rms))
        allowed[SMALL] = ruler.per_element(0, PART_FACTOR * usual.small * ruler.rms)[SMALL]
        return np.asarray(np.maximum(allowed, noise))

    def own(self) -> Array:
        """From the rounded run of this case, or with no graph from the table."""
        output, ruler = self._output, self._ruler
        if rounded := output.reruns.rounded:
            return self._factors * self.factor * self._steady(rounded[output.name])
        usual = output.usual.rms if output.expected.size < _FEW_ELEMENTS else 0.0
        roundings = 0 if output.usual.is_recorded else tolerance.TABLE_ROUNDINGS
        sizes = np.maximum(ruler.size, ruler.per_element(usual, 0))
        return np.asarray(self._factors * L2_FACTOR * roundings * output.roundoff * sizes)

    def clipped(self) -> Array:
        """Any calibration clips some case or element, which no floor foretells. The median's norm gets no such room."""
        output, variants = self._output, self._output.reruns.variants
        is_calibrated = variants.imitates_quantization and not variants.precision.shown.is_dynamic
        share = is_calibrated * output.max_tolerance * output.scale / (self._ruler.size[L2] or 1)
        return np.asarray(self._ruler.size * self._ruler.weights(0 if output.is_median else share, share, share))

    def probed(self) -> Iterator[Array]:
        """With no threshold to cross, a probe's opposite tells nothing new. In a huge output, luck averages out."""
        output, known = self._output, self._output.reruns.probe_errors
        if output.fact.can_jump or output.reruns.variants.is_quantized:
            yield from (self._factors * self._steady(probe) for probe in output.reruns.probes(output.name, PROBES))
            return
        for number in range(0, FEW_PROBES if output.expected.size > _HUGE else PROBES, 2):
            if (output.name, number) not in known and (outputs := output.reruns.probe(number)):
                known[output.name, number] = self._steady(outputs[output.name])
            if (output.name, number) in known:
                yield self._factors * known[output.name, number]

    def is_all_ties(self) -> bool:
        """A threshold that is near moves an output in half of the probes. Lost digits move most of it in each."""
        output = self._output
        if output.fact.selected or output.fact.top_counts or not output.fact.stepped:
            return False
        runs = [probe for probe in output.reruns.probes(output.name, 4) if probe.shape == output.truth.shape]
        return bool(runs) and all((explain.gaps(run, output.truth) > self.envelope.jump).mean() > 0.5 for run in runs)

    def _steady(self, other: Array) -> Array:
        """How far another run is off, apart from its jumps, which go into the envelope."""
        other = self._output.comparable(other)
        if other.shape != self._ruler.expected.shape or math.isinf(norms(other)[0]):
            return np.zeros_like(self._ruler.size)
        if self._output.fact.can_jump:
            self.envelope.add(other)
            other = tolerance.without_jumps(other, self._output.truth, self.envelope.jump)
        return self._ruler.measure(other)


def compare_floats(output: Output, *, probing: bool, thorough: bool) -> tuple[Finding | None, Score]:
    """`thorough` measures the case's own floor even if the output passes without it."""
    floor, ruler, cap = Floor(output), output.ruler, output.cap
    actual, error, allowed = _widened(output, floor, probing=probing, thorough=thorough)
    if output.is_median:  # One scale for boxes and scores ruins the scores in the floor too.
        useful = np.maximum(output.max_tolerance * ruler.size, ruler.per_element(0, _LEAST_SCORE))
        allowed[FIRST_SLICE:] = np.minimum(allowed, useful)[FIRST_SLICE:]
    finding = None if (error <= allowed).all() else _finding(output, floor, actual, error, allowed)
    if not finding and output.error[L2] > cap and (error[L2] > cap or floor.is_all_ties()):
        error = error if error[L2] > cap else output.error
        summary = f"{_relative(output, error[L2], cap)} (max_tolerance)"
        distance = explain.gaps(output.comparable(output.actual), output.truth)
        # The factor is mostly room for luck, so an error explained by rounding takes only half of it.
        is_explained = error[L2] <= max(floor.pooled()[L2], floor.own()[L2]) / 2 or floor.is_all_ties()
        kind = "coarse" if is_explained or output.reruns.category == "extreme" else "value"
        finding = output.wrong(summary, np.asarray(distance >= cap / math.sqrt(actual.size)), distance, kind)
    return finding, output.score(error[L2], min(allowed[L2], cap), allowed[PEAK])


def _widened(output: Output, floor: Floor, *, probing: bool, thorough: bool) -> tuple[Array, Array, Array]:
    """The output without its ties, its error, and a tolerance that has widened step by step as far as it had to."""
    ruler, cap = output.ruler, output.cap
    given = actual = output.comparable(output.actual)
    error, allowed = output.error, floor.pooled()

    def is_settled() -> bool:
        """An error over the cap may yet turn out to be a tie."""
        return bool((error <= allowed).all() and (error[L2] <= cap or not output.fact.can_jump))

    def steps() -> Iterator[Array]:
        if thorough or not is_settled():
            yield floor.own()
        if probing and not is_settled():
            yield floor.clipped()
        # A median has no luck to allow for.
        if probing and not is_settled() and (output.fact.can_jump or not output.is_median):
            yield from floor.probed()

    for number, wider in enumerate(steps()):
        allowed = np.maximum(allowed, wider)
        if ruler.is_flat:
            allowed[L2] = max(allowed[L2], allowed[PEAK] * math.sqrt(given.size))
        if output.fact.can_jump:
            actual = np.where(floor.envelope.excuses(given, output.fact.selected), output.truth, given)
            error = ruler.measure(actual)
        is_gross = (error[:FILLS] > _GROSS * allowed[:FILLS]).any() and not floor.envelope.has_jumped
        if is_settled() or (is_gross and number >= FEW_PROBES):
            break
    return actual, error, allowed


def _relative(output: Output, error: float, allowed: float) -> str:
    return f"relative error {percent(error / output.scale)}, allowed {percent(allowed / output.scale)}"


def _finding(output: Output, floor: Floor, actual: Array, error: Array, allowed: Array) -> Finding:
    ruler, part = output.ruler, int(np.argmax(error > allowed))
    where, places = ruler.part(part)
    distance = explain.gaps(actual, output.truth) * places
    line = allowed[part] / math.sqrt(np.count_nonzero(np.broadcast_to(places, distance.shape)))
    if part == FILLS:
        line = distance.max()
    elif part <= PEAK and error[PEAK] > allowed[PEAK]:
        line = allowed[PEAK]

    precision = output.reruns.variants.rounds_to.upper()
    if output.reruns.rounded:
        basis = f"{floor.factor * (PEAK_FACTOR / L2_FACTOR if part == PEAK else 1):.2g} x {precision} rounding"
    else:
        basis = "as recorded" if output.usual.is_recorded else f"the table for {precision}"
    if part == L2:
        limit = min(allowed[L2], output.cap)
        is_capped = limit < allowed[L2] or math.isclose(limit, output.max_tolerance * output.scale)
        summary = f"{_relative(output, error[L2], limit)} ({'max_tolerance' if is_capped else basis})"
    elif part == PEAK:
        summary = f"off by up to {error[PEAK]:.2g}, allowed {allowed[PEAK]:.2g} ({basis})"
    else:
        size = ruler.size[part] or ruler.size[L2]
        summary = f"relative error {percent(error[part] / size)} {where}, allowed {percent(allowed[part] / size)}"
    return output.wrong(summary, np.asarray(distance >= min(line, distance.max())), distance)


def compare_by_rule(output: Output) -> tuple[Finding | None, Score | None]:
    """With the user's `atol` and `rtol`."""
    atol, rtol, is_float = output.rule.atol or 0, output.rule.rtol or 0, dtypes.is_float(output.expected)
    wide: Any = np.float32 if is_float else np.int64
    got, wanted = output.comparable(output.actual).astype(wide, copy=False), output.truth.astype(wide, copy=False)
    distance, allowed = np.asarray(np.abs(got - wanted)), np.asarray(atol + rtol * np.abs(wanted))
    score = output.score(norms(distance)[0], *norms(allowed)) if is_float else None
    if not (wrong := np.asarray(~(distance <= allowed))).any():
        return None, score
    summary = f"off by up to {distance.max():.2g}, allowed atol {atol:g} + rtol {rtol:g}"
    return output.wrong(summary, wrong, distance - allowed), score
