"""Tries every size that the other cases have left out, or an even share of them in a bounded time."""

import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trtcheck.cases import formula
from trtcheck.cases.space import Dim, Sizes, Space
from trtcheck.cases.strategies import derive_seed
from trtcheck.checks.run import CheckRun
from trtcheck.config.settings import Defaults
from trtcheck.core import Call, Case
from trtcheck.core.results import SizesTried
from trtcheck.store import examples, writes

TryEach = Callable[[Iterable[Case]], Iterator[Call]]
SECONDS = 20.0
# An engine that compiles for each shape, or a heavy one that cannot finish, gets this share of the time so far.
_COSTLY_SHARE = 0.25
_LEAST_SECONDS = 1.0
TURNS = 1 << 16
"""A seed's remainder by this is its turn, which says where a sweep starts."""
_KEPT_SEEDS = 100


@dataclass(frozen=True)
class Progress:
    """A sweep that did not finish leaves this for the next run."""

    engine: str = ""
    """This is the digest of the engine that `tried` is about, with its runtime."""
    tried: dict[str, tuple[int, ...]] = field(default_factory=dict)
    levels: dict[str, int] = field(default_factory=dict)
    """It says for each seed how many levels there was time for."""


class Sweep:
    def __init__(self, run: CheckRun) -> None:
        self._run = run
        self._space = run.space()
        self._start = time.monotonic()
        self._dims = _swept(self._space)
        self._tried: dict[str, set[int]] = {dim.name: set() for dim in self._dims}
        self._impossible: dict[str, set[int]] = defaultdict(set)
        self._compiled: dict[tuple[str, int], Sizes] = {}

    def note(self, call: Call) -> None:
        """Extreme values may hide a fault, so their shape is only kept for another try."""
        sizes = self._space.resolve(dict(call.case.sizes))
        for name, tried in self._tried.items():
            if call.status == "ok" and call.category == "ordinary":
                tried.add(sizes[name])
            elif call.reached_engine and self._run.description.has_cache:
                self._compiled[name, sizes[name]] = dict(call.case.sizes)

    def run(self, try_each: TryEach) -> None:
        """Tries level after level while the next fits in the time. A seed that has run before gets as many again."""
        run = self._run
        seed = run.options.seed
        key = f"sweep {run.result.subject}"
        before = examples.recall(Progress, run.options.folders.examples, key) or Progress()
        known = before.levels.get(str(seed))
        every = max(map(depth, self._dims), default=-1) + 1
        start = time.monotonic()
        each = 0.0
        levels = 0
        while run.examples and levels < (known or every) and not run.is_overdue:
            due = [
                (dim, size)
                for dim in self._dims
                for size in level(dim, levels, seed)
                if size not in self._tried[dim.name]
            ]
            if each and not known and self._would_overrun(start, each, len(due)):
                break
            run.planned = sum(run.result.counts.values()) + len(due)
            began = time.monotonic()
            self._try(due, try_each)
            each = (time.monotonic() - began) / len(due) if due else each
            levels += 1

        ever = self._carry_on(key, before, levels) if 0 < levels < every else {}
        coverage = run.result.coverage.sizes
        for dim in self._dims:
            tried = self._tried[dim.name]
            valid = dim.count - len(self._impossible[dim.name] - tried)
            coverage[dim.name] = SizesTried(valid, len(tried), min(len(ever.get(dim.name, tried)), valid))
        shares = [_share(name, sizes) for name, sizes in coverage.items() if sizes.share < 1]
        if ever and shares:
            run.note(f"Sizes tried: {', '.join(shares)}. The next run goes on from there.")

    def _carry_on(self, key: str, before: Progress, levels: int) -> dict[str, tuple[int, ...]]:
        """Stores what the next run needs, and gives the sizes that this very engine has had in all runs."""
        run = self._run
        seed = run.options.seed
        engine = f"{run.session.engine_digest} {run.description.runtime} {run.profile.key}"
        earlier = before.tried if before.engine == engine else {}
        ever = {name: tuple(sorted(tried.union(earlier.get(name, ())))) for name, tried in self._tried.items()}
        recent = dict(list({**before.levels, str(seed): levels}.items())[-_KEPT_SEEDS:])
        run.writes.append(writes.example(key, asdict(Progress(engine, ever, recent))))
        if str(seed) not in before.levels:
            run.writes.append(writes.example(f"turn {run.target.folder.name}", (seed + 1) % TURNS))
        return ever

    def _try(self, due: Iterable[tuple[Dim, int]], try_each: TryEach) -> None:
        cases = {}
        for dim, size in due:
            if sizes := self._compiled.get((dim.name, size)) or _with_others_small(self._space, dim, size):
                cases[dim.name, size] = self._space.case(sizes, derive_seed(self._run.seed, dim.name, size))
            else:
                self._impossible[dim.name].add(size)
        for (name, size), call in zip(cases, try_each(cases.values()), strict=False):
            if call.status == "rejected":
                self._impossible[name].add(size)

    def _would_overrun(self, start: float, each: float, due: int) -> bool:
        """`each` is what a case of the last level took."""
        run = self._run
        spent = time.monotonic() - start
        seconds = SECONDS * max(run.examples / Defaults.examples, 0.25)
        left = sum(dim.count - len(self._tried[dim.name]) for dim in self._dims)
        if run.deadline is not None:
            seconds = (run.deadline - start) / 2
        elif run.description.has_cache or (self._space.is_heavy and spent + each * left > seconds):
            seconds = max(_COSTLY_SHARE * (start - self._start), _LEAST_SECONDS)
        return spent + each * due > seconds


def _share(name: str, sizes: SizesTried) -> str:
    earlier = f" ({sizes.in_all_runs / sizes.valid:.0%} with earlier runs)" if sizes.in_all_runs > sizes.tried else ""
    return f"{sizes.tried} of {sizes.valid} for {name}{earlier}"


def _swept(space: Space) -> list[Dim]:
    """Gives the free dimensions, and the sums of several, which reach sizes that no one of them does."""
    least, most = (space.resolve({dim.name: getattr(dim, end) for dim in space.free}) for end in ("min", "max"))
    sums = [
        dim.narrowed(max(dim.min, least[dim.name]), min(dim.max, most[dim.name]), 1, dim.reason)
        for dim in space.dims.values()
        if dim.formula and len(formula.names_in(dim.formula) or ()) > 1 and not set(dim.formula) & set("-*/")
    ]
    return [dim for dim in (*space.free, *sums) if dim.count > 1]


def depth(dim: Dim) -> int:
    """Gives the level that completes it."""
    return (dim.count - 1).bit_length()


def level(dim: Dim, number: int, turn: int) -> list[int]:
    """Gives the sizes that halve the gaps which the levels before it have left.

    After any level, the sizes so far are every nth one. Where they start goes by `turn`, so n turns in a row give all.
    """
    if number > depth(dim):
        return []
    stride = 1 << (depth(dim) - number)
    first = turn % (2 * stride) ^ stride if number else turn % stride
    return list(dim.sizes[first :: 2 * stride])


def _with_others_small(space: Space, dim: Dim, size: int) -> Sizes | None:
    """The others stay above 1, at which a wrong axis would broadcast. Gives None if no shape has that size."""
    pinned = space.with_dims(dim.limited_to([size], dim.reason))
    sizes = pinned.fit({other.name: other.snap(1, 1) if other.min < 2 else other.min for other in pinned.free})
    return sizes if pinned.admits(sizes) else None


def spread_over_pairs(space: Space, cases: Sequence[Case], seed: int) -> Iterator[Case]:
    """A case that brings no two dimensions to a new pair of quarters is moved to one."""
    rng = random.Random(seed)
    quarters = [(dim.name, *edges) for dim in space.varying for edges in _quarters(dim)]

    def pairs_of(sizes: Sizes) -> set[tuple[object, object]]:
        places = {dim.name: dim.index(sizes[dim.name]) for dim in space.varying}
        met = [(name, start, end) for name, start, end in quarters if start <= places[name] < end]
        return set(itertools.combinations(met, 2))

    missing = {(first, second) for first, second in itertools.combinations(quarters, 2) if first[0] != second[0]}
    for case in cases:
        sizes = dict(case.sizes)
        if missing and not missing & pairs_of(sizes):
            pair = rng.choice(sorted(missing))
            missing.remove(pair)
            moved = {name: rng.choice(space.dims[name].sizes[start:end]) for name, start, end in pair}
            fitted = space.fit(sizes | moved, moved)
            if space.admits(fitted):
                sizes = fitted
        missing -= pairs_of(sizes)
        yield case.resized(sizes)


def _quarters(dim: Dim) -> Iterator[tuple[int, int]]:
    """Gives where each starts and ends among the dimension's sizes. With fewer than four sizes, each is one."""
    return itertools.pairwise(sorted({math.ceil(quarter * dim.count / 4) for quarter in range(5)}))


def new_seed(cache: Path, folders: Sequence[Path]) -> int:
    """Gives a random seed, with the turn that comes after that of the last sweep which did not finish."""
    seed = random.SystemRandom().randrange(10**9)
    turns = (examples.recall(int, cache, f"turn {folder.name}") for folder in folders)
    return seed - seed % TURNS + next((turn for turn in turns if turn is not None), seed % TURNS)
