"""The search for a failing case on one context: corners, samples, generated cases, then every size."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.cases.strategies import derive_seed, draw_cases
from trtcheck.checks.run import CheckRun
from trtcheck.checks.sweep import Sweep, spread_over_pairs
from trtcheck.core import Call, Case, ConfigError, Finding, Shape, Verdict
from trtcheck.failures.failure import Failure
from trtcheck.failures.tries import has_failed
from trtcheck.session.session import LONGEST_HISTORY


def require_taken(call: Call) -> Call:
    if call.case.sample and call.status == "rejected":
        raise ConfigError(f"{call.case.sample}: this sample is rejected: {call.verdict.reason} Correct or remove it.")
    return call


class Search:
    def __init__(self, run: CheckRun, *, sweeps: bool = False) -> None:
        self._run, self._space, self._session = run, run.space(), run.session
        self._lengths, self._sweep = Lengths(run), Sweep(run) if sweeps else None
        self.passed: list[Call] = []
        self._coarsest: tuple[float, list[Call]] = 0.0, []
        """This is the largest error that rounding explains and the cap refuses, with the calls that led to it."""

    def run(self) -> None:
        """Fails the check on a finding, or if too few cases could be checked."""
        run = self._run
        self._session.restart()
        self._try_all()
        if calls := self._coarsest[1]:
            # Shrinking would make its error smaller. It is needed only if the call is right by itself.
            alone = run.replay([calls[-1].case])
            raise Failure(alone) if has_failed(alone) else run.history_failure(calls)
        self._lengths.report()
        first = next((call for call in self._session.history if call.verdict.unchecked), None)
        if first and not run.has_checked_enough:
            verdict = replace(first.verdict, findings=[Finding("unchecked", "", first.verdict.reason)])
            raise Failure([first.with_verdict(verdict)], remarks=[run.advice])
        run.require_a_check()

    def _try_all(self) -> None:
        run, typical = self._run, self._run.result.coverage.typical_error
        # The bounds get the same values in every run, so that two runs' errors can be compared.
        first = corners.bounds(self._space, 0)
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the engine's context is created.
            drawing = helper.submit(draw_cases, self._space, run.examples + 2, derive_seed(run.seed, 0))
            for call in map(self._try, first):
                typical |= {
                    name: max(score.error, typical.get(name, 0.0)) for name, score in call.verdict.scores.items()
                }
        # Samples come first, since no time budget may take one away.
        fixed = [*self._session.samples(run.profile.index), *corners.corners(self._space, run.seed)[len(first) :]]
        for done, (case, upcoming) in enumerate(itertools.zip_longest(fixed, fixed[1:])):
            if run.is_overdue and not case.sample:
                left = f"{len(fixed) - done} corners, and all generated cases"
                run.result.not_checked.append(f"{left}: the time budget is spent")
                return
            self._try(case, upcoming)
        self._lengths.steer(self._try)
        cases = itertools.pairwise(itertools.chain(self._generated(drawing.result()), [None]))
        generated = self._try_generated(cases, run.examples)
        if self._sweep and run.has_checked_enough:
            self._sweep.run(self._try)
        if run.is_open_ended:
            generated += self._try_generated(cases, math.inf)
        if run.deadline is not None:
            run.result.notes.append(f"In its share of the time budget: every corner and {generated} generated cases.")

    def _try_generated(self, cases: Iterator[tuple[Case | None, Case | None]], wanted: float) -> int:
        generated = 0
        while generated < wanted and not self._run.is_overdue:
            case, upcoming = next(cases, (None, None))
            if not case:
                break
            generated += self._try(case, upcoming).reached_engine
        return generated

    def _generated(self, first: list[Case]) -> Iterator[Case]:
        """Gives more than were asked for, so that a rejected case can be drawn again."""
        run = self._run
        yield from spread_over_pairs(self._space, first, run.seed)
        for batch in itertools.count(1) if run.is_open_ended else range(1, 3):
            yield from draw_cases(self._space, max(run.examples, 10), derive_seed(run.seed, batch))

    def _try(self, case: Case, upcoming: Case | None = None) -> Call:
        try:
            call = require_taken(self._run.call(case, upcoming))
        except Failure as failure:
            call = failure.call
            if not call.is_too_coarse:
                raise
            # The search goes on, so that the setting which accepts the worst accepts them all.
            error = max(score.relative.error for score in call.verdict.scores.values())
            self._coarsest = max(self._coarsest, (error, list(failure.calls)), key=lambda entry: entry[0])
            self._session.history[-1] = call.with_verdict(Verdict()).lightened()
        if call.status == "ok" and len(self.passed) < LONGEST_HISTORY:
            self.passed.append(call)
        self._lengths.note(call)
        if self._sweep:
            self._sweep.note(call)
        return call


_BISECTIONS = 16


class Lengths:
    """Steers the outputs whose size depends on the data to their extremes, and says which lengths they had."""

    def __init__(self, run: CheckRun) -> None:
        self._run, self._space = run, run.space()
        self._shapes: dict[str, dict[object, set[Shape]]] = {name: {} for name in run.setup.data_dependent}
        """They go by output, and then by the sizes of the inputs."""

    def note(self, call: Call) -> None:
        if call.status != "ok" or call.case.sample:
            return
        for name in self._shapes.keys() & call.shapes.keys():
            self._shapes[name].setdefault(call.case.sizes, set()).add(call.shapes[name])

    def steer(self, attempt: Callable[[Case], Call]) -> None:
        """Shifts the float inputs until each has been empty, single and at its largest."""
        for name in self._shapes:

            def is_empty(case: Case, offset: float, name: str = name) -> bool | None:
                shapes = attempt(replace(case, offset=offset)).shapes
                return 0 in shapes[name] if name in shapes else None

            for which in ("max", "opt"):
                case = self._space.case(self._space.corner(which), self._run.seed)
                ends = {offset: is_empty(case, offset) for offset in (0.0, -8.0, 8.0)}
            empty, full = (next((at for at, was in ends.items() if was is wanted), None) for wanted in (True, False))
            for _ in range(_BISECTIONS):
                if empty is None or full is None or 1 in self._lengths(name):
                    break
                middle = (empty + full) / 2
                empty, full = (empty, middle) if is_empty(case, middle) is False else (middle, full)

    def report(self) -> None:
        result = self._run.result
        for name in filter(self._shapes.get, self._shapes):
            if not (lengths := self._lengths(name)):
                result.coverage.unexercised.append(f"the shape of {name!r} depends on the data, and no data changed it")
                continue
            words = ((0, "empty"), (1, "single"))
            small = ", ".join(f"{word} {'reached' if size in lengths else 'not reached'}" for size, word in words)
            result.notes.append(f"{name!r} had {len(lengths)} lengths from {min(lengths)} to {max(lengths)}: {small}.")

    def _lengths(self, name: str) -> set[int]:
        """They are counted along the axes that have differed between two calls with the same sizes."""
        groups = self._shapes[name].values()
        columns = (enumerate(zip(*shapes, strict=False)) for shapes in groups)
        axes = {axis for column in columns for axis, sizes in column if len(set(sizes)) > 1}
        shapes = (shape for group in groups for shape in group if axes)
        return {math.prod(size for axis, size in enumerate(shape) if axis in axes) for shape in shapes}
