"""From a recipe to tensors. A new distribution is one more row in a table."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from trtcheck.cases.space import Feed, Space, spell
from trtcheck.core import DTYPES, Array, Case, Shape
from trtcheck.core.errors import ConfigError
from trtcheck.core.extensions import import_code

# Past 2**24, where float32 starts to skip integers, and far from where a sum of them overflows int32.
_WIDE_INTEGERS = 2**25 + 1
_POOLED, _WINDOW, _OFFSETS = 2**16, 2**21, 2**18
EXTREME = ("image", "large", "small", "constant")
NON_FINITE = ("nan", "infinity")


class _Source:
    """Random numbers of one shape. Each kind is drawn at most once."""

    def __init__(self, rng: Generator, shape: Shape) -> None:
        self.rng, self.shape = rng, shape

    @functools.cached_property
    def normal(self) -> Array:
        return np.asarray(self.rng.standard_normal(self.shape, np.float32))

    @functools.cached_property
    def unit(self) -> Array:
        return np.asarray(self.rng.random(self.shape, np.float32))

    def sprinkled(self, *special: float) -> Array:
        if self.normal.size:
            self.normal.reshape(-1)[self.rng.integers(self.normal.size, size=len(special))] = special
        return self.normal


_POOL_SOURCE = _Source(np.random.default_rng(0), (_WINDOW + _OFFSETS,))
_pool_memory: list[Callable[[int], Array]] = [lambda size: np.empty(size, np.uint8)]


def keep_pools_in(allocate: Callable[[int], Array]) -> None:
    """In page-locked memory, a window reaches the GPU with no copy on the host."""
    _pool_memory[1:] = [allocate]


@functools.cache
def _pool(distribution: str) -> Array:
    _POOL_SOURCE.normal  # noqa: B018  Always drawn first, so that the order of cases changes no value.
    values = np.asarray(_FLOATS[distribution](_POOL_SOURCE))
    pool = _pool_memory[-1](values.nbytes).view(np.float32)
    pool[:] = values
    return pool


def _floats(distribution: str, rng: Generator, shape: Shape) -> Any:
    """Drawing a million numbers takes longer than running most engines on them.

    So a large tensor is a window at a random place in a pool that was drawn once, or several windows.
    """
    count = math.prod(shape)
    if count < _POOLED or distribution in ("zeros", "constant", *NON_FINITE):
        return _FLOATS[distribution](_Source(rng, shape))
    windows = []
    for done in range(0, count, _WINDOW):
        length = min(_WINDOW, count - done)
        start = rng.integers(_WINDOW + _OFFSETS - length)
        windows.append(_pool(distribution)[start : start + length])
    return (windows[0] if len(windows) == 1 else np.concatenate(windows)).reshape(shape)


_FLOATS: dict[str, Callable[[_Source], Any]] = {
    "normal": lambda draw: draw.normal,
    "uniform": lambda draw: draw.unit,
    "negative": lambda draw: -np.abs(draw.normal) - np.float32(0.01),
    "zeros": lambda draw: np.zeros(draw.shape, np.float32),
    "constant": lambda draw: np.full(draw.shape, draw.rng.uniform(0.3, 3) * draw.rng.choice([-1, 1]), np.float32),
    "sparse": lambda draw: draw.normal * (draw.unit < 0.05),
    "image": lambda draw: np.floor(draw.unit * 256),
    "large": lambda draw: draw.normal * np.float32(1e3),
    "small": lambda draw: draw.normal * np.float32(1e-3),
    "nan": lambda draw: draw.sprinkled(math.nan),
    "infinity": lambda draw: draw.sprinkled(math.inf, -math.inf),
}
# Each takes the lowest and the highest value. Integers and floats with a range share them.
_RANGED: dict[str, Callable[[Generator, Shape, Any, Any], Any]] = {
    "uniform": lambda rng, shape, low, high: _between(rng, shape, low, high),
    "ends": lambda rng, shape, low, high: np.where(rng.permutation(math.prod(shape)).reshape(shape) % 2, low, high),
    "lowest": lambda rng, shape, low, high: np.full(shape, low),
    "highest": lambda rng, shape, low, high: np.full(shape, high),
    "constant": lambda rng, shape, low, high: np.full(shape, _between(rng, (), low, high)),
    "sparse": lambda rng, shape, low, high: np.where(
        rng.random(shape) < 0.05, _between(rng, shape, low, high), min(max(0 * low, low), high)
    ),
    "modest": lambda rng, shape, low, high: _between(rng, shape, max(low, min(-100, high)), min(high, max(100, low))),
}
_LENGTHS: dict[str, Callable[[Generator, Shape, int], Any]] = {
    "ragged": lambda rng, shape, limit: rng.integers(min(1, limit), limit, shape, endpoint=True),
    "full": lambda rng, shape, limit: np.full(shape, limit),
    "single": lambda rng, shape, limit: np.full(shape, min(1, limit)),
}


def _between(rng: Generator, shape: Shape, low: Any, high: Any) -> Any:
    if isinstance(low, int):
        return rng.integers(low, high, shape, endpoint=True)
    return rng.uniform(low, high, shape)


def distributions(feed: Feed) -> tuple[str, ...]:
    """Those that suit the input, the ordinary one first."""
    if feed.kind in ("mask", "length"):
        return tuple(_LENGTHS)
    if feed.range or feed.limit is not None:
        return tuple(name for name in _RANGED if name != "modest")
    if DTYPES[feed.dtype].is_float:
        return tuple(name for name in _FLOATS if name not in NON_FINITE)
    if feed.dtype == "bool":
        return ("uniform", "lowest", "highest")
    return (
        ("modest", *(name for name in _RANGED if name != "modest"))
        if feed.dtype in ("int32", "int64")
        else tuple(_RANGED)
    )


def distribution_of(feed: Feed, case: Case) -> str:
    return dict(case.values).get(feed.name) or (feed.distributions[0] if feed.distributions else "")


def extreme_inputs(space: Space, case: Case) -> list[str]:
    """Those whose values are far from their ordinary ones. An index, a mask or a byte has no such values."""

    def is_extreme(feed: Feed) -> bool:
        is_float = DTYPES[feed.dtype].is_float
        if feed.kind != "values" or not (is_float or "modest" in feed.distributions):
            return False
        mild = (feed.distributions[0], *(("normal", "uniform", "negative") if is_float else ()))
        return distribution_of(feed, case) not in mild or (is_float and bool(case.offset))

    return [name for name, feed in space.feeds.items() if is_extreme(feed)]


def make_inputs(space: Space, case: Case) -> dict[str, Array]:
    """The arrays may share memory with other cases'. Copy one before changing it."""
    sizes = space.resolve(dict(case.sizes))
    inputs = {}
    for name, feed in space.feeds.items():
        # A stream for each input, so that changing one input's recipe leaves the others as they were.
        rng = np.random.default_rng([case.seed, zlib.crc32(name.encode())])
        inputs[name] = np.asarray(_make(feed, sizes, case, rng), DTYPES[feed.dtype].numpy, order="C")
    return _adjusted(space.adjust, inputs, case) if space.adjust else inputs


def _make(feed: Feed, sizes: Mapping[str, int], case: Case, rng: Generator) -> Any:
    shape, distribution = spell(feed.sizes, sizes), distribution_of(feed, case)
    dtype = DTYPES[feed.dtype]
    limit = None if feed.limit is None else spell((feed.limit,), sizes)[0]
    if feed.kind == "shape":
        return np.reshape(shape, feed.shape)
    if feed.kind == "mask":
        if not shape:
            return 1
        return np.arange(shape[-1]) < np.asarray(_LENGTHS[distribution](rng, shape[:-1], shape[-1]))[..., None]
    if feed.kind == "length":
        assert limit is not None
        lengths = np.asarray(_LENGTHS[distribution](rng, shape, limit))
        if lengths.size > 1:  # Graphs take the padded size from the longest row.
            lengths.reshape(-1)[rng.integers(lengths.size)] = limit
        return lengths
    low, high = feed.range or dtype.limits
    if dtype.is_float:
        if distribution in NON_FINITE:
            return _floats(distribution, rng, shape)
        array = (
            _RANGED[distribution](rng, shape, float(low), float(high))
            if feed.range
            else _floats(distribution, rng, shape)
        )
        array = array + np.float32(case.offset) if case.offset else array
        return np.clip(array, low, high) if feed.range or feed.dtype != "float32" else array
    if limit is not None:
        low, high = max(low, 0), max(min(high, limit - 1), 0)
    elif not feed.range:
        low, high = max(low, -_WIDE_INTEGERS), min(high, _WIDE_INTEGERS)
    return _RANGED[distribution](rng, shape, int(low), int(high))


def _adjusted(adjust: str, inputs: dict[str, Array], case: Case) -> dict[str, Array]:
    module, _, function = adjust.rpartition(":")
    inputs = {name: array.copy() for name, array in inputs.items()}
    dtypes = {name: array.dtype for name, array in inputs.items()}
    try:
        result = getattr(import_code(module), function)(inputs, np.random.default_rng(case.seed))
        result = inputs if result is None else result
        return {name: np.asarray(result[name], dtype, order="C") for name, dtype in dtypes.items()}
    except Exception as error:
        raise ConfigError(
            f"The adjust function {adjust} failed with {type(error).__name__}: {error}. "
            "It is called as function(inputs, rng), and changes `inputs` or returns all of them."
        ) from None
