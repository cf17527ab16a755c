"""The cases that every run tries before the random ones, which almost never reach a bound."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.core import CORNERS, Case

TILES = (8, 16, 32, 64, 128)


def tile_edges(dim: Dim) -> list[int]:
    """The valid sizes on and to either side of the first multiple of each tile size that is in range."""
    multiples = (-(-max(dim.min, 1) // tile) * tile for tile in TILES)
    sizes = (dim.snap(multiple, side) for multiple in multiples if multiple <= dim.max + 1 for side in (-1, 0, 1))
    return sorted(set(sizes))


def odd_sizes(space: Space) -> Sizes:
    """Small, odd and unlike each other, so that no two axes can be mistaken for one another."""
    sizes: Sizes = {}
    for position, dim in enumerate(space.free):
        start = min((position * dim.count) // (3 * len(space.free)) + 1, dim.count - 1)
        options = [dim.nth(index) for index in range(start, min(start + 12, dim.count))]
        sizes[dim.name] = min(options, key=lambda size: (size % 2 == 0, size in sizes.values()))
    return space.fit(sizes)


def bounds(space: Space, seed: int) -> list[Case]:
    return _distinct(space, [space.case(space.corner(which), seed, which) for which in CORNERS])


def corners(space: Space, seed: int) -> list[Case]:
    """min, opt and max come first."""
    shapes = [case for case, _ in _shaped(space, seed)]
    return _distinct(
        space,
        [*bounds(space, seed), *shapes, *each_distribution(space, odd_sizes(space), seed), *_paddings(space, seed)],
    )


def openers(space: Space, seed: int) -> list[Case]:
    """The corners that are worth a context's first call: opt, and each dimension at its min and at 1."""
    wanted = {space.case(space.corner("opt"), seed), *(case for case, is_least in _shaped(space, seed) if is_least)}
    return [case for case in corners(space, seed) if case in wanted]


def _shaped(space: Space, seed: int) -> Iterator[tuple[Case, bool]]:
    for number, (label, sizes, is_least) in enumerate(_shapes(space), 1):
        yield space.case(sizes, seed + number, label), is_least


def _shapes(space: Space) -> Iterator[tuple[str, Sizes, bool]]:
    """A label, the sizes, and whether they have a dimension at its min or at 1."""
    varying = [dim for dim in space.free if dim.count > 1]
    small = odd_sizes(space)
    yield "odd sizes", small, False
    yield from (("one row against many", sizes, False) for sizes in space.broadcasts)
    for dim in varying:
        yield f"{dim.name} at its min", space.corner("opt", **{dim.name: dim.min}), True
        for words, size in (("at its max", dim.max), ("just under its max", dim.snap(dim.max, -1))):
            yield f"{dim.name} {words}", space.fit({**small, dim.name: size}, {dim.name}), False
        for size in (1, 2):
            if dim.snap(size) == size:
                yield f"{dim.name} {size}", space.fit({**small, dim.name: size}, {dim.name}), size == 1
    # All dimensions walk their edges at once, each from another start, so the shapes are not square.
    edges = {dim.name: sizes for dim in varying if (sizes := tile_edges(dim))}
    for step in range(max(map(len, edges.values()), default=0)):
        walked = {name: sizes[(step + 4 * place) % len(sizes)] for place, (name, sizes) in enumerate(edges.items())}
        yield "tile edges", space.fit({**small, **walked}), False


def each_distribution(space: Space, sizes: Sizes, seed: int) -> Iterator[Case]:
    """Each input through all its distributions while the others are ordinary; with many inputs, all at once."""
    base = space.case(sizes, seed)
    choices = [[(feed.name, name) for name in feed.distributions[1:]] for feed in space.feeds.values()]
    rows: list[tuple[tuple[str, str], ...]] = (
        [(choice,) for choice in itertools.chain(*choices)] if len(choices) <= 4 else []
    )
    rows += [tuple(filter(None, row)) for row in itertools.zip_longest(*choices)]
    return (replace(base, values=row) for row in rows)


def _paddings(space: Space, seed: int) -> Iterator[Case]:
    """With each dimension at 1, as in a step of generation, where engines take another kernel."""
    for dim in (dim for dim in space.free if dim.count > 1 and dim.snap(1) == 1):
        case = space.case(space.fit({**odd_sizes(space), dim.name: 1}, {dim.name}), seed)
        for name in ("left", "full"):
            masks = (feed for feed in space.feeds.values() if feed.kind == "mask" and name in feed.distributions[1:])
            if values := tuple((feed.name, name) for feed in masks):
                yield replace(case, values=values)


def _distinct(space: Space, cases: list[Case]) -> list[Case]:
    unique: dict[object, Case] = {}
    for case in cases:
        if space.admits(dict(case.sizes)):
            unique.setdefault((case.sizes, case.values), case)
    return list(unique.values())
