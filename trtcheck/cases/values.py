"""From a recipe to tensors. A new distribution is one more row in a table."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from trtcheck.cases.rows import rows_of, stacked
from trtcheck.cases.space import Feed, Sizes, Space, show_number, spell
from trtcheck.core import DTYPES, WIDE_INTEGERS, Array, Case, ConfigError, Shape, Tensors, tensors
from trtcheck.core.extensions import blaming, import_code

# This is past 2**24, where float32 starts to skip integers, and far from where a sum of them overflows int32.
_WIDE_INTEGERS = 2**25 + 1
_POOLED = 2**16
_WINDOW = 2**21
_POOL_SIZE = _WINDOW + 2**18
OTHER_RANGE = "other range"
EXTREME = ("image", "large", "small", "constant", "inverted", OTHER_RANGE)
NON_FINITE = ("nan", "infinity")
ORDINARY = ("normal", "uniform", "negative")
WIDE = "wide"  # It stands in for the extreme ones where no graph tells which of them overflow.


@dataclass
class _Source:
    """Draws random numbers of one shape, each kind at most once."""

    rng: Generator
    shape: Shape

    @functools.cached_property
    def normal(self) -> Array:
        return self.rng.standard_normal(self.shape, np.float32)

    @functools.cached_property
    def unit(self) -> Array:
        return self.rng.random(self.shape, np.float32)

    def sprinkled(self, *special: float) -> Array:
        if self.normal.size:
            self.normal.flat[self.rng.integers(self.normal.size, size=len(special))] = special
        return self.normal


_POOL_SOURCE = _Source(np.random.default_rng(0), (_POOL_SIZE,))
_allocate: Callable[[int], Array] = functools.partial(np.empty, dtype=np.uint8)


def keep_pools_in(allocate: Callable[[int], Array]) -> None:
    """In page-locked memory, a window reaches the GPU with no copy on the host."""
    global _allocate
    _allocate = allocate


@functools.cache
def _pool(distribution: str) -> Array:
    _POOL_SOURCE.normal  # noqa: B018  Always drawn first, so that the order of cases changes no value.
    values = _FLOATS[distribution](_POOL_SOURCE)
    pool = _allocate(values.nbytes).view(np.float32)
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
        start = rng.integers(_POOL_SIZE - length)
        windows.append(_pool(distribution)[start : start + length])
    return (windows[0] if len(windows) == 1 else np.concatenate(windows)).reshape(shape)


_FLOATS: dict[str, Callable[[_Source], Any]] = {
    "normal": lambda draw: draw.normal,
    "uniform": lambda draw: draw.unit,
    "negative": lambda draw: -np.abs(draw.normal) - 0.01,
    "zeros": lambda draw: np.zeros(draw.shape, np.float32),
    "constant": lambda draw: np.full(draw.shape, draw.rng.uniform(0.3, 3) * draw.rng.choice([-1, 1]), np.float32),
    "sparse": lambda draw: draw.normal * (draw.unit < 0.05),
    "image": lambda draw: np.floor(draw.unit * 256),
    "wide": lambda draw: draw.normal * 10,
    "large": lambda draw: draw.normal * 1e3,
    "small": lambda draw: draw.normal * 1e-3,
    "nan": lambda draw: draw.sprinkled(math.nan),
    "infinity": lambda draw: draw.sprinkled(math.inf, -math.inf),
}
UNBOUNDED = tuple(name for name in _FLOATS if name not in (*NON_FINITE, WIDE))


def _between(rng: Generator, shape: Shape, low: Any, high: Any) -> Any:
    if isinstance(low, int):
        return rng.integers(low, high, shape, endpoint=True)
    return rng.uniform(low, high, shape)


# Each takes the lowest and the highest value. Integers and floats with a range share them.
_RANGED: dict[str, Callable[[Generator, Shape, Any, Any], Any]] = {
    "uniform": _between,
    "ends": lambda rng, shape, low, high: np.where(rng.permutation(math.prod(shape)).reshape(shape) % 2, low, high),
    "lowest": lambda rng, shape, low, high: np.full(shape, low),
    "highest": lambda rng, shape, low, high: np.full(shape, high),
    "constant": lambda rng, shape, low, high: np.full(shape, _between(rng, (), low, high)),
    "sparse": lambda rng, shape, low, high: np.where(
        rng.random(shape) < 0.05, _between(rng, shape, low, high), min(max(0 * low, low), high)
    ),
    "modest": lambda rng, shape, low, high: _between(rng, shape, max(low, min(-100, high)), min(high, max(100, low))),
}
# Lengths have their own names for those, from 1 to their limit.
_LENGTHS = {"ragged": "uniform", "full": "highest", "single": "lowest"}


def distributions(feed: Feed) -> tuple[str, ...]:
    """Gives those that suit the input, the ordinary one first."""
    if feed.kind == "mask":
        return _mask_distributions(feed)
    if feed.kind == "length":
        return tuple(_LENGTHS)
    if feed.kind == "offsets":
        return "rising", "repeating"
    if feed.values:
        return ("listed", *_each(feed.values)) if len(feed.values) > 1 else ("listed",)
    names = _spreads(feed)
    if feed.other_range:
        names += (OTHER_RANGE,)
    if feed.constants:
        names += ("compared",)
        if len(feed.sizes) <= 1:
            names += _each(feed.constants)
    return names


def _mask_distributions(feed: Feed) -> tuple[str, ...]:
    names = ["ragged", "left", "full", "single"]
    if feed.padding == "left":
        names = ["left", "full"]
    elif feed.padding == "right" or set(feed.sizes[1:-1]) - {1}:  # With a row for each query, it has no padded side.
        names.remove("left")
    if not feed.mask.is_sure:
        names.append("inverted")  # This is the other reading of its two values.
    return tuple(names)


def _each(values: Sequence[float]) -> tuple[str, ...]:
    return tuple(f"all {show_number(value)}" for value in values)


def _spreads(feed: Feed) -> tuple[str, ...]:
    ranged = tuple(name for name in _RANGED if name != "modest")
    if feed.kind == "positions":
        return ("counting", *ranged) if feed.range else ("counting", "uniform")
    if feed.range or feed.limit is not None:
        return ranged
    if DTYPES[feed.dtype].is_float:
        return UNBOUNDED
    if feed.dtype == "bool":
        return "uniform", "lowest", "highest"
    return ("modest", *ranged) if feed.dtype in WIDE_INTEGERS else tuple(_RANGED)


def distribution_of(feed: Feed, case: Case) -> str:
    return dict(case.values).get(feed.name) or next(iter(feed.distributions), "")


def extreme_inputs(space: Space, case: Case) -> list[str]:
    """Names the inputs whose values are far from their ordinary ones."""
    return [name for name, feed in space.feeds.items() if _is_extreme(feed, case)]


def _is_extreme(feed: Feed, case: Case) -> bool:
    distribution = distribution_of(feed, case)
    if feed.kind == "mask":  # One that is read the wrong way round hides whole rows.
        return distribution == "inverted" or (distribution == "full" and not feed.mask.is_sure)
    if feed.kind not in ("values", "boxes") or feed.values or feed.is_whole:
        return False
    if DTYPES[feed.dtype].is_float:
        return distribution not in (feed.distributions[0], *ORDINARY) or bool(case.offset)
    # An integer with a range, such as an index, has no extreme values.
    return "modest" in feed.distributions and distribution != feed.distributions[0]


def make_inputs(space: Space, case: Case) -> Tensors:
    """The arrays may share memory with other cases'. Copy one before changing it."""
    return stacked(functools.partial(_inputs, space), rows_of(space, case))


def _inputs(space: Space, case: Case) -> Tensors:
    sizes = space.resolve(dict(case.sizes))
    made: dict[str, Array] = {}
    kept: list[Array] = []  # Positions come last, since they count what the masks keep.
    for feed in sorted(space.feeds.values(), key=lambda feed: feed.kind == "positions"):
        made[feed.name] = np.asarray(_make(feed, sizes, case, kept), DTYPES[feed.dtype].numpy, order="C")
        if feed.kind == "mask" and len(feed.sizes) == 2:
            kept.append(made[feed.name] == feed.mask.keep)
    inputs = {name: made[name] for name in space.feeds}
    return _adjusted(space.adjust, inputs, case) if space.adjust else inputs


def shape_tensor(feed: Feed, sizes: Sizes) -> Array:
    return np.array(spell(feed.sizes, sizes), feed.dtype).reshape(feed.shape)


def _make(feed: Feed, sizes: Sizes, case: Case, kept: Sequence[Array]) -> Any:
    # Each input has a stream of its own, so that changing its recipe leaves the others as they were.
    rng = np.random.default_rng([case.seed, zlib.crc32(feed.name.encode())])
    shape = spell(feed.sizes, sizes)
    distribution = distribution_of(feed, case)
    size, span = spell((feed.limit or 0, feed.span), sizes)
    limit = size - span + 1
    match feed.kind:
        case "shape":
            return shape_tensor(feed, sizes)
        case "mask":
            return _mask(feed, distribution, rng, shape)
        case "positions":
            return _positions(feed, distribution, rng, shape, size, kept)
        case "length":
            lengths = _lengths(distribution, rng, shape, limit)
            if lengths.size > 1:  # Graphs take the padded size from the longest row.
                lengths.flat[rng.integers(lengths.size)] = limit
            return lengths
        case "offsets":
            # An offset that repeats makes an empty bag.
            repeats = distribution == "repeating" or shape[0] > limit
            starts = np.sort(rng.choice(max(limit, 1), shape[0], replace=repeats))
            starts[:1] = 0
            return starts
    if distribution in ("listed", "compared") or distribution.startswith("all "):
        return _listed(feed, distribution, rng, shape, limit)
    numbers = np.asarray(_numbers(feed, distribution, rng, shape, limit, case.offset))
    return _boxes(numbers, rng, limit, spell(feed.area, sizes)) if feed.kind == "boxes" else numbers


def _listed(feed: Feed, distribution: str, rng: Generator, shape: Shape, limit: int) -> Any:
    listed = feed.values or feed.constants
    if distribution == "listed":
        return rng.choice(listed, shape)
    if distribution != "compared":
        return np.full(shape, listed[_each(listed).index(distribution)])
    usual = _numbers(feed, _spreads(feed)[0], rng, shape, limit, 0.0)
    is_replaced = rng.random(shape) < 0.5
    if len(shape) > 1:  # One of the constants may be the padding token, which must not take up a whole row.
        is_replaced[..., :1] = False
    chosen = rng.choice(listed, shape)
    if feed.limit is not None:
        is_replaced &= chosen < limit
    return np.where(is_replaced, chosen, usual)


def _numbers(feed: Feed, distribution: str, rng: Generator, shape: Shape, limit: int, offset: float) -> Any:
    dtype = DTYPES[feed.dtype]
    low, high = feed.range or dtype.limits
    if distribution == OTHER_RANGE and feed.other_range:
        distribution = "uniform"
        low, high = feed.other_range
    if not dtype.is_float:
        if feed.limit is not None:
            low, high = max(low, 0), max(min(high, limit - 1), 0)
        elif not feed.range:
            low, high = max(low, -_WIDE_INTEGERS), min(high, _WIDE_INTEGERS)
        return _RANGED[distribution](rng, shape, int(min(low, high)), int(high))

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
    if offset:
        array = array + np.float32(offset)
    return np.clip(array, low, high) if feed.range or feed.dtype != "float32" else array


def _lengths(distribution: str, rng: Generator, shape: Shape, limit: int) -> Array:
    return np.asarray(_RANGED[_LENGTHS.get(distribution, "uniform")](rng, shape, min(1, limit), limit))


def _mask(feed: Feed, distribution: str, rng: Generator, shape: Shape) -> Any:
    """Every row keeps at least one place."""
    if not shape:
        return feed.mask.keep
    size = shape[-1]
    lengths = _lengths(distribution, rng, shape[:-1], size)[..., None]
    if distribution == "left":
        lengths.flat[:1] = rng.integers(1, max(size, 2))  # This makes sure that some row is padded.
        is_kept = np.arange(size) >= size - lengths
    elif distribution == "inverted":
        lengths.flat[:1] = size
        is_kept = np.arange(size) >= lengths
    else:
        is_kept = np.arange(size) < lengths
    return np.where(is_kept, feed.mask.keep, feed.mask.pad)


def _positions(feed: Feed, distribution: str, rng: Generator, shape: Shape, cached: int, kept: Sequence[Array]) -> Any:
    """They count the tokens that a mask keeps, or else go on from the cache."""
    mask = next((mask for mask in kept if mask.shape[1] >= shape[-1]), None)
    total = cached + shape[-1] if mask is None else mask.shape[1]
    low, high = feed.range or (0, max(total - 1, 0))
    if distribution != "counting":
        return _RANGED[distribution](rng, shape, int(low), int(high))
    counted = mask.cumsum(1) - 1 if mask is not None and shape[-2:-1] == mask.shape[:1] else np.arange(total)
    return np.broadcast_to(counted[..., total - shape[-1] :], shape).clip(low, high)


def _boxes(numbers: Array, rng: Generator, images: int, area: Shape) -> Array:
    """Gives two corners in order, after the index of an image if there are five columns."""
    if numbers.shape[-1:] not in ((4,), (5,)):
        return numbers
    points = numbers[..., -4:].reshape(*numbers.shape[:-1], 2, 2) * (area or 1)
    corners = np.sort(points, -2).reshape(*numbers.shape[:-1], 4)
    return np.concatenate([rng.integers(max(images, 1), size=numbers[..., :-4].shape), corners], -1)


def _adjusted(adjust: str, inputs: dict[str, Array], case: Case) -> dict[str, Array]:
    module, _, function = adjust.rpartition(":")
    copies = tensors.copied(inputs)
    with blaming(f"The adjust function {adjust}, called as function(inputs, rng),", ConfigError):
        returned = getattr(import_code(module), function)(copies, np.random.default_rng(case.seed))
        result = copies if returned is None else returned
        return {name: np.asarray(result[name], array.dtype, order="C") for name, array in inputs.items()}
