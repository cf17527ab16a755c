"""Every size of each dimension, and every pair of dimensions in each pair of their quarters."""

import itertools
import random
from collections.abc import Iterator, Sequence

from trtcheck.cases import formula
from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.core import Case

_BANDS = 4


def swept(space: Space) -> list[Dim]:
    """The free dimensions, and the sums of several, which reach sizes that no one of them does."""
    least, most = (space.resolve({dim.name: getattr(dim, end) for dim in space.free}) for end in ("min", "max"))
    sums = [
        dim.narrowed(max(dim.min, least[dim.name]), min(dim.max, most[dim.name]), 1, dim.reason)
        for dim in space.dims.values()
        if dim.formula and len(formula.names_in(dim.formula) or ()) > 1 and not set(dim.formula) & set("-*/")
    ]
    return [dim for dim in (*space.free, *sums) if dim.count > 1]


def depth(dim: Dim) -> int:
    """The level that completes it."""
    return (dim.count - 1).bit_length()


def level(dim: Dim, number: int, turn: int) -> list[int]:
    """The sizes that halve the gaps which the levels before it have left.

    After any level, the sizes so far are every nth one. Where they start goes by `turn`, so n turns in a row give all.
    """
    if number > depth(dim):
        return []
    stride = 1 << (depth(dim) - number)
    first = turn % (2 * stride) ^ stride if number else turn % stride
    return list(dim.sizes[first :: 2 * stride])


def with_others_small(space: Space, dim: Dim, size: int) -> Sizes | None:
    """Above 1, at which a wrong axis would broadcast. None if no shape has that size."""
    pinned = space.with_dims(dim.limited_to([size], dim.reason))
    sizes = pinned.fit({other.name: other.snap(1, 1) if other.min < 2 else other.min for other in pinned.free})
    return sizes if pinned.admits(sizes) else None


def spread_over_pairs(space: Space, cases: Sequence[Case], seed: int) -> Iterator[Case]:
    """A case that brings no two dimensions to a new pair of quarters is moved to one."""
    dims, rng = [dim for dim in space.free if dim.count > 1], random.Random(seed)
    bands = {dim.name: _bands(dim) for dim in dims}

    def pairs_of(sizes: Sizes) -> set[tuple[tuple[str, int], ...]]:
        places = [(dim.name, dim.index(sizes[dim.name]) * len(bands[dim.name]) // dim.count) for dim in dims]
        return set(itertools.combinations(places, 2))

    every = [[(name, band) for band in range(len(sizes))] for name, sizes in bands.items()]
    missing = {pair for first, second in itertools.combinations(every, 2) for pair in itertools.product(first, second)}
    for case in cases:
        sizes = dict(case.sizes)
        if missing and not missing & pairs_of(sizes):
            missing.remove(pair := rng.choice(sorted(missing)))
            moved = {name: rng.choice(bands[name][band]) for name, band in pair}
            if space.admits(fitted := space.fit({**sizes, **moved}, set(moved))):
                sizes = fitted
        missing -= pairs_of(sizes)
        yield case.resized(sizes)


def _bands(dim: Dim) -> list[Sequence[int]]:
    count = min(_BANDS, dim.count)
    edges = [-(-band * dim.count // count) for band in range(count + 1)]
    return [dim.sizes[start:end] for start, end in itertools.pairwise(edges)]
