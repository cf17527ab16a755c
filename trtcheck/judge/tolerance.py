"""What a tolerance is made from: its constants, a profile's pooled floor, and further runs of the reference."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.core import Array, OutputFact, Standing, Tensors, Variants
from trtcheck.judge.explain import gaps
from trtcheck.judge.norms import L2, PEAK, THREADS, Ruler, is_equal, norms
from trtcheck.judge.padding import Padding

# How many times the floor an engine may be off: in the L2 norm, at one element, in one faint slice.
L2_FACTOR, PEAK_FACTOR, SLICE_FACTOR = 6.0, 10.0, 40.0
# With no graph to round, the floor is taken as this many roundings.
TABLE_ROUNDINGS = 4.0
# What float32 itself does to any result, relative to the output's usual size.
FLOAT32_NOISE = 2.0**-21
# A tolerance over this share of the result would let nearly anything pass.
VACUOUS = 0.5
# How many probes an output gets at most, and how many before a gross error is taken for what it is.
PROBES, FEW_PROBES = 32, 8
_WORTH_KEEPING = 16 << 20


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


def jump_size(peak: float, roundoff: float) -> float:
    """A change larger than this comes from a decision that fell the other way, not from rounding."""
    return min(64 * roundoff, 0.04) * peak


def without_jumps(other: Array, expected: Array, jump: float) -> Array:
    return np.where(gaps(other, expected) > jump, expected, other)


def share_of_floor(variants: Variants, size: int) -> float:
    """How much of the floor the factors multiply.

    In a quantized graph one code that flips makes others flip, until the error has the size of the quantization's
    own, however small the rounding that began it. An engine's error is then like the floor and not several times it:
    twice the floor is allowed, and more for a few elements, whose norm is luck.
    """
    return (2 + 4 / math.sqrt(max(size, 1))) / L2_FACTOR if variants.is_quantized else 1.0


def pool(runs: Sequence[tuple[Array, Array]], variants: Variants, fact: OutputFact) -> PooledFloor:
    """From pairs of an exact and a rounded result."""
    sizes, floors, usual = np.zeros(2), np.zeros(2), []
    faint: set[int] = set()
    for exact, rounded in runs:
        ruler = Ruler.of(exact, fill=fact.fill)
        if exact.shape != rounded.shape or not 0 < ruler.size[L2] < math.inf:
            continue
        faint |= {axis for axis, _ in ruler.slices}
        usual.append(ruler.size[L2] / math.sqrt(exact.size))
        steady = (
            without_jumps(rounded, exact, jump_size(ruler.size[PEAK], variants.roundoff)) if fact.can_jump else rounded
        )
        floor = np.array(norms(ruler.without_fills(steady), ruler.expected))
        if math.isfinite(floor[L2]):
            sizes, floors = sizes + ruler.size[:2], floors + floor
    if not usual:
        return PooledFloor()
    l2, peak = floors / sizes if sizes.all() and L2_FACTOR * floors[L2] < VACUOUS * sizes[L2] else (0.0, 0.0)
    return PooledFloor(float(l2), float(peak), statistics.median(usual), frozenset(faint))


class Reruns:
    """Of the reference on one case. Each is made only when a verdict needs it."""

    def __init__(
        self,
        variants: Variants,
        inputs: Tensors,
        standing: Standing = "ordinary",
        padding: Padding | None = None,
    ) -> None:
        self.padding = padding or Padding({}, inputs)
        self.variants, self._inputs, self.standing = variants, inputs, standing
        # Where a case counts come what may, an overflow must not widen its tolerance.
        self._overflow = standing == "extreme"
        self._probes: dict[int, Tensors | None] = {}
        self.probe_errors: dict[tuple[str, int], Array] = {}
        """By output and probe, where only the size of its error matters."""

    @functools.cached_property
    def exact(self) -> Tensors | None:
        return self._blanked(self.variants.exact(self._inputs))

    @functools.cached_property
    def rounded(self) -> Tensors | None:
        return self._blanked(self.variants.rounded(self._inputs, overflow=self._overflow))

    @functools.cached_property
    def as_extreme(self) -> "Reruns":
        return Reruns(self.variants, self._inputs, "extreme", self.padding)

    @functools.cached_property
    def _unbounded(self) -> Tensors | None:
        return self._blanked(self.variants.rounded(self._inputs)) if self.variants.precision.floats == "fp16" else None

    def overflow_changes(self, name: str) -> bool:
        """A choice among NaN is a number like any other, so only a run that does not overflow shows it."""
        return bool(self.rounded and self._unbounded and not is_equal(self.rounded[name], self._unbounded[name]))

    def draws(self, name: str, count: int) -> list[Array]:
        """Of an output that is random."""
        return [outputs[name] for _ in range(count) if (outputs := self._blanked(self.variants.exact(self._inputs)))]

    def probe(self, number: int) -> Tensors | None:
        """They come in opposite pairs, so that one of the two crosses a near threshold."""
        if number in self._probes:
            return self._probes[number]
        gain = (-1) ** number * L2_FACTOR
        outputs = self._blanked(self.variants.probe(self._inputs, salt=number // 2, gain=gain, overflow=self._overflow))
        if not outputs or sum(value.nbytes for value in outputs.values()) <= _WORTH_KEEPING:
            self._probes[number] = outputs
        return outputs

    def make_probes(self) -> None:
        """All at once, where they will be needed and each takes one core."""
        if self.variants.is_quick and self.probe(0) and 0 in self._probes:
            list(THREADS.map(self.probe, range(2, PROBES, 2)))

    def probes(self, name: str, count: int) -> Iterator[Array]:
        return (outputs[name] for number in range(count) if (outputs := self.probe(number)))

    def leaps(self, name: str, count: int) -> Iterator[Array]:
        """The rounded run, then probes. A count sums many ties, and no probe need tip them as plain rounding does."""
        if count and self.rounded:
            yield self.rounded[name]
        yield from self.probes(name, count)

    def _blanked(self, outputs: Tensors | None) -> Tensors | None:
        return outputs and self.padding.blanked(outputs)
