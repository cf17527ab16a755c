"""Sizes of tensors and of their differences, taken block by block so that they need little memory."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from trtcheck.core import dtypes
from trtcheck.core.dtypes import Array, Tensors

T = TypeVar("T")

# With smaller blocks, threads spend their time handing the interpreter to each other.
_BLOCK, _STRETCH = 1 << 19, 1 << 22

THREADS = ThreadPoolExecutor(min(8, os.cpu_count() or 1))


def blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """The same stretch of each array, as float32 or wider."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _BLOCK):
        parts = (array[start : start + _BLOCK] for array in flat)
        yield tuple(part if part.dtype in (np.float32, np.float64) else part.astype(np.float32) for part in parts)


def in_stretches(function: Callable[..., T], *arrays: Array) -> list[T]:
    """The function of each stretch of the flattened arrays. NumPy lets go of the interpreter, so threads share them."""
    flat = [array.reshape(-1) for array in arrays]
    if flat[0].size <= _STRETCH:
        return [function(*flat)]
    starts = range(0, flat[0].size, _STRETCH)
    return list(THREADS.map(lambda start: function(*(array[start : start + _STRETCH] for array in flat)), starts))


def is_equal(first: Array, second: Array) -> bool:
    """Bit for bit."""
    same_size = first.shape == second.shape and first.itemsize == second.itemsize
    return same_size and all(in_stretches(np.array_equal, dtypes.raw_bytes(first), dtypes.raw_bytes(second)))


def norms(array: Array, minus: Array | None = None) -> tuple[float, float]:
    """The L2 and the maximum norm of `array - minus`. Both are infinite if an element is not finite."""
    sums = in_stretches(_sums, array) if minus is None else in_stretches(_sums, array, minus)
    return math.sqrt(sum(squares for squares, _ in sums)), max(peak for _, peak in sums)


def _sums(*arrays: Array) -> tuple[float, float]:
    squares = peak = 0.0
    with np.errstate(all="ignore"):
        for first, *second in blocks(*arrays):
            block = first - second[0] if second else first
            top = max(float(block.max()), -float(block.min()))
            if not math.isfinite(top):
                return math.inf, math.inf
            if top and not 1e-12 < top < 1e12:  # The squares would leave float32's range.
                block = block.astype(np.float64)
            squares += float(np.einsum("i,i", block, block))
            peak = max(peak, top)
    return squares, peak


def is_finite(outputs: Tensors) -> bool:
    return all(math.isfinite(norms(value)[0]) for value in outputs.values() if dtypes.is_float(value))
