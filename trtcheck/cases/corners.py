"""The cases that every run tries before the random ones, which almost never reach a bound."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.core import CORNERS, Case

TILES = (8, 16, 32, 64, 128)


def _tile_edges(dim: Dim) -> list[int]:
    """Gives the valid sizes on and to either side of the first multiple of each tile size that is in range."""
    multiples = (-(-max(dim.min, 1) // tile) * tile for tile in TILES)
    sizes = (dim.snap(multiple, side) for multiple in multiples if multiple <= dim.max + 1 for side in (-1, 0, 1))
    return sorted(set(sizes))


def odd_sizes(space: Space) -> Sizes:
    """Gives sizes that are small, odd and unlike each other, so that no two axes can be mistaken for one another."""
    sizes: Sizes = {}
    for position, dim in enumerate(space.free):
        start = min(position * dim.count // (3 * len(space.free)) + 1, dim.count - 1)
        options = dim.sizes[start : start + 12]
        sizes[dim.name] = min(options, key=lambda size: (size % 2 == 0, size in sizes.values()))
    return space.fit(sizes)


def bounds(space: Space, seed: int) -> list[Case]:
    return _distinct(space, [space.case(space.corner(which), seed, which) for which in CORNERS])


def corners(space: Space, seed: int) -> list[Case]:
    """The profile's min, opt and max come first."""
    odd = odd_sizes(space)
    cases = bounds(space, seed)
    cases += (space.case(sizes, own, label) for own, (label, sizes) in enumerate(_shapes(space, odd), seed + 1))
    cases += (replace(space.case(sizes, seed), values=values) for sizes, values in _values(space, odd) if values)
    return _distinct(space, cases)


def openers(space: Space, seed: int) -> list[Case]:
    """Gives the corners that are worth a context's first call: opt, and each dimension at its min and at 1."""
    opt = space.case(space.corner("opt"), seed)
    return [case for case in corners(space, seed) if case == opt or case.label.endswith((" at its min", " 1"))]


def _shapes(space: Space, odd: Sizes) -> Iterator[tuple[str, Sizes]]:
    """Gives each set of sizes after its label."""
    yield "odd sizes", odd
    for sizes in space.broadcasts:
        yield "one row against many", sizes
    for dim in space.varying:
        yield f"{dim.name} at its min", space.corner("opt", **{dim.name: dim.min})
        chosen = {"at its max": dim.max, "just under its max": dim.snap(dim.max, -1), "1": 1, "2": 2}
        for words, size in chosen.items():
            if dim.takes(size):
                yield f"{dim.name} {words}", space.fit(odd | {dim.name: size}, {dim.name})
    # All dimensions walk their edges at once, each from another start, so the shapes are not square.
    edges = {dim.name: own for dim in space.varying if (own := _tile_edges(dim))}
    for step in range(max(map(len, edges.values()), default=0)):
        walked = {name: own[(step + 4 * place) % len(own)] for place, (name, own) in enumerate(edges.items())}
        yield "tile edges", space.fit(odd | walked)


def _values(space: Space, odd: Sizes) -> Iterator[tuple[Sizes, tuple[tuple[str, str], ...]]]:
    """Gives sizes and distributions. A few inputs go through theirs one by one, and any number all at once."""
    choices = [[(feed.name, name) for name in feed.distributions[1:]] for feed in space.feeds.values()]
    if len(choices) <= 4:
        for choice in itertools.chain(*choices):
            yield odd, (choice,)
    for row in itertools.zip_longest(*choices):
        yield odd, tuple(filter(None, row))
    # Masks also get each dimension at 1, as in a step of generation, where engines take another kernel.
    masks = [feed for feed in space.feeds.values() if feed.kind == "mask"]
    for dim, name in itertools.product(space.varying, ("left", "full")):
        if dim.takes(1):
            values = tuple((feed.name, name) for feed in masks if name in feed.distributions[1:])
            yield space.fit(odd | {dim.name: 1}, {dim.name}), values


def _distinct(space: Space, cases: list[Case]) -> list[Case]:
    unique: dict[object, Case] = {}
    for case in cases:
        if space.admits(dict(case.sizes)):
            unique.setdefault((case.sizes, case.values), case)
    return list(unique.values())
