"""Rules about sizes that no one has declared: ties, sums, multiples and limits.

The graph's equations outrank the dimensions' names, and running the reference outranks both.
"""

import bisect
import functools
import graphlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtcheck.cases import formula
from trtcheck.cases.space import CONFIGURED, NAMED, Dim, Sizes, Space
from trtcheck.core import CORNERS

DERIVED = "the graph needs it"
LEARNED = "the reference rejects other sizes"
Equations = Sequence[tuple[str, str]]
Inference = Callable[[Mapping[str, Sequence[int | str]]], Equations]
Runs = Callable[[Space, Sizes], bool]
_ROUNDS = 3
_FEW_SIZES = 8
_MOST_LISTED = 1 << 22
_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 64, 128)


@dataclass(frozen=True)
class LearnedSpace:
    space: Space
    refusals: dict[str, str]
    """It says why the reference rejects the profile's own min, opt or max."""
    is_usable: bool = True
    """The reference runs at some shape."""


def learn(declared: Space, refusal: Callable[[Space, Sizes], str | None], infer: Inference) -> LearnedSpace:
    """`refusal` runs the reference on ordinary values of the given sizes."""
    # Sizes that are all spelt out make the same inputs under any rules.
    answer = functools.cache(lambda sizes: refusal(declared, dict(sizes)))

    def ask(space: Space, sizes: Sizes) -> str | None:
        return answer(frozenset(space.resolve(sizes).items()))

    def runs(space: Space, sizes: Sizes) -> bool:
        return not ask(space, sizes)

    tied, equations = _with_formulas(declared, infer, runs)
    refusals = {which: reason for which in CORNERS if (reason := ask(tied, tied.corner(which)))}
    space = _with_valid_sizes(tied, equations, runs)

    opt = space.corner("opt")
    # A size of 1 broadcasts, which would hide that two sizes have to be equal.
    starts = [space.fit({name: max(size, 3) for name, size in opt.items()}), *map(space.corner, ("opt", "max", "min"))]
    starts += [space.fit({dim.name: max(dim.opt // step, 1) * step for dim in space.free}) for step in (32, 64, 14)]
    for base in starts:
        if space.admits(base) and runs(space, base):
            return LearnedSpace(_Experiments(space, base, runs, has_limits=bool(refusals)).learn(), refusals)
    return LearnedSpace(space, refusals, is_usable=False)


def _with_formulas(declared: Space, infer: Inference, runs: Runs) -> tuple[Space, Equations]:
    """Gives the space with the formulas of the graph and of the names, and the equations that are left."""
    space = loose = declared.without_named_formulas()
    equations: Equations = []
    rounds = _ROUNDS if _may_have_rules(loose, runs) else 0
    for _ in range(rounds):  # Inference gets further once it knows that two sizes are one.
        before = space
        equations = infer(_symbolic_shapes(space))
        for name, text in equations:
            dim = space.dims.get(name)
            if dim and not dim.formula and dim.reason != CONFIGURED:
                ruled = _with_formula(space, name, text, DERIVED)
                if ruled and not _has_a_counterexample(loose, name, text, runs):
                    space = ruled
        if space is before:
            break
    for name, dim in declared.dims.items():
        if dim.formula and dim.reason == NAMED and not space.dims[name].formula:
            space = _as_named(space, name, dim.formula, runs)
    return space, equations


def _may_have_rules(space: Space, runs: Runs) -> bool:
    """Inference takes a second or more. Where only a small batch varies, it is quicker to run each size."""
    if len(space.varying) != 1:
        return bool(space.varying)
    (dim,) = space.varying
    return dim.count > _FEW_SIZES or not all(runs(space, space.corner("opt", **{dim.name: size})) for size in dim.sizes)


def _symbolic_shapes(space: Space) -> dict[str, list[int | str]]:
    def spelt(size: int | str) -> int | str:
        size = space.leader(size)
        return space.dims[size].min if isinstance(size, str) and space.dims[size].count == 1 else size

    return {name: list(map(spelt, feed.input_shape)) for name, feed in space.feeds.items()}


def _with_formula(space: Space, name: str, text: str, reason: str) -> Space | None:
    """Gives None if the profile then has no shape."""
    try:
        ruled = space.with_dims(replace(space.dims[name], formula=text, reason=reason))
    except graphlib.CycleError:
        return None
    return ruled if ruled.admits(ruled.corner("opt")) else None


def _has_a_counterexample(space: Space, name: str, text: str, runs: Runs) -> bool:
    """A corner of the profile may break the rule and still run, by broadcasting."""
    corners = map(space.corner, CORNERS)
    return any(sizes[name] != formula.evaluate(text, space.resolve(sizes)) and runs(space, sizes) for sizes in corners)


def _as_named(space: Space, name: str, text: str, runs: Runs) -> Space:
    """Exporters write `past + 1` for a mask that covers any number of new tokens, so other sums get a try."""
    parts = sorted(formula.names_in(text) or ())
    others = [dim.name for dim in space.varying if dim.name not in (name, *parts)]
    as_named = _with_formula(space, name, text, NAMED)
    sums = [_with_formula(space, name, f"{part} + {other}", DERIVED) for part in parts for other in others]
    # Sizes that differ from each other and from 1 tell the sums apart.
    telling = {dim.name: max(dim.opt, place) for place, dim in enumerate(reversed(space.free), 2)}
    for option in filter(None, [as_named, *sums]):
        resolved = option.resolve(option.fit(telling))
        sizes = {key: resolved[key] for key in reversed(telling)}
        # A graph may take a mask that is too long, and cut it.
        if runs(space, sizes) and not (sizes[name] and runs(space, sizes | {name: sizes[name] - 1})):
            return option
    return as_named or space


def _with_valid_sizes(space: Space, equations: Equations, runs: Runs) -> Space:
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
            outside = (size for size in (int(sizes[~holds][-1]), dim.opt) if not limited.takes(size))
            if not any(runs(ruled, ruled.corner("opt", **{dim.name: size})) for size in outside):
                ruled = ruled.with_dims(limited)
    return ruled if any(runs(ruled, ruled.corner(which)) for which in CORNERS) else space


@dataclass
class _Experiments:
    """Moves the dimensions away from sizes that the reference takes, alone and together."""

    start: Space
    base: Sizes
    runs: Runs
    has_limits: bool
    """The reference has rejected a corner of the profile."""

    def learn(self) -> Space:
        space = self.start
        steps = {dim.name: self._step(space, dim) for dim in space.varying if not dim.only}
        stuck = [space.dims[name] for name in steps if not steps[name]]
        for dim in stuck:
            space = self._with_a_sum(space, dim)
        steps |= {dim.name: self._step(space, dim) for dim in stuck if dim in space.free}
        stuck = [dim for dim in stuck if dim in space.free and not steps[dim.name]]
        while stuck:
            leader, *others = stuck
            # A Reshape with -1 lets one of two batch axes move alone, now and then.
            twins = [dim for dim in _twins(space, leader) if dim not in stuck]
            followers, steps[leader.name] = self._followers(space, leader, others + twins)
            space = space.with_dims(*(replace(dim, formula=leader.name, reason=LEARNED) for dim in followers))
            stuck = [dim for dim in others if dim not in followers]
        for dim in space.free:
            if step := steps.get(dim.name):
                space = self._narrowed(space, dim, step)
        return space

    def _works(self, space: Space, group: Sequence[Dim], size: int) -> bool:
        """Runs the reference with the group at this size, and the others at the base or as the rules have them."""
        changes = {dim.name: size for dim in group}
        sizes = space.resolve(space.fit(self.base | changes, changes))
        free = {name: sizes[name] for name in self.base}
        return changes.items() <= sizes.items() and self.start.admits(free) and self.runs(self.start, free)

    def _step(self, space: Space, *group: Dim) -> int | None:
        """Gives the smallest stride at which these dimensions can move together, to each of a few places."""
        dim = group[0]
        base = self.base[dim.name]

        def all_work(sizes: list[int]) -> bool:
            return all(self._works(space, group, size) for size in sizes)

        for step in _STEPS:
            if step % dim.step:
                continue
            for sizes in filter(None, self._places(dim, step)):
                # A stride is a rule only if a size that it skips is rejected.
                skipped = [base + (sizes[0] - base) * part // step for part in {dim.step, step // 2, step - dim.step}]
                if all_work(sizes) and (step == dim.step or not all_work(skipped)):
                    return step
        return None

    def _places(self, dim: Dim, step: int) -> list[list[int]]:
        """Gives lists of sizes, of which one has to work throughout."""

        def within(*counts: int) -> list[int]:
            moved = (self.base[dim.name] + count * step for count in counts)
            sizes = [size for size in moved if dim.min <= size <= dim.max]
            return [size for size in sizes if size > 1] or (sizes if step == dim.step else [])

        near = within(-1, 1, -2, 2, -3, 3, -4, 4)[:3]
        if self.has_limits:  # One side may lie beyond the limit.
            return [near, within(-1, -2, -3), within(1, 2, 3)]
        if near and dim.min > 1:  # Behind several strides, only a far size shows the multiple.
            near += within(-11, 11, -21, 21)[:2]
        return [near]

    def _with_a_sum(self, space: Space, dim: Dim) -> Space:
        """A profile's corners agree with each other, so they show which sums and multiples are worth a try."""
        others = [other for other in space.free if other is not dim]
        formulas = [
            (f"{first.name} + {second.name}", max(first, second, key=lambda part: part.count))
            for first, second in itertools.combinations(others, 2)
            if dim.corners == tuple(map(operator.add, first.corners, second.corners))
        ]
        for other in others:
            factor = dim.max // max(other.max, 1)
            if factor > 1 and dim.corners == tuple(size * factor for size in other.corners):
                formulas.append((f"{other.name} * {factor}", other))
            gap = dim.max - other.max
            if gap > 0 and dim.corners == tuple(size + gap for size in other.corners):
                formulas.append((f"{other.name} + {gap}", other))
        for text, part in formulas[:8]:
            ruled = space.with_dims(replace(dim, formula=text, reason=LEARNED))
            if self._step(ruled, part) or self._step(ruled, *_twins(ruled, part)):
                return ruled
        return space

    def _followers(self, space: Space, leader: Dim, others: Sequence[Dim]) -> tuple[list[Dim], int | None]:
        """Gives the fewest dimensions that have to move along with the leader, and their stride."""
        alike = [dim for dim in others if self.base[dim.name] == self.base[leader.name]]
        step = self._step(space, leader, *alike) if alike else None
        if not step:
            return [], None
        axes = {size: axis for feed in space.feeds.values() for axis, size in enumerate(feed.sizes)}
        on_its_axis = [dim for dim in alike if axes[dim.name] == axes[leader.name]]
        for subset in (on_its_axis, *([dim] for dim in alike[:8])):
            if 0 < len(subset) < len(alike) and (subset_step := self._step(space, leader, *subset)):
                return subset, subset_step
        return alike, step

    def _narrowed(self, space: Space, dim: Dim, step: int) -> Space:
        base = self.base[dim.name]

        def works(size: int) -> bool:
            return self._works(space, [dim], size)

        def limit(end: int, stride: int) -> int:
            """Gives the first size from this end of the profile at which the reference runs."""
            if not self.has_limits or end == base or works(end):
                return end
            return end + stride * bisect.bisect_left(range(end, base, stride), True, lo=1, key=works)

        low = limit(dim.min + (base - dim.min) % step, step)
        high = limit(dim.max - (dim.max - base) % step, -step)
        if (low, high, step) == (dim.min, dim.max, dim.step):
            return space
        return space.with_dims(dim.narrowed(low, high, step, LEARNED))


def _twins(space: Space, dim: Dim) -> list[Dim]:
    return [other for other in space.free if other.corners == dim.corners]
