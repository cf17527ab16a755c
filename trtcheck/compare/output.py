"""Comparing one output. Further runs of the reference are made only while the output looks wrong."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trtcheck.compare import discrete, explain, tolerance
from trtcheck.compare.metric import OutputGroup
from trtcheck.compare.norms import Ruler, norms
from trtcheck.compare.tolerance import L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR, PooledFloor
from trtcheck.core import Array, Finding, OutputFact, Score, dtypes, show_shape
from trtcheck.core.errors import ConfigError
from trtcheck.core.precision import DEFAULT

_PROBES, _JUMP_PROBES = 16, 32
_SMALL = 64  # With fewer elements, a norm is mostly luck.
_TIES = "near-ties decide most of it"


class OutOfRange(Exception):
    """The case can neither pass nor fail."""


class Comparison:
    def __init__(self, group: OutputGroup, name: str) -> None:
        self.name, self.actual, self.expected = name, group.actual[name], group.expected[name]
        self.rule, self.fact = group.rules[name], group.facts.get(name, OutputFact())
        self.pooled, self.reruns = group.floors.get(name, PooledFloor()), group.reruns
        self.precision, self.roundoff = group.precision, group.reruns.variants.roundoff
        self.against, self.thorough = group.against, group.thorough
        self.score: Score | None = None

    def run(self, compare_values: Callable[[], Finding | None]) -> Finding | None:
        """`compare_values` is reached only with equal shapes and finite values."""
        if self.fact.random:
            return self._random()
        if not self.thorough and self._matches_at_once():
            return None
        # The fast reference has had faults of its own, so no failure rests on it.
        if exact := self.reruns.exact:
            self.expected = exact[self.name]
        self._require_finite_expected()
        if self.actual.shape != self.expected.shape:
            return self._other_shape()
        return (self._is_float and self._non_finite()) or compare_values()

    def screen(self) -> Finding | None:
        """What is wrong by any metric: NaN or infinity, or another shape where the data does not decide it."""
        self._require_finite_expected()
        if self.actual.shape == self.expected.shape:
            return self._non_finite() if self._is_float else None
        if not self.fact.data_dependent or self.actual.ndim != self.expected.ndim:
            return self._other_shape()
        if self.rule.non_finite:
            return None
        return explain.non_finite(self.name, self.actual, np.zeros(self.actual.shape), self.against)

    def in_any_order(self) -> Finding | None:
        return self._rows(self._row_axis())

    def in_order(self) -> Finding | None:
        if self.rule.atol is not None or self.rule.rtol is not None:
            return self._by_rule()
        finding = self._floats() if dtypes.is_float(self.expected) and not self._is_coded else self._integers()
        if finding and self.fact.data_dependent and self.fact.can_jump:
            # One row more and a later one fewer shifts all between them, at the same shape.
            probes = self.reruns.probes(self.name, 4, both_ways=True)
            axes = [axis for probe in probes for axis in _differing_axes(probe, self.expected)]
            return finding if not axes or self._rows(axes[0]) else None
        return finding

    @property
    def _is_float(self) -> bool:
        return dtypes.is_float(self.expected) or dtypes.is_float(self.actual)

    def _require_finite_expected(self) -> None:
        if self._is_float and math.isinf(norms(self.expected)[0]) and not self.rule.non_finite:
            raise OutOfRange(f"the {self.against} is not finite")

    @property
    def _is_coded(self) -> bool:
        """fp8 results of the reference itself are steps, like integers."""
        return dtypes.name_of(self.expected) == "fp8"

    def _matches_at_once(self) -> bool:
        if self.actual.shape != self.expected.shape:
            return False
        if not dtypes.is_float(self.expected):
            return bool(np.array_equal(self.actual, self.expected))
        if self.rule.atol is not None or self.rule.rtol is not None:
            return math.isfinite(norms(self.expected)[0]) and not self._by_rule()
        ruler = Ruler.of(self.expected, self.pooled.faint_axes)
        error, allowed = ruler.measure(self.actual), self._least(ruler)
        if math.isinf(ruler.size[0]) or math.isinf(error[0]):
            return False
        if self._within(ruler, error, allowed):
            return True
        rounded = None if self.fact.can_jump else self.reruns.rounded
        if not rounded or rounded[self.name].shape != self.expected.shape:
            return False
        floor = ruler.measure(rounded[self.name])
        allowed = np.maximum(allowed, ruler.weights(L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR) * floor)
        return bool(allowed[0] <= tolerance.VACUOUS * ruler.size[0]) and self._within(ruler, error, allowed)

    def _least(self, ruler: Ruler) -> Array:
        """The tolerance that holds before this case's own floor is known."""
        least = tolerance.FLOAT32_NOISE
        l2, peak = max(self.pooled.l2, least), max(self.pooled.peak, least)
        allowed: Array = ruler.size * ruler.weights(L2_FACTOR * l2, PEAK_FACTOR * peak, SLICE_FACTOR * l2)
        # Fast forms of exp, tanh and erf have an error that does not shrink with the result.
        typical = ruler.size[0] / math.sqrt(max(self.expected.size, 1))
        noise = ruler.per_element(least * self.pooled.usual, PEAK_FACTOR * self.roundoff * min(1.0, typical))
        return np.maximum(allowed, noise)

    def _within(self, ruler: Ruler, error: Array, allowed: Array) -> bool:
        size = ruler.size[0] or 1.0
        self.score = Score(float(error[0] / size), float(allowed[0] / size), float(allowed[1]))
        return bool((error <= allowed).all())

    def _non_finite(self) -> Finding | None:
        if math.isfinite(norms(self.actual, self.expected)[0]):
            return None
        finding = explain.non_finite(self.name, self.actual, self.expected, self.against)
        if finding and (rounded := self.reruns.rounded):
            other = rounded[self.name]
            if self.rule.non_finite:
                overflows = other.shape == self.expected.shape and explain.non_finite(
                    self.name, other, self.expected, ""
                )
            else:
                overflows = math.isinf(norms(other)[0]) or self.reruns.overflows(self.name)
            if overflows:
                raise OutOfRange(f"honest {self.precision.upper()} rounding overflows")
        if finding and finding.kind != "value" and self.precision == DEFAULT:
            return replace(finding, hint='If the engine was built in FP16, it may overflow: set precision = "fp16".')
        if not finding:
            self.actual, self.expected = self._finite(self.actual), self._finite(self.expected)
        return finding

    def _finite(self, array: Array) -> Array:
        """Where NaN and infinity are expected and have been matched, they count as zero."""
        return np.nan_to_num(array.astype(np.float32), nan=0, posinf=0, neginf=0) if self.rule.non_finite else array

    def _by_rule(self) -> Finding | None:
        atol, rtol = self.rule.atol or 0, self.rule.rtol or 0
        wide: Any = np.float32 if dtypes.is_float(self.expected) else np.int64
        got, wanted = self.actual.astype(wide, copy=False), self.expected.astype(wide, copy=False)
        distance, allowed = np.abs(got - wanted), atol + rtol * np.abs(wanted)
        if dtypes.is_float(self.expected):
            size = norms(self.expected)[0] or 1.0
            room = norms(np.asarray(allowed))
            self.score = Score(norms(np.asarray(distance))[0] / size, room[0] / size, room[1])
        wrong = np.asarray(~(distance <= allowed))
        if not wrong.any():
            return None
        return self._wrong(
            f"off by up to {distance.max():.2g}, allowed atol {atol:g} + rtol {rtol:g}", wrong, distance - allowed
        )

    def _wrong(self, summary: str, wrong: Array, rank: Array | None = None, hint: str = "") -> Finding:
        worst = explain.worst(self.name, self.actual, self.expected, wrong, self.against, rank)
        return Finding("value", self.name, summary, worst, hint)

    def _floats(self) -> Finding | None:
        ruler = Ruler.of(self.expected)
        error, allowed = ruler.measure(self.actual), self._least(ruler)
        if not self.thorough and self._within(ruler, error, allowed):
            return None
        jump = tolerance.jump_size(self.expected, self.roundoff) if self.fact.can_jump else math.inf
        envelope, is_measured = discrete.Envelope(self.expected, jump), bool(self.reruns.rounded)
        floor, basis = self._floor(ruler, envelope)
        allowed = np.maximum(allowed, ruler.weights(L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR) * floor)
        actual = self.actual
        if is_measured:
            actual, error, allowed = self._probed(ruler, envelope, error, allowed)
        is_vacuous = is_measured and allowed[0] > tolerance.VACUOUS * ruler.size[0]
        swamped = OutOfRange(f"honest {self.precision.upper()} rounding swamps it")
        if not self._within(ruler, error, allowed):
            if is_vacuous and (error <= 3 * allowed).all():
                raise swamped
            return self._float_finding(ruler, actual, error, allowed, basis, float(floor[0]) if is_measured else 0.0)
        if self.fact.selected and 2 * np.count_nonzero(explain.gaps(actual, self.actual) > jump) > actual.size:
            raise OutOfRange(_TIES)
        # Next to a result that cancels to nothing, an error that is small on the usual scale is no news.
        if is_vacuous and error[0] > L2_FACTOR * self.roundoff * self.pooled.usual * math.sqrt(actual.size):
            raise swamped
        return None

    def _floor(self, ruler: Ruler, envelope: discrete.Envelope) -> tuple[Array, str]:
        """This case's own, and a template for what a message calls the tolerance that comes of it."""
        if rounded := self.reruns.rounded:
            floor = self._steady_error(rounded[self.name], ruler, envelope)
            return floor, f"{{factor:g}} x {self.precision.upper()} rounding"
        if self.pooled.is_final:
            return np.zeros_like(ruler.size), "as recorded"
        usual = self.pooled.usual if self.expected.size < _SMALL else 0.0
        floor = tolerance.TABLE_ROUNDINGS * self.roundoff * np.maximum(ruler.size, ruler.per_element(usual, 0))
        return floor, f"the table for {self.precision.upper()}"

    def _steady_error(self, other: Array, ruler: Ruler, envelope: discrete.Envelope) -> Array:
        """How far another run is off, apart from its leaps, which go into the envelope."""
        if other.shape != self.expected.shape:
            return np.zeros_like(ruler.size)
        other = self._finite(other)
        if math.isinf(norms(other)[0]):
            raise OutOfRange(f"honest {self.precision.upper()} rounding overflows")
        if self.fact.can_jump:
            envelope.add(other)
            other = tolerance.without_jumps(other, self.expected, envelope.jump)
        return ruler.measure(other)

    def _probed(
        self, ruler: Ruler, envelope: discrete.Envelope, error: Array, allowed: Array
    ) -> tuple[Array, Array, Array]:
        """The output with its excused leaps undone, its error and the tolerance, once probes can change no more."""
        actual, can_jump = self.actual, self.fact.can_jump
        factors = ruler.weights(L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR)
        # An error this many times the tolerance, after this many probes, is beyond what further ones could excuse.
        gross, patience = (3, 2) if self.expected.size >= _SMALL else (20, 4)
        probes = self.reruns.probes(self.name, _JUMP_PROBES if can_jump else _PROBES, both_ways=can_jump)
        for number in itertools.count():
            is_gross = number >= patience and (error[:2] > gross * allowed[:2]).any()
            is_hopeless = is_gross and not (can_jump and envelope.unstable.any())
            if (error <= allowed).all() or is_hopeless or (probe := next(probes, None)) is None:
                break
            if math.isfinite(norms(self._finite(probe))[0]):
                allowed = np.maximum(allowed, factors / L2_FACTOR * self._steady_error(probe, ruler, envelope))
            if can_jump:
                actual = np.where(envelope.excuses(self.actual, self.fact.selected), self.expected, self.actual)
                error = ruler.measure(actual)
        return actual, error, allowed

    def _float_finding(
        self, ruler: Ruler, actual: Array, error: Array, allowed: Array, basis: str, floor: float
    ) -> Finding:
        distance = explain.gaps(actual, self.expected)
        component = int(np.argmax(error > allowed))
        line = allowed[1] if error[1] > allowed[1] else allowed[0] / math.sqrt(distance.size)
        size = ruler.size[component]
        if component == 0 and size:
            basis = basis.format(factor=L2_FACTOR)
            summary = f"relative error {error[0] / size:.1e}, allowed {allowed[0] / size:.1e} ({basis})"
        elif component <= 1:
            summary = f"off by up to {error[1]:.1e}, allowed {allowed[1]:.1e} ({basis.format(factor=PEAK_FACTOR)})"
        else:
            axis, index = ruler.place(component)
            summary = (
                f"relative error {error[component] / size:.1e} at index {index} of axis {axis}, "
                f"where values are small; allowed {allowed[component] / size:.1e}"
            )
            distance *= (np.arange(distance.shape[axis]) == index).reshape(-1, *[1] * (distance.ndim - axis - 1))
            line = allowed[component] / math.sqrt(distance.size / distance.shape[axis])
        hint = explain.lower_precision(actual, self.expected, floor, self.roundoff, L2_FACTOR)
        return self._wrong(summary, np.asarray(distance >= min(line, distance.max())), distance, hint)

    def _integers(self) -> Finding | None:
        actual, expected = (
            array.astype(np.float32) if self._is_coded else array for array in (self.actual, self.expected)
        )
        wrong = np.asarray(actual != expected)
        summary = "differs, and has to be exact"
        ranking, exact = self.fact.ranking, self.reruns.exact
        if wrong.any() and ranking and exact:
            scores = exact[ranking.scores]
            margin, rounded = 0.0, self.reruns.rounded or exact
            if dtypes.is_float(scores) and rounded[ranking.scores].shape == scores.shape:
                floor = discrete.ranking_floor(scores, rounded[ranking.scores], expected, ranking, self.roundoff)
                margin = PEAK_FACTOR * floor
            wrong = discrete.misranked(actual, expected, scores.astype(np.float64), ranking, margin)
            summary = f"picks an index twice, or one whose score is over {margin:.1e} from the right one's"
        elif wrong.any() and self.fact.can_jump and self.reruns.rounded:
            envelope, differing = discrete.Envelope(expected, 0), wrong
            summary = "differs where no value is near a tie or a threshold"
            for number, probe in enumerate(self.reruns.leaps(self.name, _JUMP_PROBES)):
                if probe.shape == expected.shape:
                    envelope.add(probe.astype(expected.dtype))
                wrong = np.asarray(differing & ~envelope.excuses(actual, self.fact.selected))
                if not wrong.any() or (number >= 8 and not envelope.unstable.any()):
                    break
            if not wrong.any() and self.fact.selected and 2 * np.count_nonzero(differing) > differing.size:
                raise OutOfRange(_TIES)
        return self._wrong(summary, wrong) if wrong.any() else None

    def _other_shape(self) -> Finding | None:
        summary = f"shape {show_shape(self.actual.shape)}, {self.against} {show_shape(self.expected.shape)}"
        finding = Finding("shape", self.name, summary)
        axes = _differing_axes(self.actual, self.expected)
        if len(axes) != 1 or not (self.fact.data_dependent and self.fact.can_jump):
            return finding
        axis, lengths = axes[0], [self.expected.shape[axes[0]]]
        for number, probe in enumerate(self.reruns.leaps(self.name, _JUMP_PROBES)):
            lengths.append(probe.shape[axis])
            if min(lengths) <= self.actual.shape[axis] <= max(lengths):
                return self._rows(axis)
            if number >= 8 and len(set(lengths)) == 1:
                break
        return finding

    def _row_axis(self) -> int:
        axis, rank = self.rule.axis, self.expected.ndim
        if not rank or (axis is not None and not -rank <= axis < rank):
            raise ConfigError(f"The output {self.name!r} has {rank} axes, so it has no rows there. Correct its `axis`.")
        return max(rank - 2, 0) if axis is None else axis % rank

    def _rows(self, axis: int) -> Finding | None:
        """Match rows in any order. As many may lack a partner as do under stronger rounding."""
        got, wanted = discrete.as_rows(self.actual, axis), discrete.as_rows(self.expected, axis)
        atol = np.full(wanted.shape[2], self.rule.atol or 0.0)
        if self.rule.atol is None and self.rule.rtol is None and dtypes.is_float(self.expected):
            sizes = np.abs(wanted).max(axis=(0, 1), initial=0)
            whole = max(float(sizes.max(initial=0)), self.pooled.usual)
            scale = np.maximum(sizes, min(whole, 1.0)) if wanted.shape[1] >= 8 else np.full_like(sizes, whole)
            floor = (
                max(self.pooled.peak, self.roundoff) if self.pooled.peak else tolerance.TABLE_ROUNDINGS * self.roundoff
            )
            atol = PEAK_FACTOR * floor * scale
        extra, missing = discrete.unmatched(got, wanted, atol, self.rule.rtol or 0)
        slack = np.zeros(2)
        for probe in self.reruns.leaps(self.name, _JUMP_PROBES if self.fact.can_jump else 0):
            if extra <= slack[0] and missing <= slack[1]:
                break
            if set(_differing_axes(probe, self.expected)) <= {axis}:
                slack = np.maximum(
                    slack, discrete.unmatched(discrete.as_rows(probe, axis), wanted, atol, self.rule.rtol or 0)
                )
        total = wanted.shape[0] * wanted.shape[1]
        if extra <= slack[0] and missing <= slack[1]:
            self.score = None
            if 2 * max(extra, missing) > max(total, 2):
                raise OutOfRange(_TIES)
            return None
        summary = f"in any order, {missing} of the {self.against}'s {total} rows are missing and {extra} are extra"
        return Finding("value", self.name, summary)

    def _random(self) -> Finding | None:
        """What holds for every draw: the rank, sizes that do not vary, finite values, the magnitude."""
        draws = [self.expected, *self.reruns.draws(self.name, 3)]
        if any(math.isinf(norms(draw)[0]) for draw in draws):
            raise OutOfRange(f"the {self.against} is not finite")
        fixed = not self.fact.data_dependent
        if self.actual.ndim != self.expected.ndim or (fixed and self.actual.shape != self.expected.shape):
            return self._other_shape()
        if math.isinf(norms(self.actual)[0]):
            if self.reruns.overflows(self.name):
                raise OutOfRange(f"honest {self.precision.upper()} rounding overflows")
            return explain.non_finite(self.name, self.actual, np.zeros(self.actual.shape), self.against)
        if min(draw.size for draw in (*draws, self.actual)) < 4 * _SMALL:
            return None
        level, *levels = (norms(draw)[0] / math.sqrt(draw.size) for draw in (self.actual, *draws))
        low, high = min(levels), max(levels)
        # The more the draws differ among themselves, the less they say about the next one.
        room = 4 * (high / low) ** 4 if low else math.inf
        if fixed and not (low / room <= level <= high * room or high == 0):
            summary = f"root mean square {level:.2g}; the {self.against}'s random draws have {low:.2g} to {high:.2g}"
            return Finding("value", self.name, summary)
        return None


def _differing_axes(first: Array, second: Array) -> list[int]:
    if first.ndim != second.ndim:
        return []
    return [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
