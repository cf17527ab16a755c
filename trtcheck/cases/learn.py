"""Rules about sizes that only running the reference shows: ties, sums, multiples and limits."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from trtcheck.cases import derive
from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.core import CORNERS

LEARNED = "the reference rejects other sizes"
_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class LearnedSpace:
    space: Space
    refusals: dict[str, str]
    """Why the reference rejects the profile's own min, opt or max."""
    is_usable: bool = True
    """The reference runs at some shape."""


def learn(declared: Space, refusal: Callable[[Space, Sizes], str | None], equations_for: derive.Source) -> LearnedSpace:
    """`refusal` runs the reference on ordinary values of the given sizes."""
    answers: dict[frozenset[tuple[str, int]], str | None] = {}

    def ask(space: Space, sizes: Sizes) -> str | None:
        if (key := frozenset(space.resolve(sizes).items())) not in answers:
            answers[key] = refusal(space, sizes)
        return answers[key]

    def is_taken(space: Space, sizes: Sizes) -> bool:
        return not ask(space, sizes)

    tied, equations = derive.with_formulas(declared, equations_for, is_taken)
    refusals = {which: reason for which in CORNERS if (reason := ask(tied, tied.corner(which)))}
    space = derive.with_valid_sizes(tied, equations, is_taken)

    def runs(sizes: Sizes) -> bool:
        return space.admits(sizes) and is_taken(space, sizes)

    # A size of 1 broadcasts, which would hide that two sizes have to be equal.
    opt = space.corner("opt")
    above_one = space.fit({name: max(size, 3) for name, size in opt.items()})
    base = next(filter(runs, [above_one, opt, space.corner("max"), space.corner("min"), *_round_sizes(space)]), None)
    if base is None:
        return LearnedSpace(space, refusals, is_usable=False)
    return LearnedSpace(_Learner(space, base, runs, look_for_limits=bool(refusals)).learn(), refusals)


def _round_sizes(space: Space) -> Iterable[Sizes]:
    for step in (32, 64, 14):
        yield space.fit({dim.name: max(dim.opt // step, 1) * step for dim in space.free})


class _Learner:
    def __init__(self, space: Space, base: Sizes, runs: Callable[[Sizes], bool], look_for_limits: bool) -> None:
        self._space, self._base, self._runs, self._look_for_limits = space, base, runs, look_for_limits
        self._free = space.free

    def learn(self) -> Space:
        steps = {dim.name: self._step([dim]) for dim in self._free if dim.count > 1 and not dim.only}
        stuck = [dim for dim in self._free if steps.get(dim.name, 1) is None]
        for dim in stuck:
            self._try_a_sum(dim)
        stuck = [dim for dim in stuck if not self._space.dims[dim.name].formula]
        for dim in stuck:
            steps[dim.name] = self._step([dim])
        stuck = [dim for dim in stuck if not steps[dim.name]]
        while stuck:
            leader, *others = stuck
            # A Reshape with -1 lets one of two batch axes move alone, now and then.
            twins = [dim for dim in self._space.free if dim not in stuck and _corners(dim) == _corners(leader)]
            group, steps[leader.name] = self._companions(leader, others + twins)
            self._tie(leader, group[1:])
            stuck = [dim for dim in others if dim not in group]
        for dim in self._space.free:
            if step := steps.get(dim.name):
                self._narrow(dim, step)
        return self._space

    def _works(self, changes: Sizes, space: Space | None = None) -> bool:
        """Whether the reference runs with these sizes, and the others at the base or as the rules have them."""
        space = space or self._space
        free = space.fit({dim.name: changes.get(dim.name, self._base[dim.name]) for dim in space.free}, set(changes))
        sizes = space.resolve(free)
        return all(sizes[name] == size for name, size in changes.items()) and self._runs(
            {dim.name: sizes[dim.name] for dim in self._free}
        )

    def _step(self, group: Sequence[Dim], space: Space | None = None) -> int | None:
        """The smallest stride at which these dimensions can move together, to each of a few places."""
        dim, base = group[0], self._base[group[0].name]

        def works(size: int) -> bool:
            return self._works({other.name: size for other in group}, space)

        for step in (step for step in _STEPS if step % dim.step == 0):
            for sizes in self._places(dim, step):
                # A stride is a rule only if a size that it skips is rejected.
                skipped = [base + (sizes[0] - base) * part // step for part in {dim.step, step // 2, step - dim.step}]
                if all(map(works, sizes)) and (step == dim.step or not all(map(works, skipped))):
                    return step
        return None

    def _places(self, dim: Dim, step: int) -> list[list[int]]:
        """Sets of sizes, of which one has to work. Behind several strides, only a far one shows the multiple."""

        def within(counts: Iterable[int]) -> list[int]:
            sizes = [size for count in counts if dim.min <= (size := self._base[dim.name] + count * step) <= dim.max]
            return [size for size in sizes if size > 1] or (sizes if step == dim.step else [])

        near = within((-1, 1, -2, 2, -3, 3, -4, 4))[:3]
        if self._look_for_limits:  # One side may lie beyond the limit.
            return list(filter(None, (near, within((-1, -2, -3)), within((1, 2, 3)))))
        return [near + (within((-11, 11, -21, 21)) if dim.min > 1 else [])[:2]] if near else []

    def _try_a_sum(self, dim: Dim) -> None:
        """A profile's corners agree with each other, so they show which sums and multiples are worth a try."""
        others = [other for other in self._space.free if other.name != dim.name]
        texts = [
            (f"{first.name} + {second.name}", max(first, second, key=lambda part: part.count))
            for first, second in itertools.combinations(others, 2)
            if all(getattr(first, which) + getattr(second, which) == getattr(dim, which) for which in CORNERS)
        ]
        for other in others:
            factor, gap = dim.max // max(other.max, 1), dim.max - other.max
            if factor > 1 and all(getattr(other, which) * factor == getattr(dim, which) for which in CORNERS):
                texts.append((f"{other.name} * {factor}", other))
            if gap > 0 and all(getattr(other, which) + gap == getattr(dim, which) for which in CORNERS):
                texts.append((f"{other.name} + {gap}", other))
        for text, part in texts[:8]:
            space = self._space.with_dims(replace(dim, formula=text, reason=LEARNED))
            twins = [other for other in space.free if _corners(other) == _corners(part)]
            if self._step([part], space) or self._step(twins, space):
                self._space = space
                return

    def _companions(self, leader: Dim, others: Sequence[Dim]) -> tuple[list[Dim], int | None]:
        """The fewest dimensions that have to move along with the leader."""
        group = [leader, *(dim for dim in others if self._base[dim.name] == self._base[leader.name])]
        step = self._step(group) if len(group) > 1 else None
        if not step:
            return [leader], None
        axis = {size: axis for feed in self._space.feeds.values() for axis, size in enumerate(feed.sizes)}
        smaller = [
            [dim for dim in group if axis[dim.name] == axis[leader.name]],
            *([leader, dim] for dim in group[1:9]),
        ]
        for subset in smaller:
            if 1 < len(subset) < len(group) and (subset_step := self._step(subset)):
                return subset, subset_step
        return group, step

    def _tie(self, leader: Dim, followers: Sequence[Dim]) -> None:
        tied = (replace(dim, formula=leader.name, reason=LEARNED) for dim in followers)
        self._space = self._space.with_dims(*tied)

    def _narrow(self, dim: Dim, step: int) -> None:
        base = self._base[dim.name]
        down, up = (base - dim.min) // step, (dim.max - base) // step
        if self._look_for_limits:
            down, up = (self._reach(dim, base, stride, most) for stride, most in ((-step, down), (step, up)))
        low, high = base - down * step, base + up * step
        if (low, high, step) != (dim.min, dim.max, dim.step):
            self._space = self._space.with_dims(dim.narrowed(low, high, step, LEARNED))

    def _reach(self, dim: Dim, base: int, stride: int, most: int) -> int:
        """How many strides from the base the reference still runs, by bisection."""
        if self._works({dim.name: base + most * stride}):
            return most
        good, bad = 0, most
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._works({dim.name: base + middle * stride}) else (good, middle)
        return good


def _corners(dim: Dim) -> tuple[int, int, int]:
    return dim.min, dim.opt, dim.max
