"""How the difference between two tensors is measured, so that no part of it hides behind a larger one."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.core import Array
from trtcheck.core.arrays import norms

_SMALL_RATIO = 20  # A part this many times smaller than its tensor would hide in the tensor's norms.
_LONGEST_AXIS = 4096
_SHORTEST_SLICE = 4
_NOWHERE = np.zeros((), bool)
L2, PEAK, FILLS, SMALL, FIRST_SLICE = range(5)  # The components of a measure.


def _slice_norms(array: Array, axis: int, peak: float) -> Array:
    grouped = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    # Only a slice's rough size matters, so float32 will do wherever it can hold the squares.
    wide = {} if 1e-9 < peak < 1e12 else {"dtype": np.float64}
    result: Array = np.sqrt(np.einsum("ijk,ijk->j", grouped, grouped, **wide))  # type: ignore[call-overload]
    return result


@dataclass(frozen=True)
class Ruler:
    """Measures a difference as a vector: its L2 norm, its maximum, and its L2 norm in each part that these would hide.

    A fill is a huge constant, such as a mask's -1e9. It counts in nothing but its own part, relative to itself. The
    other parts are small beside the rest, as scores are beside box coordinates: all such elements, and each such slice.
    """

    expected: Array
    """With zeros for the fills."""
    size: Array
    """The expected tensor's own measure."""
    slices: tuple[tuple[int, Array], ...]
    """An axis, and the indices along it."""
    filled: Array
    fills: Array
    small: Array

    @classmethod
    def of(
        cls, expected: Array, axes: Collection[int] | None = None, fills: Sequence[float] = (), *, small: bool = False
    ) -> Ruler:
        """Slices are looked for along `axes`, by default all. A constant that is in every element is an offset."""
        beyond = (np.asarray(np.abs(expected) >= np.float32(least)) for least in fills)
        filled = next((places for places in beyond if not places.all()), _NOWHERE)
        values = np.zeros(0)
        if filled.any():
            expected, values = np.where(filled, 0, expected), expected[filled].astype(np.float64)
        l2, peak = norms(expected)
        is_small = _NOWHERE
        if small and 0 < l2 < math.inf:
            is_small = np.asarray(np.abs(expected) < l2 / math.sqrt(expected.size) / _SMALL_RATIO) & ~filled
        slices, sizes = [], [np.array([l2, peak, math.sqrt(values.size), norms(expected[is_small])[0]])]
        for axis, length in enumerate(expected.shape if 0 < l2 < math.inf else ()):
            is_wanted = axes is None or axis in axes
            if is_wanted and 1 < length <= _LONGEST_AXIS and expected.size >= _SHORTEST_SLICE * length:
                along = _slice_norms(np.asarray(expected, np.float32), axis, peak)
                indices = np.flatnonzero((along > 0) & (along * _SMALL_RATIO < l2 / math.sqrt(length)))
                if indices.size:
                    slices.append((axis, indices))
                    sizes.append(along[indices])
        return cls(expected, np.concatenate(sizes), tuple(slices), filled, values, is_small)

    @property
    def rms(self) -> float:
        return float(self.size[L2]) / math.sqrt(max(self.expected.size, 1))

    @property
    def is_flat(self) -> bool:
        """Its elements are equal, so that they err as one and their norm averages nothing."""
        return self.expected.size > 1 and math.isclose(self.rms, self.size[PEAK], rel_tol=1e-4)

    @property
    def values(self) -> Array:
        """All but the fills."""
        return self.expected[~self.filled] if self.fills.size else self.expected

    def without_fills(self, other: Array) -> Array:
        return np.where(self.filled, 0, other) if self.fills.size else other

    def measure(self, other: Array) -> Array:
        at_fills = norms(other[self.filled].astype(np.float64) / self.fills - 1)[0] if self.fills.size else 0.0
        other = self.without_fills(other)
        at_small = norms(other[self.small], self.expected[self.small])[0]
        parts = [np.array([*norms(other, self.expected), at_fills, at_small])]
        for axis, indices in self.slices:
            with np.errstate(all="ignore"):
                got, wanted = (np.asarray(array.take(indices, axis), np.float32) for array in (other, self.expected))
                parts.append(_slice_norms(np.subtract(got, wanted, out=got), axis, math.inf))
        return np.asarray(np.nan_to_num(np.concatenate(parts), nan=np.inf, posinf=np.inf))

    def per_element(self, whole: float, in_parts: float) -> Array:
        """The measure of a difference that is `whole` at every element, or `in_parts` in the small parts."""
        shape, count = self.expected.shape, self.expected.size
        parts = [np.full(len(indices), in_parts * math.sqrt(count / shape[axis])) for axis, indices in self.slices]
        at_small = in_parts * math.sqrt(np.count_nonzero(self.small))
        return np.concatenate([[whole * math.sqrt(count), whole, 0, at_small], *parts])

    def weights(self, l2: float, peak: float, in_parts: float) -> Array:
        return np.array([l2, peak, l2, *[in_parts] * (len(self.size) - SMALL)])

    def part(self, component: int) -> tuple[str, Array]:
        """Where a component of the measure is taken: in words, and as places that can be broadcast."""
        if component < FIRST_SLICE:
            parts = {FILLS: ("where it holds a huge constant", self.filled), SMALL: ("in its small values", self.small)}
            return parts.get(component, ("", ~self.filled))
        axis, index = [(axis, index) for axis, indices in self.slices for index in indices][component - FIRST_SLICE]
        places = (np.arange(self.expected.shape[axis]) == index).reshape(-1, *[1] * (self.expected.ndim - axis - 1))
        return f"at index {index} of axis {axis}, where values are small", places
