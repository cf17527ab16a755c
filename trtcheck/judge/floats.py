"""The verdict on floats: their error may be a few times the floor, and never more than the cap.

Errors and tolerances here are vectors, with the components of the output's `Ruler`.
"""

import math
from collections.abc import Iterator

import numpy as np

from trtcheck.core import Array, Finding, Score, all_finite, dtypes, norms, percent
from trtcheck.judge.explain import gaps
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import FILLS, FIRST_SLICE, L2, PEAK, SMALL
from trtcheck.judge.ties import Envelope
from trtcheck.judge.tolerance import (
    FEW_PROBES,
    FLOAT32_NOISE,
    L2_FACTOR,
    PART_FACTOR,
    PEAK_FACTOR,
    PROBES,
    TABLE_ROUNDINGS,
    jump_size,
    without_jumps,
)

_FEW_ELEMENTS = 64  # With fewer, a norm is mostly luck.
# With more, luck averages out. Extreme values can make most of them alike.
_MANY_ELEMENTS, _MANY_ALIKE = 512, 1 << 20
_TWO_PAIRS = 4
_LEAST_SCORE = 0.1  # A small slice may lose less than this, as the tail of a Softmax does.
# A slice this many times smaller than its tensor holds another kind of value. One of DINOv2's 384 channels was over 20
# times smaller by chance, and honest INT8 noise swamped it.
_OTHER_KIND = 100
_GROSS = 4  # So many times the tolerance is more than further probes could excuse.


def compare_floats(output: Output) -> tuple[Finding | None, Score]:
    floor = Floor(output)
    ruler = output.ruler
    cap = output.cap
    result, error, allowed = _widen(output, floor)
    if output.is_median:  # One scale for boxes and scores ruins the scores in the floor too.
        useful = np.maximum(output.max_tolerance * ruler.size, ruler.per_element(0, _LEAST_SCORE))
        is_other_kind = _OTHER_KIND * ruler.size < ruler.per_element(0, ruler.rms)
        allowed[FIRST_SLICE:] = np.where(is_other_kind, np.minimum(allowed, useful), allowed)[FIRST_SLICE:]

    finding = None
    if not (error <= allowed).all():
        finding = _over_the_floor(output, floor, result, error, allowed)
    elif error[L2] > cap:
        finding = _over_the_cap(output, floor, error[L2])
    elif output.error[L2] > cap and floor.is_all_ties():
        error = output.error
        finding = _over_the_cap(output, floor, error[L2])
    return finding, output.score(error[L2], min(allowed[L2], cap), allowed[PEAK])


def is_plainly_right(output: Output) -> bool:
    """Tells whether it is within the usual tolerance, which takes no further run to find out."""
    if not (output.is_float and output.has_expected_shape) or output.fact.can_jump:
        return False
    return bool((output.error <= Floor(output).usual()).all() and output.error[L2] <= output.cap)


class Floor:
    """Gives the tolerances that rounding explains for one output on one case."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.envelope = Envelope(output.truth, jump_size(output.ruler.size[PEAK], output.roundoff))
        self.factor = L2_FACTOR
        if output.variants.is_quantized or (output.is_median and output.reruns.rounded):
            # One code that flips makes others flip, until the error has the size of the quantization's own. So it is
            # like the floor, and not several times it. A few elements get more, since their norm is luck.
            self.factor = 2 + 4 / math.sqrt(output.expected.size or 1)
        self.weights = output.ruler.weights(L2_FACTOR, PEAK_FACTOR, PART_FACTOR) / L2_FACTOR

    def usual(self) -> Array:
        """Gives the tolerance from the floor of the profile's ordinary cases. It needs no further run."""
        usual = self._output.usual
        ruler = self._output.ruler
        shares = np.maximum(self.factor * ruler.weights(usual.l2, usual.peak, usual.l2), L2_FACTOR * FLOAT32_NOISE)
        allowed = self.weights * shares * ruler.size
        allowed[SMALL] = ruler.per_element(0, PART_FACTOR * usual.small * ruler.rms)[SMALL]
        # Fast forms of exp, tanh and erf have an error that does not shrink with the result.
        noise = ruler.per_element(FLOAT32_NOISE * usual.rms, PEAK_FACTOR * self._output.roundoff * min(1.0, ruler.rms))
        return np.maximum(allowed, noise)

    def own(self) -> Array:
        """Gives the tolerance from the rounded run of this case, or with no graph the fixed one."""
        output = self._output
        if rounded := output.reruns.rounded:
            return self.weights * self.factor * self._measure(rounded[output.name])
        sizes = output.ruler.size
        if output.expected.size < _FEW_ELEMENTS:
            sizes = np.maximum(sizes, output.ruler.per_element(output.usual.rms, 0))
        roundings = 0 if output.usual.is_recorded else TABLE_ROUNDINGS
        return self.weights * L2_FACTOR * roundings * output.roundoff * sizes

    def widenings(self) -> Iterator[Array]:
        """Gives each further tolerance that may apply, the cheapest first."""
        output = self._output
        yield self.own()
        if not output.is_exact:
            return
        yield self._clipping()
        if output.fact.can_jump or not output.is_median:  # A median has no luck to allow for.
            for error in self._probe_errors():
                yield self.weights * error  # A probe has the factor in it.

    def is_all_ties(self) -> bool:
        """A threshold that is near moves an output in half of the probes. Lost digits move most of it in each."""
        output = self._output
        if output.fact.selected or output.fact.top_counts or not output.fact.stepped:
            return False
        runs = [probe for probe in output.reruns.probes(output.name, 4) if probe.shape == output.truth.shape]
        return bool(runs) and all((gaps(run, output.truth) > self.envelope.jump).mean() > 0.5 for run in runs)

    def _clipping(self) -> Array:
        """Any calibration clips some case or element, which no floor foretells. The median's norm gets no such room."""
        output = self._output
        ruler = output.ruler
        share = 0.0
        if output.variants.imitates_quantization and not output.variants.precision.shown.is_dynamic:
            share = output.max_tolerance * output.scale / (ruler.size[L2] or 1)
        return ruler.size * ruler.weights(0 if output.is_median else share, share, share)

    def _probe_errors(self) -> Iterator[Array]:
        output = self._output
        if output.fact.can_jump or output.variants.is_quantized:
            yield from map(self._measure, output.reruns.probes(output.name, PROBES))
            return
        known = output.reruns.probe_errors
        has_luck = output.expected.size < (_MANY_ALIKE if output.reruns.category == "extreme" else _MANY_ELEMENTS)
        # With no threshold to cross, a probe's opposite tells nothing new.
        for number in range(0, PROBES if has_luck else _TWO_PAIRS, 2):
            if number == _TWO_PAIRS:
                output.reruns.make_probes()
            key = output.name, number
            if key not in known and (probe := output.reruns.probe(number)):
                known[key] = self._measure(probe[output.name])
            if key in known:
                yield known[key]

    def _measure(self, run: Array) -> Array:
        """Gives how far another run of the reference is off, apart from its jumps, which go into the envelope."""
        output = self._output
        run = output.comparable(run)
        if run.shape != output.truth.shape or not all_finite(run):
            return np.zeros_like(self.weights)
        if output.fact.can_jump:
            self.envelope.add(run)
            run = without_jumps(run, output.truth, self.envelope.jump)
        return output.ruler.measure(run)


def _widen(output: Output, floor: Floor) -> tuple[Array, Array, Array]:
    """Widens the usual tolerance until the output passes, or nothing more could excuse it.

    Gives the result with its ties put right, the error that is left, and the tolerance.
    """
    ruler = output.ruler
    result = output.result
    error = output.error
    allowed = floor.usual()
    if _is_settled(output, error, allowed) and not output.reruns.thorough:
        return result, error, allowed

    # Equal elements err as one, so their norm averages nothing.
    is_constant = result.size > 1 and math.isclose(ruler.rms, ruler.size[PEAK], rel_tol=1e-4)
    has_no_excuse = not output.fact.can_jump and output.reruns.category != "extreme"
    for step, tolerance in enumerate(floor.widenings()):
        allowed = np.maximum(allowed, tolerance)
        if is_constant:
            allowed[L2] = max(allowed[L2], allowed[PEAK] * math.sqrt(result.size))
        if output.fact.can_jump:
            is_tie = floor.envelope.excuses(output.result, output.fact.selected)
            result = np.where(is_tie, output.truth, output.result)
            error = ruler.measure(result)
        # An error over the cap that plain rounding does not explain is a fault, whatever probes would show.
        if _is_settled(output, error, allowed) or (has_no_excuse and error[L2] > max(output.cap, allowed[L2])):
            break
        is_gross = (error > _GROSS * allowed)[[L2, PEAK]].any()
        if is_gross and step >= FEW_PROBES and not floor.envelope.has_jumped.any():
            break
    return result, error, allowed


def _is_settled(output: Output, error: Array, allowed: Array) -> bool:
    """An error over the cap may yet turn out to be a tie."""
    return bool((error <= allowed).all() and (not output.fact.can_jump or error[L2] <= output.cap))


def _relative(output: Output, error: float, allowed: float) -> str:
    return f"relative error {percent(error / output.scale)}, allowed {percent(allowed / output.scale)}"


def _over_the_cap(output: Output, floor: Floor, error: float) -> Finding:
    # The factor is mostly room for luck, so an error that rounding explains takes only half of it.
    is_explained = error <= max(floor.usual()[L2], floor.own()[L2]) / 2 or floor.is_all_ties()
    kind = "coarse" if is_explained or output.reruns.category == "extreme" else "value"
    distance = gaps(output.result, output.truth)
    summary = f"{_relative(output, error, output.cap)} (max_tolerance)"
    return output.wrong(summary, distance >= output.cap / math.sqrt(distance.size), distance, kind)


def _over_the_floor(output: Output, floor: Floor, result: Array, error: Array, allowed: Array) -> Finding:
    """Describes the first component that is out of tolerance."""
    ruler = output.ruler
    part = int(np.argmax(error > allowed))
    where, places = ruler.part(part)

    precision = output.variants.rounds_to.upper()
    if output.reruns.rounded:
        basis = f"{floor.factor * floor.weights[part]:.2g} x {precision} rounding"
    else:
        basis = "as recorded" if output.usual.is_recorded else f"the table for {precision}"
    if part == L2:
        limit = min(allowed[L2], output.cap)
        if limit < allowed[L2] or math.isclose(limit, output.max_tolerance * output.scale):
            basis = "max_tolerance"
        summary = f"{_relative(output, error[L2], limit)} ({basis})"
    elif part == PEAK:
        summary = f"off by up to {error[PEAK]:.2g}, allowed {allowed[PEAK]:.2g} ({basis})"
    else:
        size = ruler.size[part] or ruler.size[L2]
        summary = f"relative error {percent(error[part] / size)} {where}, allowed {percent(allowed[part] / size)}"

    distance = gaps(result, output.truth) * places
    if part == FILLS:
        threshold = math.inf
    elif part <= PEAK and error[PEAK] > allowed[PEAK]:
        threshold = allowed[PEAK]
    else:
        threshold = allowed[part] / math.sqrt(np.broadcast_to(places, distance.shape).sum())
    return output.wrong(summary, distance >= min(threshold, distance.max()), distance)


def compare_by_rule(output: Output) -> tuple[Finding | None, Score | None]:
    """Compares with the user's `atol` and `rtol`."""
    atol, rtol = output.rule.atol or 0, output.rule.rtol or 0
    is_float = dtypes.is_float(output.expected)
    wanted = np.asarray(output.truth, np.float32 if is_float else np.int64)
    distance = np.abs(np.asarray(output.result, wanted.dtype) - wanted)
    allowed = atol + rtol * np.abs(wanted)
    score = output.score(norms(distance)[0], *norms(allowed)) if is_float else None
    is_right = distance <= allowed
    if is_right.all():
        return None, score
    summary = f"off by up to {distance.max():.2g}, allowed atol {atol:g} + rtol {rtol:g}"
    return output.wrong(summary, ~is_right, distance - allowed), score
