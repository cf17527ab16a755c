"""Rules about sizes that follow from the graph. They outrank the dimensions' names, and the reference outranks them."""

import graphlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtcheck.cases import formula
from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.space import CONFIGURED, NAMED, Dim, Feed, Sizes, Space
from trtcheck.core import CORNERS, DTYPES

DERIVED = "the graph needs it"
Equations = Sequence[tuple[str, str]]
Source = Callable[[Mapping[str, Sequence[int | str]]], Equations]
Runs = Callable[[Space, Sizes], bool]
_ROUNDS, _MOST_LISTED = 3, 1 << 22
_FEW_SIZES = 8


def with_formulas(declared: Space, equations_for: Source, runs: Runs) -> tuple[Space, Equations]:
    """The sizes that follow from others, and the equations that are left."""
    named = [dim for dim in declared.dims.values() if dim.reason == NAMED]
    space = loose = declared.with_dims(*(replace(dim, formula=None, reason="") for dim in named))
    equations: Equations = []
    # Inference gets further once it knows that two sizes are one.
    for _ in range(_ROUNDS if _may_have_rules(loose, runs) else 0):
        before, equations = space, equations_for(_symbolic_shapes(space))
        for name, text in equations:
            if name in space.dims and not space.dims[name].formula and space.dims[name].reason != CONFIGURED:
                ruled = _with_formula(space, name, text, DERIVED)
                space = ruled if ruled and not _has_a_counterexample(loose, name, text, runs) else space
        if space is before:
            break
    for dim in named:
        if not space.dims[dim.name].formula:
            space = _as_named(space, dim, runs)
    return space, equations


def with_valid_sizes(space: Space, equations: Equations, runs: Runs) -> Space:
    """Each dimension keeps the sizes that meet its equations, as where a pyramid's levels meet again."""
    ruled = space
    for dim in space.free:
        own = [text for left, text in equations if left == "0" and formula.names_in(text) == {dim.name}]
        if not own or dim.count > _MOST_LISTED:
            continue
        sizes: Any = np.array(dim.sizes)
        with np.errstate(divide="ignore"):
            holds = ~np.any([formula.evaluate(text, {dim.name: sizes}) for text in own], axis=0)
        if holds.any() and not holds.all():
            limited = dim.limited_to(sizes[holds].tolist(), DERIVED)
            outside = (size for size in (int(sizes[~holds][-1]), dim.opt) if limited.snap(size) != size)
            if not any(runs(ruled, ruled.corner("opt", **{dim.name: size})) for size in outside):
                ruled = ruled.with_dims(limited)
    return ruled if any(runs(ruled, ruled.corner(which)) for which in CORNERS) else space


def with_broadcasts(space: Space, runs: Runs) -> Space:
    """Tied batches of floats may also be one row against many. A mask or an index that broadcasts is no use."""
    firsts = {feed.sizes[0] for feed in space.feeds.values() if feed.sizes}
    firsts -= {feed.sizes[0] for feed in space.feeds.values() if feed.sizes and not _is_data(feed)}
    small, found = odd_sizes(space), []
    for dim in space.dims.values():
        if {dim.name, dim.formula} <= firsts and dim.reason not in (CONFIGURED, NAMED) and dim.formula in small:
            many = small[dim.formula]
            options = [{**small, dim.name: 1}, {**small, dim.formula: 1, dim.name: many}] if many > 1 else []
            fitting = [
                sizes for sizes in options if all(space.dims[name].snap(sizes[name]) == sizes[name] for name in sizes)
            ]
            found += [sizes for sizes in fitting if runs(space, sizes)]
    return replace(space, broadcasts=tuple(found))


def _is_data(feed: Feed) -> bool:
    return feed.kind == "values" and DTYPES[feed.dtype].is_float


def _may_have_rules(space: Space, runs: Runs) -> bool:
    """Inference takes a second or more. Where only a small batch varies, it is quicker to run each size."""
    varying = [dim for dim in space.free if dim.count > 1]
    if len(varying) != 1 or varying[0].count > _FEW_SIZES:
        return space.shape_count > 1
    return not all(runs(space, space.corner("opt", **{varying[0].name: size})) for size in varying[0].sizes)


def _symbolic_shapes(space: Space) -> dict[str, list[int | str]]:
    def spelt(size: int | str) -> int | str:
        size = space.leader(size)
        return space.dims[size].min if isinstance(size, str) and space.dims[size].count == 1 else size

    return {
        name: list(map(spelt, feed.shape if feed.kind == "shape" else feed.sizes)) for name, feed in space.feeds.items()
    }


def _with_formula(space: Space, name: str, text: str, reason: str) -> Space | None:
    """None if the profile then has no shape."""
    try:
        ruled = space.with_dims(replace(space.dims[name], formula=text, reason=reason))
    except graphlib.CycleError:
        return None
    return ruled if ruled.admits(ruled.corner("opt")) else None


def _has_a_counterexample(space: Space, name: str, text: str, runs: Runs) -> bool:
    """Whether a corner of the profile breaks the rule and runs, as it may by broadcasting."""
    corners = (space.corner(which) for which in CORNERS)
    return any(sizes[name] != formula.evaluate(text, space.resolve(sizes)) and runs(space, sizes) for sizes in corners)


def _as_named(space: Space, dim: Dim, runs: Runs) -> Space:
    """Exporters write `past + 1` for a mask that covers any number of new tokens, so other sums get a try."""
    assert dim.formula
    parts = sorted(formula.names_in(dim.formula) or ())
    others = [other.name for other in space.free if other.count > 1 and other.name not in (dim.name, *parts)]
    texts = {dim.formula: NAMED} | {f"{part} + {other}": DERIVED for part, other in itertools.product(parts, others)}
    options = [ruled for text, reason in texts.items() if (ruled := _with_formula(space, dim.name, text, reason))]
    # Sizes that differ from each other and from 1 tell the sums apart.
    telling = {other.name: max(other.opt, 2 + place) for place, other in enumerate(reversed(space.free))}
    working = (option for option in options if _is_tight(space, option.resolve(option.fit(telling)), dim, runs))
    return next(working, None) or _with_formula(space, dim.name, dim.formula, NAMED) or space


def _is_tight(space: Space, sizes: Sizes, dim: Dim, runs: Runs) -> bool:
    """A graph may take a mask that is too long, and cut it."""
    free = {other.name: sizes[other.name] for other in space.free}
    return runs(space, free) and not (free[dim.name] and runs(space, {**free, dim.name: free[dim.name] - 1}))
