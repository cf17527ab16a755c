"""The constants of the tolerance, and the floor that is pooled over a profile's cases."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trtcheck.compare.explain import gaps
from trtcheck.compare.norms import Ruler, norms
from trtcheck.core.dtypes import Array, Tensors

# How many times the floor an engine may be off: in the L2 norm, at one element, in one faint slice.
L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR = 6.0, 10.0, 40.0
# With no graph to round, the floor is taken as this many roundings.
TABLE_ROUNDINGS = 4.0
# What float32 itself does to any result, relative to the output's usual size.
FLOAT32_NOISE = 2.0**-21
# A tolerance over this share of the result would let nearly anything pass.
VACUOUS = 0.5


class Opinions(Protocol):
    """Further runs of the reference on one case. None means that there is no such run."""

    def exact(self) -> Tensors | None:
        """On the CPU, with no optimization."""

    def rounded(self) -> Tensors | None:
        """With weights and results rounded to the engine's precision."""

    def probe(self, salt: int, gain: float, headroom: float = 1.0) -> Tensors | None:
        """With rounding errors `gain` times as large, and overflow `headroom` times as early."""


class Evidence:
    """Asks for each opinion once, and only when a verdict needs it."""

    def __init__(self, opinions: Opinions | None) -> None:
        self.opinions = opinions
        self._answers: dict[object, Tensors | None] = {}

    def exact(self) -> Tensors | None:
        if self.opinions and "exact" not in self._answers:
            self._answers["exact"] = self.opinions.exact()
        return self._answers.get("exact")

    def rounded(self) -> Tensors | None:
        if self.opinions and "rounded" not in self._answers:
            self._answers["rounded"] = self.opinions.rounded()
        return self._answers.get("rounded")

    def probes(self, name: str, count: int, both_ways: bool) -> Iterator[Array]:
        """`both_ways` pairs each probe with its opposite, so that one of the two crosses a near threshold."""
        for number in range(count if self.opinions else 0):
            assert self.opinions
            salt, sign = (number // 2, (-1) ** number) if both_ways else (number, 1)
            if (outputs := self.opinions.probe(salt, sign * L2_FACTOR)) is not None:
                yield outputs[name]

    def leaps(self, name: str, count: int) -> Iterator[Array]:
        """The rounded run, then probes. A count sums many ties, and no probe need tip them as plain rounding does."""
        if count and (rounded := self.rounded()):
            yield rounded[name]
        yield from self.probes(name, count, both_ways=True)

    def overflows(self, name: str) -> bool:
        """Whether a slightly different order of operations could overflow."""
        outputs = self.opinions.probe(0, 1.0, headroom=2.0) if self.opinions else None
        return outputs is not None and math.isinf(norms(outputs[name])[0])


@dataclass(frozen=True)
class Pooled:
    """An output's floor on ordinary inputs, relative to its size. One case's own floor can be luck."""

    l2: float = 0.0
    peak: float = 0.0
    usual: float = 0.0
    """The root mean square of an element."""
    faint_axes: frozenset[int] | None = None
    is_final: bool = False
    """It was measured for this very case, so the table has nothing to add."""


def jump_size(expected: Array, roundoff: float) -> float:
    """A change larger than this comes from a decision that fell the other way, not from rounding."""
    return min(64 * roundoff, 0.04) * norms(expected)[1]


def without_jumps(other: Array, expected: Array, jump: float) -> Array:
    return np.where(gaps(other, expected) > jump, expected, other)


def pool(runs: Sequence[tuple[Array, Array]], roundoff: float, can_jump: bool) -> Pooled:
    """From pairs of an exact and a rounded result."""
    sizes, floors, usual = np.zeros(2), np.zeros(2), []
    faint: set[int] = set()
    for exact, rounded in runs:
        ruler = Ruler.of(exact)
        if exact.shape != rounded.shape or not 0 < ruler.size[0] < math.inf:
            continue
        faint |= {axis for axis, _ in ruler.slices}
        usual.append(ruler.size[0] / math.sqrt(exact.size))
        floor = norms(without_jumps(rounded, exact, jump_size(exact, roundoff)) if can_jump else rounded, exact)
        if math.isfinite(floor[0]):
            sizes, floors = sizes + ruler.size[:2], floors + floor
    if not usual:
        return Pooled()
    l2, peak = floors / sizes if sizes.all() and L2_FACTOR * floors[0] < VACUOUS * sizes[0] else (0.0, 0.0)
    return Pooled(float(l2), float(peak), statistics.median(usual), frozenset(faint))
