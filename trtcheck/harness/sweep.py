"""Trying every size that the other cases have left out, or an even share of them in a bounded time."""

import time
from collections.abc import Callable, Sequence

from trtcheck.cases import sweep
from trtcheck.cases.space import Dim, Sizes
from trtcheck.cases.strategies import derive_seed
from trtcheck.config.settings import Defaults
from trtcheck.core import Call, Case, SizesTried
from trtcheck.harness.run import CheckRun
from trtcheck.records import sweeps

Attempt = Callable[[Case, Case | None], Call]
SECONDS = 20.0
# An engine that compiles for each shape would always use them up. It gets this share of what the check has taken.
_COMPILING_SHARE, _LEAST_SECONDS = 0.25, 1.0


class Sweep:
    def __init__(self, run: CheckRun) -> None:
        self._run, self._space, self._start = run, run.space(), time.monotonic()
        self._dims = sweep.swept(self._space)
        self._tried: dict[str, set[int]] = {dim.name: set() for dim in self._dims}
        self._impossible: dict[str, set[int]] = {dim.name: set() for dim in self._dims}
        self._compiled: dict[tuple[str, int], Sizes] = {}

    def note(self, call: Call) -> None:
        """Extreme values may hide a fault, so their shape is only kept for another try."""
        if call.case.sample or not call.reached_engine:
            return
        sizes = self._space.resolve(dict(call.case.sizes))
        for name, tried in self._tried.items():
            if call.status == "ok" and call.standing == "ordinary":
                tried.add(sizes[name])
            elif self._run.description.has_cache:
                self._compiled[name, sizes[name]] = dict(call.case.sizes)

    def run(self, attempt: Attempt) -> None:
        """A seed that has run before gets as many levels as it had then."""
        run, seed = self._run, str(self._run.options.seed)
        before = sweeps.recall(run.options.folders.examples, run.result.subject)
        every = max(map(sweep.depth, self._dims), default=-1) + 1
        start, seconds, done, levels = time.monotonic(), self._seconds(), 0, 0
        while run.examples and levels < before.levels.get(seed, every) and not run.is_overdue:
            due = [(dim, size) for dim in self._dims for size in sweep.level(dim, levels, run.options.seed)]
            due = [(dim, size) for dim, size in due if size not in self._tried[dim.name]]
            if done and seed not in before.levels and (time.monotonic() - start) * (1 + len(due) / done) > seconds:
                break
            self._try(due, attempt)
            done, levels = done + len(due), levels + 1
        ever = self._carry_on(before, levels) if 0 < levels < every else {}
        for dim in self._dims:
            tried = self._tried[dim.name]
            valid = dim.count - len(self._impossible[dim.name] - tried)
            run.result.sizes[dim.name] = SizesTried(valid, len(tried), min(len(ever.get(dim.name, tried)), valid))
        if ever and (shares := ", ".join(_share(*entry) for entry in run.result.sizes.items() if entry[1].share < 1)):
            run.result.notes.append(f"Sizes tried: {shares}. The next run goes on from there.")

    def _try(self, due: Sequence[tuple[Dim, int]], attempt: Attempt) -> None:
        cases = [self._case(dim, size) for dim, size in due]
        for (dim, size), case, upcoming in zip(due, cases, [*cases[1:], None], strict=False):
            if not self._run.is_overdue and (not case or attempt(case, upcoming).status == "rejected"):
                self._impossible[dim.name].add(size)

    def _case(self, dim: Dim, size: int) -> Case | None:
        sizes = self._compiled.get((dim.name, size)) or sweep.with_others_small(self._space, dim, size)
        return self._space.case(sizes, derive_seed(self._run.seed, dim.name, size)) if sizes else None

    def _carry_on(self, before: sweeps.Progress, levels: int) -> dict[str, tuple[int, ...]]:
        """Store what the next run needs. Gives the sizes that this very engine has had in all runs."""
        run, seed = self._run, self._run.options.seed
        engine = f"{run.suite.engine_digest} {run.description.runtime} {run.profile.key}"
        earlier = before.tried if before.engine == engine else {}
        ever = {name: tuple(sorted(tried.union(earlier.get(name, ())))) for name, tried in self._tried.items()}
        progress = sweeps.Progress(engine, ever, {**before.levels, str(seed): levels})
        run.writes.append(sweeps.remember(run.result.subject, progress))
        if str(seed) not in before.levels:
            run.writes.append(sweeps.end_turn(run.target.folder, seed))
        return ever

    def _seconds(self) -> float:
        run, now = self._run, time.monotonic()
        if run.deadline is not None:
            return (run.deadline - now) / 2
        if run.description.has_cache:
            return max(_COMPILING_SHARE * (now - self._start), _LEAST_SECONDS)
        return SECONDS * max(run.examples / Defaults.examples, 0.25)


def _share(name: str, sizes: SizesTried) -> str:
    earlier = f" ({sizes.in_all_runs / sizes.valid:.0%} with earlier runs)" if sizes.in_all_runs > sizes.tried else ""
    return f"{sizes.tried} of {sizes.valid} for {name}{earlier}"
