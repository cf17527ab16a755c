"""Hypothesis strategies for recipes."""

import itertools
import zlib
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from trtcheck.cases.corners import TILES
from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.core import Case

_BASE = 64


def below(limit: int) -> st.SearchStrategy[int]:
    """Draws 0 to `limit` - 1, evenly and shrinking toward 0.

    It is drawn in small digits: in a wide range Hypothesis favours the low end, and mixes in constants
    from whatever modules happen to be loaded, so that a seed would not repeat a run.
    """
    if limit <= _BASE:
        return st.integers(0, limit - 1)
    digits = st.tuples(below(-(-limit // _BASE)), st.integers(0, _BASE - 1))
    return digits.map(lambda pair: (pair[0] * _BASE + pair[1]) % limit)


def _small(dim: Dim, least: int) -> st.SearchStrategy[int]:
    return below(min(dim.count, max(least, dim.count // 8))).map(dim.nth)


def _size(dim: Dim) -> st.SearchStrategy[int]:
    if dim.count == 1:
        return st.just(dim.min)
    anywhere = below(dim.count).map(dim.nth)
    near_a_tile = st.builds(
        lambda size, tile, side: dim.snap(size // tile * tile, side),
        anywhere,
        st.sampled_from(TILES),
        st.sampled_from((0, 1, -1)),
    )
    return st.one_of(anywhere, _small(dim, 8), near_a_tile, st.sampled_from((dim.min, dim.opt, dim.max)))


def sizes(space: Space) -> st.SearchStrategy[Sizes]:
    """In a heavy profile only one dimension at a time is large. The corners and `spread_over_pairs` have the rest."""
    drawn = st.tuples(*map(_size, space.free))
    if space.is_heavy and space.varying:
        rows = ([_size(dim) if dim is large else _small(dim, 3) for dim in space.free] for large in space.varying)
        drawn = st.one_of([st.tuples(*row) for row in rows])
    names = [dim.name for dim in space.free]
    return drawn.map(lambda row: space.fit(dict(zip(names, row, strict=True)))).filter(space.admits)


def _recipes(space: Space) -> st.SearchStrategy[Case]:
    # The ordinary distribution is the sharpest test, so it gets about two draws in five.
    choices = [
        st.sampled_from(
            [None] * (2 * len(feed.distributions) // 3) + [(feed.name, name) for name in feed.distributions[1:]]
        )
        for feed in space.feeds.values()
        if len(feed.distributions) > 1
    ]
    return st.builds(
        lambda drawn, values: replace(space.case(drawn, 1), values=tuple(filter(None, values))),
        sizes(space),
        st.tuples(*choices),
    )


def cases(space: Space) -> st.SearchStrategy[Case]:
    return st.builds(replace, _recipes(space), seed=below(_BASE**3))


def derive_seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def generation(examples: int, **more: Any) -> hypothesis.settings:
    """Every setting is spelt out: in CI, Hypothesis's own profile would repeat the same cases every night."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
        **more,
    )


def draw_cases(space: Space, count: int, seed: int) -> list[Case]:
    """Gives `count` different cases, the same for the same seed."""
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @generation(count + 10)
    @hypothesis.given(_recipes(space))
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    # Hypothesis starts with its simplest cases, which the corners cover already.
    # It stops early in a small space, where recipes then come again with other seeds.
    recipes = itertools.islice(itertools.cycle(reversed(drawn)), count)
    return [replace(case, seed=derive_seed(seed, number)) for number, case in enumerate(recipes)]
