"""One output of one call, with all that its verdict depends on."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from trtcheck.config.settings import OutputRule
from trtcheck.core import Array, Finding, OutputFact, Score, dtypes, show_shape
from trtcheck.core.arrays import is_equal, norms
from trtcheck.core.facts import SURELY_FILL
from trtcheck.judge import explain
from trtcheck.judge.ruler import L2, Ruler
from trtcheck.judge.tolerance import FLOAT32_NOISE, Reruns, Usual

# Converters to float16 clamp a mask's constant to -1e4 or to -65504, and engines let it become -inf.
_CLAMPED, _BEYOND_FLOAT16 = 9.9e3, 6e4


@dataclass(frozen=True, kw_only=True)
class Output:
    name: str
    actual: Array
    expected: Array
    rule: OutputRule
    fact: OutputFact
    usual: Usual
    max_tolerance: float
    reruns: Reruns
    against: str
    """What messages call the expected outputs."""

    @property
    def roundoff(self) -> float:
        return self.reruns.variants.roundoff

    @property
    def is_float(self) -> bool:
        """fp8 results of the reference itself are steps, like integers."""
        return dtypes.is_float(self.expected) and dtypes.name_of(self.expected) != "fp8"

    @functools.cached_property
    def truth(self) -> Array:
        """The expected values, with zeros where NaN or infinity is meant."""
        return self.comparable(self.expected)

    @functools.cached_property
    def ruler(self) -> Ruler:
        return Ruler.of(self.truth, self.usual.small_axes, self.fact.fills, small=bool(self.usual.small))

    @functools.cached_property
    def scale(self) -> float:
        """How much the output varies, as an L2 norm: on this case or on the ordinary ones, whichever is more."""
        values, size = self.ruler.values, float(self.ruler.size[L2])
        if self.rule.spread:
            return self.rule.spread * math.sqrt(max(values.size, 1))
        own = norms(values, np.broadcast_to(np.float32(self.usual.mean), values.shape))[0]
        varying = max(own, self.usual.spread * math.sqrt(values.size))
        # A constant has only its size, and a tensor of zeros not even that.
        return varying if varying > 20 * FLOAT32_NOISE * size else size or 1.0

    @property
    def is_median(self) -> bool:
        return self.reruns.variants.is_noisy and self.name in self.reruns.medians

    @property
    def cap(self) -> float:
        """The largest error that is of any use, as an L2 norm."""
        is_exempt = self.usual.is_recorded or (self.reruns.variants.is_noisy and not self.is_median)
        return math.inf if is_exempt else self.max_tolerance * self.scale

    def score(self, error: float, allowed: float, allowed_peak: float) -> Score:
        size = float(self.ruler.size[L2]) or 1.0
        spread = self.scale / math.sqrt(max(self.ruler.values.size, 1))
        return Score(float(error) / size, float(allowed) / size, float(allowed_peak), size / self.scale, spread)

    def unless_it_repeats(self) -> Output:
        """A random output is as any other on inputs that turn its noise off."""
        draws = list(self.reruns.draws(self.name, 2)) if self.fact.random else []
        if len(draws) < 2 or not is_equal(*draws):
            return self
        usual = replace(self.usual, l2=0, peak=0)  # Its floor has the noise in it.
        return replace(self, fact=replace(self.fact, random=False), usual=usual)

    @functools.cached_property
    def error(self) -> Array:
        """The ruler's measure of the actual output, which must have the expected shape."""
        return self.ruler.measure(self.comparable(self.actual))

    @property
    def has_finite_reference(self) -> bool:
        return not dtypes.is_float(self.expected) or math.isfinite(self.ruler.size[L2])

    def against_exact(self) -> Output:
        """The fast reference has had faults of its own, so no failure rests on it."""
        if not (exact := self.reruns.exact):
            return self
        usual = replace(self.usual, small_axes=None)
        return replace(self, expected=exact[self.name], usual=usual)

    def comparable(self, other: Array) -> Array:
        """Another result, with zeros where it has a NaN or an infinity that is meant."""
        if not self._may_be_infinite or other.shape != self.expected.shape or not self.is_float:
            return other
        got = self._unclamped(other)
        meant = (np.isinf(got) & (got == self.expected)) | (
            np.isnan(got) & np.isnan(self.expected) & self.rule.non_finite
        )
        return np.where(meant, np.float32(0), got)

    def non_finite(self) -> Finding | None:
        """NaN or infinity where none is expected, or the other way round."""
        may_be_meant = self._may_be_infinite
        if not dtypes.is_float(self.actual) or (not may_be_meant and self._is_finite):
            return None
        if self.actual.shape == self.expected.shape:
            return explain.non_finite(self.name, self._unclamped(self.actual), self.expected, self.against)
        if may_be_meant:
            return None
        return explain.non_finite(self.name, self.actual, np.zeros(self.actual.shape), self.against)

    @property
    def _is_finite(self) -> bool:
        """The error has to be measured anyway, and tells it without another pass over a large output."""
        has_error = self.is_float and self.actual.shape == self.expected.shape
        return (has_error and bool(np.isfinite(self.error).all())) or math.isfinite(norms(self.actual)[0])

    @property
    def _may_be_infinite(self) -> bool:
        return self.rule.non_finite or self._has_huge_fill

    @property
    def _has_huge_fill(self) -> bool:
        return max(self.fact.fills, default=0) >= _BEYOND_FLOAT16 / 2

    def _unclamped(self, other: Array) -> Array:
        """With the fills that float16 cannot hold put back."""
        got, wanted = other.astype(np.float32), self.expected.astype(np.float32)
        if not self._has_huge_fill or self.reruns.variants.precision.floats != "fp16":
            return got
        beyond = np.abs(wanted) >= np.where(wanted < 0, _BEYOND_FLOAT16, SURELY_FILL)
        return np.where(beyond & (np.where(wanted < 0, -got, got) >= _CLAMPED), wanted, got)

    def wrong_shape(self) -> Finding:
        shapes = f"shape {show_shape(self.actual.shape)}, {self.against} {show_shape(self.expected.shape)}"
        return Finding("shape", self.name, shapes)

    def wrong(self, summary: str, where: Array, rank: Array | None = None, kind: str = "value") -> Finding:
        worst = explain.worst(self.name, self.actual, self.expected, where, self.against, rank)
        return Finding(kind, self.name, summary, worst)
