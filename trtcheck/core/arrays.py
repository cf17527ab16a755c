"""Sizes of tensors and of their differences, taken stretch by stretch so that they need little memory."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from trtcheck.core import dtypes
from trtcheck.core.dtypes import Array, Tensors

T = TypeVar("T")

STRETCH = 1 << 21  # With less, threads spend their time handing the interpreter to each other.

_THREADS = ThreadPoolExecutor(min(16, os.cpu_count() or 1))


def in_threads(function: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
    """NumPy releases the GIL, so its work on several parts goes on at once."""
    return list(_THREADS.map(function, parts)) if parts[1:] else [function(parts[0])]


def in_stretches(function: Callable[..., T], *arrays: Array) -> list[T]:
    """Calls the function on each stretch of the flattened arrays."""
    flat = [array.reshape(-1) for array in arrays]
    starts = range(0, flat[0].size or 1, STRETCH)
    return in_threads(lambda start: function(*(array[start : start + STRETCH] for array in flat)), starts)


def converted(array: Array, dtype: DTypeLike) -> Array:
    """Does as `astype`, which gets through only some hundred million halves a second."""
    result = np.empty(array.shape, dtype)
    in_stretches(functools.partial(np.copyto, casting="unsafe"), result, array)
    return result


def joined(parts: Sequence[Array]) -> Array:
    """Does as `np.concatenate`, in threads. The time goes into the first touch of each page."""
    result = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for place, part in zip(np.split(result, np.cumsum([len(part) for part in parts[:-1]])), parts, strict=True):
        in_stretches(np.copyto, place, part)
    return result


def is_equal(first: Array, second: Array) -> bool:
    """Tells whether they are the same bit for bit."""
    if first is second:
        return True
    same_size = first.shape == second.shape and first.itemsize == second.itemsize
    return same_size and all(in_stretches(np.array_equal, dtypes.raw_bytes(first), dtypes.raw_bytes(second)))


def identical(first: Tensors, second: Tensors) -> bool:
    return all(is_equal(first[name], value) for name, value in second.items())


def is_close(first: Array, second: Array) -> bool:
    """Tells whether they could be two float32 runs of one computation."""
    if dtypes.is_float(first) and first.shape == second.shape:
        return norms(first, second)[1] <= 1e-4 * norms(second)[1] < math.inf
    return np.array_equal(first, second)


def norms(*arrays: Array) -> tuple[float, float]:
    """Gives the L2 and the maximum norm of one array, or of the difference of two.

    Both are infinite if an element is not finite.
    """
    squares, peaks = zip(*in_stretches(_squares_and_peak, *arrays), strict=True)
    return math.sqrt(sum(squares)), max(peaks)


def _squares_and_peak(*arrays: Array) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        values, *other = (array if array.dtype == np.float64 else np.asarray(array, np.float32) for array in arrays)
        if other:
            values = values - other[0]
        peak = float(max(values.max(initial=0), -values.min(initial=0)))
        if not math.isfinite(peak):
            return math.inf, math.inf
        if peak and not 1e-12 < peak < 1e12:  # The squares would leave float32's range.
            values = values.astype(np.float64)
        return float(np.einsum("i,i", values, values)), peak


def all_finite(array: Array) -> bool:
    return not dtypes.is_float(array) or math.isfinite(norms(array)[0])


def is_finite(outputs: Tensors) -> bool:
    return all(map(all_finite, outputs.values()))
