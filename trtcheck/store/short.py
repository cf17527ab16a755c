"""Large tensors in a golden. An input is stored as a stretch that it repeats, and an output as an excerpt."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtcheck.core import Array, Tensors, tensors
from trtcheck.store.goldens import StoredCase

STRETCH = 8191
"""Stored goldens depend on it. It is prime, so that no two rows or channels of an input start alike."""


def in_full(stored: Tensors, case: StoredCase) -> dict[str, Array]:
    """Gives a case's inputs in their full size."""
    return {name: np.resize(value, case.shapes.get(name, value.shape)) for name, value in stored.items()}


def whole_inputs(data: bytes, cases: Sequence[StoredCase], source: Path) -> bytes:
    """Gives a golden's file of inputs with every tensor in its full size."""
    calls = tensors.split(tensors.decode(data, source), len(cases))
    return tensors.encode(tensors.join(list(map(in_full, calls, cases))))


def excerpt(whole: Array, count: int) -> Array:
    return np.asarray(whole.take(_places(whole.size, count)))


def laid_over(part: Array, background: Array) -> Array:
    """Gives a copy of the background with the excerpt in its places."""
    whole = background.copy()
    whole.put(_places(whole.size, part.size), part)
    return whole


def _places(size: int, count: int) -> Array:
    """Gives one place in each of so many equal parts. It moves within its part, so that no axis is in step with it."""
    parts = np.arange(count, dtype=np.int64)
    return np.asarray(parts * size // count + parts * parts % STRETCH * (size // count) // STRETCH)
