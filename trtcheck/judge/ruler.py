"""How the difference between two tensors is measured, so that no part of it hides behind a larger one."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.core import Array, norms
from trtcheck.core.arrays import STRETCH, in_threads
from trtcheck.judge.explain import gaps

_SMALL_RATIO = 20  # A part this many times smaller than its tensor would hide in the tensor's norms.
_LONGEST_AXIS = 4096
_SHORTEST_SLICE = 4
_NOWHERE = np.zeros((), bool)
L2, PEAK, FILLS, SMALL, FIRST_SLICE = range(5)  # These are the components of a measure.


def _slice_norms(array: Array, axis: int, dtype: type) -> Array:
    grouped = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    parts = np.array_split(grouped, 1 + array.size // STRETCH, axis=1)
    squares = in_threads(lambda part: np.einsum("ijk,ijk->j", part, part, dtype=dtype), parts)
    return np.asarray(np.sqrt(np.concatenate(squares)))


@dataclass(frozen=True)
class Ruler:
    """Measures a difference as a vector: its L2 norm, its maximum, and its L2 norm in each part that these would hide.

    A fill is a huge constant, such as a mask's -1e9. It counts in nothing but its own part, relative to itself. The
    other parts are small beside the rest, as scores are beside box coordinates: all such elements, and each such slice.
    """

    expected: Array
    """It has zeros in place of the fills."""
    size: Array
    """This is the expected tensor's own measure."""
    counts: list[int]
    """It has the number of elements that each component sums."""
    slices: dict[int, Array]
    """It has the indices of the small slices along each axis."""
    filled: Array
    fills: Array
    small: Array

    @classmethod
    def of(
        cls, expected: Array, axes: Collection[int] | None = None, fills: Sequence[float] = (), *, small: bool = False
    ) -> "Ruler":
        """Looks for slices along `axes`, by default all. A constant that is in every element is an offset, no fill."""
        beyond = (np.abs(expected) >= np.float32(least) for least in fills)
        filled = next((places for places in beyond if not places.all()), _NOWHERE)
        fill_values = expected[filled].astype(float)
        if fill_values.size:
            expected = np.where(filled, 0, expected)
        l2, peak = norms(expected)
        has_size = 0 < l2 < math.inf
        is_small = _NOWHERE
        if small and has_size:
            is_small = (np.abs(expected) < l2 / math.sqrt(expected.size) / _SMALL_RATIO) & ~filled

        sizes = [l2, peak, math.sqrt(fill_values.size), norms(expected[is_small])[0]]
        counts = [expected.size, 1, 0, int(np.count_nonzero(is_small))]
        slices = {}
        # Only a slice's rough size matters, so float32 will do wherever it can hold the squares.
        dtype = np.float32 if 1e-9 < peak < 1e12 else np.float64
        for axis, length in enumerate(expected.shape):
            is_wanted = has_size and (axes is None or axis in axes)
            if is_wanted and 1 < length <= min(_LONGEST_AXIS, expected.size / _SHORTEST_SLICE):
                along = _slice_norms(np.asarray(expected, np.float32), axis, dtype)
                indices = np.flatnonzero((along > 0) & (along * _SMALL_RATIO < l2 / math.sqrt(length)))
                if indices.size:
                    slices[axis] = indices
                    sizes += along[indices].tolist()
                    counts += [expected.size // length] * indices.size
        return cls(expected, np.array(sizes), counts, slices, filled, fill_values, is_small)

    @property
    def rms(self) -> float:
        return float(self.size[L2]) / math.sqrt(self.expected.size or 1)

    @property
    def values(self) -> Array:
        """Gives all elements but the fills."""
        return self.expected[~self.filled] if self.fills.size else self.expected

    def without_fills(self, other: Array) -> Array:
        return np.where(self.filled, 0, other) if self.fills.size else other

    def measure(self, other: Array) -> Array:
        with np.errstate(all="ignore"):
            at_fills = norms(other[self.filled].astype(float) / self.fills - 1)[0]
            other = self.without_fills(other)
            at_small = norms(other[self.small], self.expected[self.small])[0]
            parts = [*norms(other, self.expected), at_fills, at_small]
            for axis, indices in self.slices.items():
                difference = gaps(other.take(indices, axis), self.expected.take(indices, axis))
                parts += _slice_norms(difference, axis, np.float64).tolist()
        return np.array(parts)

    def weights(self, l2: float, peak: float, in_parts: float) -> Array:
        return np.array([l2, peak, l2, *[in_parts] * (len(self.size) - SMALL)])

    def per_element(self, whole: float, in_parts: float) -> Array:
        """Gives the measure of a difference that is `whole` at every element, or `in_parts` in the small parts."""
        return self.weights(whole, whole, in_parts) * np.sqrt(self.counts)

    def part(self, component: int) -> tuple[str, Array]:
        """Gives where a component of the measure is taken: in words, and as places that can be broadcast."""
        if component == FILLS:
            return "where it holds a huge constant", self.filled
        if component == SMALL:
            return "in its small values", self.small
        if component < FIRST_SLICE:
            return "", ~self.filled
        slices = [(axis, index) for axis, indices in self.slices.items() for index in indices]
        axis, index = slices[component - FIRST_SLICE]
        places = np.indices(self.expected.shape, sparse=True)[axis] == index
        return f"at index {index} of axis {axis}, where values are small", places
