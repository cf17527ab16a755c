"""What a tolerance is made from: factors, caps, what is usual for an output, and further runs of the reference."""

import functools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtcheck.core import QUANTIZED, ROUNDOFF, Array, Category, EnginePrecision, OutputFact, Tensors
from trtcheck.core.arrays import THREADS, is_equal
from trtcheck.judge.explain import gaps
from trtcheck.judge.padding import Padding
from trtcheck.judge.ruler import FILLS, L2, PEAK, SMALL, Ruler


class Variants:
    """The reference computed in other ways. Each gives None where it cannot be, as all do with no graph."""

    imitates_quantization = False
    """It quantizes activations as the engine does, although the reference does not."""
    is_quantized = False
    """The reference quantizes activations itself."""
    is_quick = False
    """One core runs the reference in milliseconds. It is known after the first `exact`."""
    tells_overflow = True
    """Its rounded run shows which extreme values the engine's precision cannot take."""
    problem = ""
    """Why one of them could not be made."""

    def __init__(self, precision: EnginePrecision) -> None:
        self.precision = precision
        self.rounds_to = precision.floats if precision.shown.has_weights_alone_quantized else precision.name
        self.roundoff = ROUNDOFF[self.rounds_to]

    @property
    def is_noisy(self) -> bool:
        """Whether quantization is part of the floor, which makes single cases a matter of luck."""
        return self.is_quantized or self.rounds_to in QUANTIZED

    def exact(self, inputs: Tensors) -> Tensors | None:
        """On the CPU, with no optimization."""
        return None

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        """With each node rounded as the engine's is. Without `overflow`, what float16 cannot hold stays as it is."""
        return None

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        """With rounding errors `gain` times as large."""
        return None

    def undefined_places(self, inputs: Tensors) -> Tensors | None:
        """By output, true where it depends on a query that has nothing to attend to."""
        return None


# How many times the floor an engine may be off: in the L2 norm, at one element, in one small part.
L2_FACTOR, PEAK_FACTOR, PART_FACTOR = 6.0, 10.0, 40.0
# The defaults of max_tolerance. benchmarks/trained.py has honest models against them.
CAP, BF16_CAP, QUANTIZED_CAP = 0.05, 0.25, 0.5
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
class Usual:
    """What an output is like on a profile's ordinary cases. One case's own floor can be luck."""

    l2: float = 0.0
    """The floor, relative to the output's size. So are `peak` and `small`."""
    peak: float = 0.0
    small: float = 0.0
    """Set only if it is so far under `l2` that the small values need a tolerance of their own."""
    rms: float = 0.0
    mean: float = 0.0
    spread: float = 0.0
    small_axes: frozenset[int] | None = None
    whole: tuple[tuple[int, Array], ...] = field(default=(), compare=False)
    """Axes, each with the indices at which the output holds whole numbers. An axis of -1 stands for all of it."""
    is_recorded: bool = False
    """It is the tolerance of this very case, so neither the table nor the cap has a say."""


def default_cap(variants: Variants) -> float:
    if variants.is_noisy:
        return QUANTIZED_CAP
    return BF16_CAP if variants.rounds_to == "bf16" else CAP


def quantized_factor(size: int) -> float:
    """One code that flips makes others flip, until the error has the size of the quantization's own.

    An engine's error is then like the floor and not several times it. A few elements get more: their norm is luck.
    """
    return 2 + 4 / math.sqrt(max(size, 1))


def jump_size(peak: float, roundoff: float) -> float:
    """A change larger than this comes from a decision that fell the other way, not from rounding."""
    return min(64 * roundoff, 0.04) * peak


def without_jumps(other: Array, expected: Array, jump: float) -> Array:
    return np.where(gaps(other, expected) > jump, expected, other)


def pool(runs: Sequence[tuple[Array, Array | None]], variants: Variants, fact: OutputFact) -> Usual:
    """From pairs of an exact result and, if there is a graph, a rounded one."""
    pairs = [(Ruler.of(exact, None, fact.fills, small=True), rounded) for exact, rounded in runs]
    pairs = [(ruler, rounded) for ruler, rounded in pairs if ruler.values.size and ruler.size[L2] < math.inf]
    if not pairs:
        return Usual()
    sizes, floors = np.zeros(SMALL + 1), np.zeros(SMALL + 1)
    for ruler, rounded in pairs:
        if rounded is not None and rounded.shape == ruler.expected.shape:
            jump = jump_size(ruler.size[PEAK], variants.roundoff) if fact.can_jump else math.inf
            floor = ruler.measure(without_jumps(ruler.without_fills(rounded), ruler.expected, jump))
            floor[FILLS] = 0
            if math.isfinite(floor[L2]):
                floors += floor[: SMALL + 1]
                sizes += [*ruler.size[:SMALL], ruler.per_element(0, ruler.rms)[SMALL]]
    l2, peak, _, small = np.divide(floors, sizes, out=np.zeros_like(sizes), where=sizes > 0).tolist()
    values = [ruler.values for ruler, _ in pairs]
    means = [float(part.mean(dtype=np.float64)) for part in values]
    variance = statistics.pvariance(means) + statistics.fmean(float(part.var(dtype=np.float64)) for part in values)
    return Usual(
        l2=l2,
        peak=peak,
        small=max(small, FLOAT32_NOISE) if sizes[SMALL] and PART_FACTOR * small < L2_FACTOR * l2 else 0.0,
        rms=statistics.median([ruler.rms for ruler, _ in pairs if ruler.rms] or [0.0]),
        mean=statistics.fmean(means),
        spread=math.sqrt(variance),
        small_axes=frozenset(axis for ruler, _ in pairs for axis, _ in ruler.slices),
        whole=_whole([ruler.expected for ruler, _ in pairs]),
    )


def _whole(results: Sequence[Array]) -> tuple[tuple[int, Array], ...]:
    """Where every result has whole numbers. A value that is merely clipped or saturated takes only one or two."""

    def are_counts(parts: Sequence[Array]) -> bool:
        if not all(np.array_equal(part, np.round(part)) for part in parts):
            return False
        values = np.unique(np.concatenate([part.reshape(-1) for part in parts]))
        return len(values) > 2 and np.abs(values).max() < 2**23  # Beyond that, every float32 is whole.

    if are_counts(results):
        return ((-1, np.zeros(0, int)),)
    found, first = [], results[0]
    for axis, length in enumerate(first.shape):
        if all(result.shape[axis : axis + 1] == (length,) for result in results):
            likely = (first == np.round(first)).all(tuple(other for other in range(first.ndim) if other != axis))
            indices = [i for i in np.flatnonzero(likely) if are_counts([result.take(i, axis) for result in results])]
            found += [(axis, np.array(indices))] if indices else []
    return tuple(found)


class Reruns:
    """Further runs of the reference on one case. Each is made only when a verdict needs it."""

    def __init__(
        self,
        variants: Variants,
        inputs: Tensors,
        category: Category,
        padding: Padding,
        medians: Collection[str] = (),
    ) -> None:
        """The case stands for the median of the outputs in `medians`."""
        self.variants, self._inputs, self.category, self.padding = variants, inputs, category, padding
        self.medians = medians
        # Where a case counts come what may, an overflow must not widen its tolerance.
        self._overflow = category == "extreme"
        self._draws: list[Tensors | None] = []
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
    def _unbounded(self) -> Tensors | None:
        return self._blanked(self.variants.rounded(self._inputs)) if self.variants.precision.floats == "fp16" else None

    def overflow_changes(self, name: str) -> bool:
        """A choice among NaN is a number like any other, so only a run that does not overflow shows it."""
        return bool(self.rounded and self._unbounded and not is_equal(self.rounded[name], self._unbounded[name]))

    def draws(self, name: str, count: int) -> Iterator[Array]:
        """Of an output that is random. There are none where the engine is held against itself."""
        for number in range(count):
            if number == len(self._draws):
                self._draws.append(self._blanked(self.variants.exact(self._inputs)))
            if outputs := self._draws[number]:
                yield outputs[name]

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

    def jumps(self, name: str, count: int) -> Iterator[Array]:
        """The rounded run, then probes. A count sums many ties, and no probe need tip them as plain rounding does."""
        if count and self.rounded:
            yield self.rounded[name]
        yield from self.probes(name, count)

    def _blanked(self, outputs: Tensors | None) -> Tensors | None:
        return outputs and self.padding.blanked(outputs)
