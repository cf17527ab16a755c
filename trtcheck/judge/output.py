"""One output of one call, with all that its verdict depends on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trtcheck.config.settings import OutputRule
from trtcheck.core import Array, Finding, OutputFact, Score, dtypes, is_equal, norms, show_shape
from trtcheck.core.facts import SURELY_FILL
from trtcheck.judge import explain
from trtcheck.judge.ruler import L2, Ruler
from trtcheck.judge.tolerance import FLOAT32_NOISE, Reruns, Usual, Variants

# Converters to float16 clamp a mask's constant to -1e4 or to -65504, and engines let it become -inf.
_CLAMPED = 9.9e3
_BEYOND_FLOAT16 = 6e4


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    actual: Array
    expected: Array
    rule: OutputRule
    fact: OutputFact
    usual: Usual
    reruns: Reruns
    max_tolerance: float
    against: str
    """This is what messages call the expected outputs."""
    is_exact: bool = False
    """`expected` comes from the exact run. Only then is it worth probing for a reason to excuse an error."""

    @property
    def variants(self) -> Variants:
        return self.reruns.variants

    @property
    def roundoff(self) -> float:
        return self.variants.roundoff

    @property
    def is_float(self) -> bool:
        """fp8 results of the reference itself are steps, like integers."""
        return dtypes.is_float(self.expected) and dtypes.name_of(self.expected) != "fp8"

    @property
    def is_unordered(self) -> bool:
        return self.rule.compare == "unordered"

    @property
    def has_expected_shape(self) -> bool:
        return bool(self.actual.shape == self.expected.shape)

    @property
    def has_finite_reference(self) -> bool:
        return not dtypes.is_float(self.expected) or math.isfinite(self.ruler.size[L2])

    @property
    def is_median(self) -> bool:
        return self.variants.is_noisy and self.name in self.reruns.medians

    @cached_property
    def truth(self) -> Array:
        return self.comparable(self.expected)

    @cached_property
    def result(self) -> Array:
        return self.comparable(self.actual)

    @cached_property
    def ruler(self) -> Ruler:
        return Ruler.of(self.truth, self.usual.small_axes, self.fact.fills, small=bool(self.usual.small))

    @cached_property
    def error(self) -> Array:
        """Gives the ruler's measure of the result, which must have the expected shape."""
        return self.ruler.measure(self.result)

    @cached_property
    def scale(self) -> float:
        """Gives how much the output varies, as an L2 norm: on this case or on the ordinary ones, whichever is more."""
        values = self.ruler.values
        size = float(self.ruler.size[L2])
        if self.rule.spread:
            return self.rule.spread * math.sqrt(values.size or 1)
        own = norms(values, np.broadcast_to(np.float32(self.usual.mean), values.shape))[0]
        varying = max(own, self.usual.spread * math.sqrt(values.size))
        # A constant has only its size, and a tensor of zeros not even that.
        return varying if varying > 20 * FLOAT32_NOISE * size else size or 1.0

    @property
    def cap(self) -> float:
        """Gives the largest error that is of any use, as an L2 norm. Of noisy cases, only the median has a cap."""
        if self.usual.is_recorded or (self.variants.is_noisy and not self.is_median):
            return math.inf
        return self.max_tolerance * self.scale

    def score(self, error: float, allowed: float, allowed_peak: float) -> Score:
        size = float(self.ruler.size[L2]) or 1.0
        spread = self.scale / math.sqrt(self.ruler.values.size or 1)
        return Score(float(error) / size, float(allowed) / size, float(allowed_peak), size / self.scale, spread)

    def unless_it_repeats(self) -> "Output":
        """A random output is like any other on inputs that turn its noise off."""
        draws = list(self.reruns.draws(self.name, 2)) if self.fact.random else []
        if len(draws) < 2 or not is_equal(*draws):
            return self
        usual = replace(self.usual, l2=0, peak=0)  # Its floor has the noise in it.
        return replace(self, fact=replace(self.fact, random=False), usual=usual)

    def against_exact(self) -> "Output":
        """The fast reference has had faults of its own, so no failure rests on it."""
        if exact := self.reruns.exact:
            return replace(self, expected=exact[self.name], usual=replace(self.usual, small_axes=None), is_exact=True)
        return self

    def comparable(self, other: Array) -> Array:
        """Gives a result with zeros where it has a NaN or an infinity that is meant."""
        if not self._may_be_infinite or other.shape != self.expected.shape or not self.is_float:
            return other
        got = self._unclamped(other)
        is_meant = np.isinf(got) & (got == self.expected)
        if self.rule.non_finite:
            is_meant |= np.isnan(got) & np.isnan(self.expected)
        return np.where(is_meant, 0, got)

    def non_finite(self) -> Finding | None:
        """Finds NaN or infinity where none is expected, or the other way round."""
        if not dtypes.is_float(self.actual):
            return None
        if not self.has_expected_shape:
            wanted = np.zeros_like(self.actual)
            return None if self._may_be_infinite else explain.non_finite(self.name, self.actual, wanted, self.against)
        # The error has to be measured anyway, which spares a large output another pass.
        if not self._may_be_infinite and self.is_float and np.isfinite(self.error).all():
            return None
        return explain.non_finite(self.name, self._unclamped(self.actual), self.expected, self.against)

    @property
    def _may_be_infinite(self) -> bool:
        return self.rule.non_finite or self._has_huge_fill

    @property
    def _has_huge_fill(self) -> bool:
        return max(self.fact.fills, default=0) >= _BEYOND_FLOAT16 / 2

    def _unclamped(self, other: Array) -> Array:
        """Puts back the fills that float16 cannot hold."""
        got, wanted = other.astype(np.float32), self.expected.astype(np.float32)
        if not self._has_huge_fill or self.variants.precision.floats != "fp16":
            return got
        is_low = (wanted <= -_BEYOND_FLOAT16) & (got <= -_CLAMPED)
        is_high = (wanted >= SURELY_FILL) & (got >= _CLAMPED)
        return np.where(is_low | is_high, wanted, got)

    def wrong_shape(self) -> Finding:
        shapes = f"shape {show_shape(self.actual.shape)}, {self.against} {show_shape(self.expected.shape)}"
        return Finding("shape", self.name, shapes)

    def wrong(self, summary: str, where: Array, rank: Array | None = None, kind: str = "value") -> Finding:
        worst = explain.worst(self.name, self.actual, self.expected, where, self.against, rank)
        return Finding(kind, self.name, summary, worst)
