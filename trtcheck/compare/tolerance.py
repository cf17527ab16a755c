"""What a tolerance is made from: its constants, a profile's pooled floor, and further runs of the reference."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.compare.explain import gaps
from trtcheck.compare.norms import Ruler, norms
from trtcheck.core import Array, Tensors, Variants

# How many times the floor an engine may be off: in the L2 norm, at one element, in one faint slice.
L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR = 6.0, 10.0, 40.0
# With no graph to round, the floor is taken as this many roundings.
TABLE_ROUNDINGS = 4.0
# What float32 itself does to any result, relative to the output's usual size.
FLOAT32_NOISE = 2.0**-21
# A tolerance over this share of the result would let nearly anything pass.
VACUOUS = 0.5


@dataclass(frozen=True)
class PooledFloor:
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


def pool(runs: Sequence[tuple[Array, Array]], roundoff: float, can_jump: bool) -> PooledFloor:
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
        return PooledFloor()
    l2, peak = floors / sizes if sizes.all() and L2_FACTOR * floors[0] < VACUOUS * sizes[0] else (0.0, 0.0)
    return PooledFloor(float(l2), float(peak), statistics.median(usual), frozenset(faint))


@dataclass
class Reruns:
    """Of the reference on one case. Each is made only when a verdict needs it."""

    variants: Variants
    inputs: Tensors

    @functools.cached_property
    def exact(self) -> Tensors | None:
        return self.variants.exact(self.inputs)

    @functools.cached_property
    def rounded(self) -> Tensors | None:
        return self.variants.rounded(self.inputs)

    def draws(self, name: str, count: int) -> list[Array]:
        """Of an output that is random."""
        return [outputs[name] for _ in range(count) if (outputs := self.variants.exact(self.inputs))]

    def probes(self, name: str, count: int, *, both_ways: bool) -> Iterator[Array]:
        """`both_ways` pairs each probe with its opposite, so that one of the two crosses a near threshold."""
        for number in range(count):
            salt, sign = (number // 2, (-1) ** number) if both_ways else (number, 1)
            if (outputs := self.variants.probe(self.inputs, salt=salt, gain=sign * L2_FACTOR)) is not None:
                yield outputs[name]

    def leaps(self, name: str, count: int) -> Iterator[Array]:
        """The rounded run, then probes. A count sums many ties, and no probe need tip them as plain rounding does."""
        if count and self.rounded:
            yield self.rounded[name]
        yield from self.probes(name, count, both_ways=True)

    def overflows(self, name: str) -> bool:
        """Whether a slightly different order of operations could overflow."""
        outputs = self.variants.probe(self.inputs, salt=0, gain=1.0, headroom=2.0)
        return outputs is not None and math.isinf(norms(outputs[name])[0])
