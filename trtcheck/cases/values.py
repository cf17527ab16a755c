"""From a recipe to tensors. A new distribution is one more row in a table."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from trtcheck.cases.space import Feed, Space, show_number, spell
from trtcheck.core import DTYPES, WIDE_INTEGERS, Array, Case, ConfigError, Shape
from trtcheck.core.extensions import import_code

# Past 2**24, where float32 starts to skip integers, and far from where a sum of them overflows int32.
_WIDE_INTEGERS = 2**25 + 1
_POOLED, _WINDOW, _OFFSETS = 2**16, 2**21, 2**18
OTHER_RANGE = "other range"
EXTREME = ("image", "large", "small", "constant", "inverted", OTHER_RANGE)
NON_FINITE = ("nan", "infinity")
ORDINARY = ("normal", "uniform", "negative")
WIDE = "wide"  # It stands in for the extreme ones where no graph tells which of them overflow.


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
    "wide": lambda draw: draw.normal * np.float32(10),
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
# The lengths of each, and its side of padding. "inverted" is the other reading of a mask whose values are not sure.
_MASKS = {
    "ragged": ("ragged", "right"),
    "left": ("ragged", "left"),
    "full": ("full", ""),
    "single": ("single", "right"),
    "inverted": ("ragged", ""),
}


def _between(rng: Generator, shape: Shape, low: Any, high: Any) -> Any:
    if isinstance(low, int):
        return rng.integers(low, high, shape, endpoint=True)
    return rng.uniform(low, high, shape)


def distributions(feed: Feed) -> tuple[str, ...]:
    """Those that suit the input, the ordinary one first."""
    if feed.kind == "mask":
        # With a row for each query, no side of it is the padding's.
        both = ("left", "right") if set(feed.sizes[1:-1]) <= {1} else ("right",)
        sides = ("", *(both if feed.padding == "both" else (feed.padding,)))
        names = (name for name, (_, side) in _MASKS.items() if side in sides)
        return tuple(name for name in names if name != "inverted" or not feed.mask.is_sure)
    if feed.kind == "length":
        return tuple(_LENGTHS)
    if feed.kind == "offsets":
        return ("rising", "repeating")
    if feed.values:
        return ("listed", *_each(feed.values if len(feed.values) > 1 else ()))
    special = ("compared", *_each(feed.constants if len(feed.sizes) <= 1 else ())) if feed.constants else ()
    return (*_spreads(feed), *([OTHER_RANGE] if feed.other_range else []), *special)


def _each(values: Sequence[float]) -> list[str]:
    return [f"all {show_number(value)}" for value in values]


def _spreads(feed: Feed) -> Sequence[str]:
    ranged = [name for name in _RANGED if name != "modest"]
    if feed.kind == "positions":
        return ("counting", *(ranged if feed.range else ranged[:1]))
    if feed.range or feed.limit is not None:
        return ranged
    if DTYPES[feed.dtype].is_float:
        return [name for name in _FLOATS if name not in (*NON_FINITE, WIDE)]
    if feed.dtype == "bool":
        return ("uniform", "lowest", "highest")
    return ("modest", *ranged) if feed.dtype in WIDE_INTEGERS else tuple(_RANGED)


def distribution_of(feed: Feed, case: Case) -> str:
    return dict(case.values).get(feed.name) or (feed.distributions[0] if feed.distributions else "")


def extreme_inputs(space: Space, case: Case) -> list[str]:
    """Those whose values are far from their ordinary ones. An index or a byte has no such values.

    A mask that is read the wrong way round hides whole rows, so the same goes for one that is not sure.
    """

    def is_extreme(feed: Feed) -> bool:
        is_float, distribution = DTYPES[feed.dtype].is_float, distribution_of(feed, case)
        if feed.kind == "mask":
            return distribution == "inverted" or (distribution == "full" and not feed.mask.is_sure)
        if (
            feed.kind not in ("values", "boxes")
            or feed.values
            or feed.is_whole
            or not (is_float or "modest" in feed.distributions)
        ):
            return False
        mild = (feed.distributions[0], *(ORDINARY if is_float else ()))
        return distribution not in mild or (is_float and bool(case.offset))

    return [name for name, feed in space.feeds.items() if is_extreme(feed)]


def make_inputs(space: Space, case: Case) -> dict[str, Array]:
    """The arrays may share memory with other cases'. Copy one before changing it."""
    sizes = space.resolve(dict(case.sizes))
    made: dict[str, Array] = {}
    for feed in sorted(space.feeds.values(), key=lambda feed: feed.kind == "positions"):
        # A stream for each input, so that changing one input's recipe leaves the others as they were.
        rng = np.random.default_rng([case.seed, zlib.crc32(feed.name.encode())])
        if feed.kind == "positions":
            masks = [made[other.name] == other.mask.keep for other in space.feeds.values() if other.kind == "mask"]
            array = _positions(feed, sizes, case, rng, masks)
        else:
            array = _make(feed, sizes, case, rng)
        made[feed.name] = np.asarray(array, DTYPES[feed.dtype].numpy, order="C")
    inputs = {name: made[name] for name in space.feeds}
    return _adjusted(space.adjust, inputs, case) if space.adjust else inputs


def _make(feed: Feed, sizes: Mapping[str, int], case: Case, rng: Generator) -> Any:
    shape, distribution = spell(feed.sizes, sizes), distribution_of(feed, case)
    limit = None if feed.limit is None else spell((feed.limit,), sizes)[0] - spell((feed.span,), sizes)[0] + 1
    if feed.kind == "shape":
        return np.reshape(shape, feed.shape)
    if feed.kind == "mask":
        return _mask(feed, distribution, rng, shape)
    if feed.kind == "length":
        assert limit is not None
        lengths = np.asarray(_LENGTHS[distribution](rng, shape, limit))
        if lengths.size > 1:  # Graphs take the padded size from the longest row.
            lengths.reshape(-1)[rng.integers(lengths.size)] = limit
        return lengths
    if feed.kind == "offsets":
        return _offsets(distribution, rng, shape[0], limit or 0)
    listed = feed.values or feed.constants
    if distribution.startswith("all "):
        return np.full(shape, listed[_each(listed).index(distribution)])
    if distribution == "listed":
        return rng.choice(listed, shape)
    if distribution == "compared":
        usual = np.array(_numbers(feed, _spreads(feed)[0], rng, shape, limit, 0.0))
        is_replaced = np.asarray(rng.random(shape) < 0.5)
        if len(shape) > 1:  # One of the constants may be the padding token, which must not take up a whole row.
            is_replaced[..., :1] = False
        chosen = np.asarray(rng.choice(listed, shape))
        return np.where(is_replaced & (limit is None or chosen < limit), chosen, usual)
    array = _numbers(feed, distribution, rng, shape, limit, case.offset)
    return _boxes(np.asarray(array), rng, limit, spell(feed.area, sizes)) if feed.kind == "boxes" else array


def _numbers(feed: Feed, distribution: str, rng: Generator, shape: Shape, limit: int | None, offset: float) -> Any:
    dtype = DTYPES[feed.dtype]
    low, high = feed.range or dtype.limits
    if distribution == OTHER_RANGE and feed.other_range:
        distribution, (low, high) = "uniform", feed.other_range
    if dtype.is_float:
        if distribution in NON_FINITE:
            return _floats(distribution, rng, shape)
        if feed.usual and distribution in ORDINARY:
            mean, deviation, least, most = feed.usual
            array = np.clip(np.float32(mean) + np.float32(deviation) * _floats(distribution, rng, shape), least, most)
        elif not feed.range:
            array = _floats(distribution, rng, shape)
        elif feed.is_whole:
            return _RANGED[distribution](rng, shape, int(low), int(high))
        else:
            array = _RANGED[distribution](rng, shape, float(low), float(high))
        array = array + np.float32(offset) if offset else array
        return np.clip(array, low, high) if feed.range or feed.dtype != "float32" else array
    if limit is not None:
        low, high = max(low, 0), max(min(high, limit - 1), 0)
    elif not feed.range:
        low, high = max(low, -_WIDE_INTEGERS), min(high, _WIDE_INTEGERS)
    return _RANGED[distribution](rng, shape, int(min(low, high)), int(high))


def _mask(feed: Feed, distribution: str, rng: Generator, shape: Shape) -> Any:
    """Every row keeps at least one place."""
    if not shape:
        return feed.mask.keep
    (rule, side), size = _MASKS[distribution], shape[-1]
    lengths = np.array(_LENGTHS[rule](rng, shape[:-1], size))
    if distribution == "left":
        lengths.reshape(-1)[:1] = rng.integers(1, max(size, 2))  # So that some row is padded.
    if distribution == "inverted":
        lengths.reshape(-1)[:1] = size
    is_kept = np.arange(size) < lengths[..., None]
    is_kept = np.flip(is_kept, -1) if side == "left" else ~is_kept if distribution == "inverted" else is_kept
    return np.where(is_kept, feed.mask.keep, feed.mask.pad)


def _offsets(distribution: str, rng: Generator, count: int, limit: int) -> Array:
    """An offset that repeats makes an empty bag."""
    repeats = distribution == "repeating" or count > limit
    starts = np.sort(rng.choice(max(limit, 1), count, replace=repeats))
    starts[:1] = 0
    return starts


def _positions(feed: Feed, sizes: Mapping[str, int], case: Case, rng: Generator, masks: Sequence[Array]) -> Any:
    """They count the tokens that the mask keeps, or else go on from the cache."""
    shape, distribution = spell(feed.sizes, sizes), distribution_of(feed, case)
    mask = next((mask for mask in masks if mask.ndim == 2 and mask.shape[1] >= shape[-1]), None)
    total = shape[-1] + spell((feed.limit or 0,), sizes)[0] if mask is None else mask.shape[1]
    low, high = feed.range or (0, max(total - 1, 0))
    if distribution != "counting":
        return _RANGED[distribution](rng, shape, int(low), int(high))
    counted = np.cumsum(mask, 1) - 1 if mask is not None and shape[-2:-1] == mask.shape[:1] else np.arange(total)
    return np.clip(np.broadcast_to(counted[..., total - shape[-1] :], shape), low, high)


def _boxes(numbers: Array, rng: Generator, images: int | None, area: Shape) -> Array:
    """Two corners in order, after the index of an image if there are five columns."""
    if numbers.shape[-1:] not in ((4,), (5,)):
        return numbers
    points = numbers[..., -4:].reshape(*numbers.shape[:-1], 2, 2) * (area or 1)
    corners = np.sort(points, -2).reshape(*numbers.shape[:-1], 4)
    return np.concatenate([rng.integers(max(images or 1, 1), size=numbers[..., :-4].shape), corners], -1)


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
