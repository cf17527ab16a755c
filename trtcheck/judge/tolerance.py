"""What a tolerance is made from: factors, caps, what is usual for an output, and further runs of the reference."""

import math
import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trtcheck.core import QUANTIZED, ROUNDOFF, Array, Category, EnginePrecision, OutputFact, Tensors, is_equal
from trtcheck.judge.explain import gaps, other_axes
from trtcheck.judge.padding import Padding
from trtcheck.judge.ruler import L2, PEAK, SMALL, Ruler

# An engine may be off by this many times the floor. Honest FP16 engines on TensorRT-RTX came to 3.3 times in the L2
# norm, and to 5 times at one element.
L2_FACTOR = 6.0
PEAK_FACTOR = 10.0
PART_FACTOR = 40.0  # This is for each small part that `Ruler` measures apart.
# These are the defaults of max_tolerance. benchmarks/trained.py holds honest models against them.
CAP = 0.05
BF16_CAP = 0.25
QUANTIZED_CAP = 0.5
# With no graph to round, the floor is taken as this many roundings.
TABLE_ROUNDINGS = 4.0
# This is what float32 itself does to any result, relative to the output's usual size.
FLOAT32_NOISE = 2.0**-21
# A tolerance over this share of the result would let nearly anything pass.
VACUOUS = 0.5
# An output gets this many probes at most, and only a few if its error is far beyond what those show.
PROBES = 32
FEW_PROBES = 8
# From here on, every float32 is a whole number.
ALL_WHOLE = 2**23
_KEPT_PROBE_BYTES = 16 << 20


class Variants:
    """Computes the reference in other ways. Each gives None where it cannot be made, as all do with no graph."""

    imitates_quantization = False
    """It quantizes activations as the engine does, although the reference does not."""
    is_quantized = False
    """The reference quantizes activations itself."""
    is_quick = False
    """One core runs the reference in milliseconds. It is known after the first `exact`."""
    tells_overflow = True
    """Its rounded run shows which extreme values the engine's precision cannot take."""
    problem = ""
    """It says why one of them could not be made."""

    def __init__(self, precision: EnginePrecision) -> None:
        self.precision = precision
        self.rounds_to = precision.floats if precision.shown.has_weights_alone_quantized else precision.name
        self.roundoff = ROUNDOFF[self.rounds_to]

    @property
    def is_noisy(self) -> bool:
        """Quantization is part of the floor, which makes single cases a matter of luck."""
        return self.is_quantized or self.rounds_to in QUANTIZED

    @property
    def rounding(self) -> str:
        return f"honest {self.rounds_to.upper()} rounding"

    def exact(self, inputs: Tensors) -> Tensors | None:
        """Runs on the CPU, with no optimization."""
        return None

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        """Rounds each node as the engine does. Without `overflow`, what float16 cannot hold stays as it is."""
        return None

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        """Runs with random errors that are `gain` times as large as those of rounding."""
        return None

    def undefined_places(self, inputs: Tensors) -> Tensors | None:
        """Marks the places of each output that depend on a query which has nothing to attend to."""
        return None


@dataclass
class Reruns:
    """Makes further runs of the reference on one case, each only when a verdict needs it."""

    variants: Variants
    inputs: Tensors
    category: Category
    padding: Padding
    medians: Collection[str] = ()
    """The case has the median error of these outputs."""
    thorough: bool = False
    """The case's own floor is measured even if the outputs pass without it."""

    def __post_init__(self) -> None:
        # Where a case counts come what may, an overflow must not widen its tolerance.
        self._overflow = self.category == "extreme"
        self._draws: list[Tensors | None] = []
        self._probes: dict[int, Tensors | None] = {}
        self.probe_errors: dict[tuple[str, int], Array] = {}
        """It has each output's error in each probe, which is kept even if the probe is too large for that."""

    @cached_property
    def exact(self) -> Tensors | None:
        return self._blanked(self.variants.exact(self.inputs))

    @cached_property
    def rounded(self) -> Tensors | None:
        return self._blanked(self.variants.rounded(self.inputs, overflow=self._overflow))

    @cached_property
    def _unbounded(self) -> Tensors | None:
        return self._blanked(self.variants.rounded(self.inputs)) if self.variants.precision.floats == "fp16" else None

    def overflow_changes(self, name: str) -> bool:
        """A choice among NaN is a number like any other, so only a run that does not overflow shows it."""
        return bool(self.rounded and self._unbounded and not is_equal(self.rounded[name], self._unbounded[name]))

    def draws(self, name: str, count: int) -> Iterator[Array]:
        """Gives draws of a random output. There are none where the engine is held against itself."""
        for number in range(count):
            if number == len(self._draws):
                self._draws.append(self._blanked(self.variants.exact(self.inputs)))
            if outputs := self._draws[number]:
                yield outputs[name]

    def probe(self, number: int) -> Tensors | None:
        """Probes come in opposite pairs, so that one of the two crosses a near threshold."""
        if number in self._probes:
            return self._probes[number]
        gain = (-1) ** number * L2_FACTOR
        outputs = self._blanked(self.variants.probe(self.inputs, salt=number // 2, gain=gain, overflow=self._overflow))
        if not outputs or sum(value.nbytes for value in outputs.values()) <= _KEPT_PROBE_BYTES:
            self._probes[number] = outputs
        return outputs

    def make_probes(self) -> None:
        """Makes them side by side, if each takes one core and is small enough to be kept."""
        if self.variants.is_quick and self.probe(0) and 0 in self._probes:
            # A probe calls `in_threads` itself, so in that pool it would wait for ever.
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(self.probe, range(2, PROBES, 2)))

    def probes(self, name: str, count: int) -> Iterator[Array]:
        return (outputs[name] for outputs in map(self.probe, range(count)) if outputs)

    def rounded_and_probes(self, name: str, count: int = PROBES) -> Iterator[Array]:
        """A count sums many ties, and no probe need tip them as plain rounding does."""
        if self.rounded:
            yield self.rounded[name]
        yield from self.probes(name, count)

    def _blanked(self, outputs: Tensors | None) -> Tensors | None:
        return outputs and self.padding.blanked(outputs)


def jump_size(peak: float, roundoff: float) -> float:
    """A change larger than this comes from a decision that fell the other way, not from rounding."""
    return min(64 * roundoff, 0.04) * peak


def without_jumps(other: Array, expected: Array, jump: float) -> Array:
    return np.where(gaps(other, expected) > jump, expected, other)


@dataclass(frozen=True)
class Usual:
    """Describes an output on a profile's ordinary cases. One case's own floor can be luck."""

    l2: float = 0.0
    """This is the floor, relative to the output's size. So are `peak` and `small`."""
    peak: float = 0.0
    small: float = 0.0
    """It is set only if it is so far under `l2` that the small values need a tolerance of their own."""
    rms: float = 0.0
    mean: float = 0.0
    spread: float = 0.0
    small_axes: Collection[int] | None = None
    whole: Sequence[Any] = ()
    """Each is a NumPy index of places at which the output holds whole numbers."""
    is_recorded: bool = False
    """It is the tolerance of this very case, so neither the table nor the cap has a say."""


def pool(runs: Sequence[tuple[Array, Array | None]], variants: Variants, fact: OutputFact) -> Usual:
    """Takes each ordinary case's exact result and, if there is a graph, its rounded one."""
    rulers = []
    floors, sizes = np.zeros((2, 3))
    for exact, rounded in runs:
        ruler = Ruler.of(exact, None, fact.fills, small=True)
        if not ruler.values.size or math.isinf(ruler.size[L2]):
            continue
        rulers.append(ruler)
        if rounded is None or rounded.shape != exact.shape:
            continue
        if fact.can_jump:
            rounded = without_jumps(rounded, exact, jump_size(ruler.size[PEAK], variants.roundoff))
        floor = ruler.measure(rounded)
        if math.isfinite(floor[L2]):
            floors += floor[[L2, PEAK, SMALL]]
            sizes += ruler.size[L2], ruler.size[PEAK], ruler.per_element(0, ruler.rms)[SMALL]
    if not rulers:
        return Usual()

    l2, peak, small = np.divide(floors, sizes, out=np.zeros(3), where=sizes > 0).tolist()
    is_small_apart = sizes[-1] and PART_FACTOR * small < L2_FACTOR * l2
    means = [ruler.values.mean(dtype=float) for ruler in rulers]
    variances = [ruler.values.var(dtype=float) for ruler in rulers]
    return Usual(
        l2=l2,
        peak=peak,
        small=max(small, FLOAT32_NOISE) if is_small_apart else 0.0,
        rms=statistics.median([ruler.rms for ruler in rulers if ruler.rms] or [0.0]),
        mean=statistics.fmean(means),
        spread=math.sqrt(np.var(means) + np.mean(variances)),
        small_axes={axis for ruler in rulers for axis in ruler.slices},
        whole=_whole_places([ruler.expected for ruler in rulers]),
    )


def _whole_places(results: Sequence[Array]) -> list[Any]:
    if _are_counts(results):
        return [...]
    found = []
    first = results[0]
    is_whole = first == np.round(first)
    for axis, length in enumerate(first.shape):
        if all(result.shape[axis : axis + 1] == (length,) for result in results):
            likely = np.flatnonzero(is_whole.all(other_axes(first, axis))).tolist()
            if indices := [index for index in likely if _are_counts([result.take(index, axis) for result in results])]:
                found.append((slice(None),) * axis + (indices,))
    return found


def _are_counts(parts: Sequence[Array]) -> bool:
    """A value that is merely clipped or saturated is whole too, but takes only one or two values."""
    if not all(np.array_equal(part, np.round(part)) for part in parts):
        return False
    values = np.unique(np.concatenate(parts, axis=None))
    return len(values) > 2 and np.abs(values).max() < ALL_WHOLE
