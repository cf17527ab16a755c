"""The search for a failing case: earlier failures, then corners, samples, generated cases and every size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from trtcheck.cases import corners
from trtcheck.cases.strategies import derive_seed, draw_cases
from trtcheck.checks.known import cases_at_the_ends
from trtcheck.checks.run import CheckRun, Lacking, Skipped
from trtcheck.checks.sweep import Sweep, spread_over_pairs
from trtcheck.core import Call, Case, ConfigError, Finding, Shape, Verdict
from trtcheck.failures.failure import Failure, Replay
from trtcheck.failures.replaying import by_stored_outputs, cases_of
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.session.session import LONGEST_HISTORY
from trtcheck.store import bundles, examples, writes
from trtcheck.store.goldens import StoredCase

_BISECTIONS = 16
_CASES_OF_A_POOL = 64


def _failure_key(run: CheckRun) -> str:
    return f"{run.result.check} {run.result.subject}"


def remember_failure(run: CheckRun, failure: Failure) -> None:
    run.writes.append(writes.example(_failure_key(run), [asdict(call.case) for call in failure.calls]))


def try_last_failure(run: CheckRun) -> None:
    cases = examples.recall(tuple[Case, ...], run.options.folders.examples, _failure_key(run))
    if cases and all(_is_still_valid(run, case) for case in cases):
        _retry(run, run.replay, cases)


def _is_still_valid(run: CheckRun, case: Case) -> bool:
    if case.sample or case.profile >= len(run.description.profiles):
        return False
    space = run.session.space(case.profile)
    offered = {(feed.name, name) for feed in space.feeds.values() for name in feed.distributions}
    return space.admits(dict(case.sizes)) and offered.issuperset(case.values)


def try_pinned(run: CheckRun) -> None:
    """A check of plain calls tries the bundles of all such checks. Any other tries its own."""
    is_plain = run.check.plain_calls
    for manifest in sorted(run.target.pinned.glob(f"*/{bundles.MANIFEST}")):
        folder = manifest.parent
        bundle = bundles.FORMAT.read(manifest)
        if bundle.engine != run.target.name:
            continue
        owner = run.options.checks.get(bundle.check)
        if not owner and is_plain:
            reason = f"the pinned bundle {folder.name}: no check {bundle.check!r} is installed"
            run.leave_out(reason)
            if run.options.strict:
                raise Lacking(reason, f"Install the package that adds it, or delete {folder}.")
        elif owner and (owner.name == run.check.name or (owner.plain_calls and is_plain)):
            _try_bundle(run, folder, bundles.read(folder))


def _try_bundle(run: CheckRun, folder: Path, bundle: bundles.Bundle) -> None:
    is_plain = run.check.plain_calls
    cases = cases_of(run.session, folder, bundle)
    # A sequence belongs to the profile that it ends on, and an experiment to the one that it starts from.
    if cases[-1 if is_plain else 0].profile != run.profile.index:
        return
    run.note(f"The pinned bundle {folder.name} was tried.")
    by_outputs = by_stored_outputs(run.session, folder, bundle) if is_plain and not run.target.reference else None
    try:
        _retry(run, by_outputs or run.replay, cases)
    except Skipped as skip:
        run.leave_out(f"the pinned bundle {folder.name}: {skip.summary}")
    except Failure as failure:
        if run.check.searches and not by_outputs:
            raise
        remark = f"These calls are pinned. If the change is meant, delete {folder}."
        stored = (bundle.golden or StoredCase("")) if by_outputs else None
        raise Failure(failure.calls, remarks=[remark], stored=stored) from None


def _retry(run: CheckRun, replay: Replay, cases: Sequence[Case]) -> None:
    """A failure that takes several calls may show on only some fresh contexts."""
    calls = try_again(run.session, replay, cases, 1 if len(cases) == 1 else 6)
    run.count(*calls)
    if has_failed(calls):
        raise run.history_failure(calls)


def require_taken(call: Call) -> Call:
    if call.case.sample and call.status == "rejected":
        raise ConfigError(f"{call.case.sample}: this sample is rejected: {call.verdict.reason} Correct or remove it.")
    return call


class Search:
    """Tries new cases, all on one context."""

    def __init__(self, run: CheckRun) -> None:
        self._run = run
        self._space = run.space()
        self._sweep = Sweep(run)
        self._lengths = [_Lengths(name) for name in run.setup.data_dependent]
        self._passed: list[Call] = []
        self._coarsest: Sequence[Call] = ()
        """These calls led to the largest error that rounding explains and the cap refuses."""

    def run(self, *, sweeps: bool = False) -> list[Call]:
        """Gives the calls that have passed. It fails the check on a finding, or if too few could be checked."""
        run = self._run
        run.session.restart()
        self._try_all(sweeps)
        if self._coarsest:
            # Shrinking would make its error smaller. It is needed only if the call is right by itself.
            alone = run.replay([self._coarsest[-1].case])
            raise Failure(alone) if has_failed(alone) else run.history_failure(self._coarsest)
        for lengths in self._lengths:
            lengths.report(run)
        for call in run.session.history:
            if call.verdict.unchecked and not run.has_checked_enough:
                verdict = replace(call.verdict, findings=[Finding("unchecked", "", call.verdict.reason)])
                raise Failure([call.with_verdict(verdict)], remarks=[run.advice])
        run.require_a_check()
        return self._passed

    def _try_all(self, sweeps: bool) -> None:
        run, space = self._run, self._space
        typical = run.result.coverage.typical_error
        # The bounds get the same values in every run, so that two runs' errors can be compared.
        bounds = corners.bounds(space, 0)
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the engine's context is created.
            drawing = helper.submit(draw_cases, space, run.examples + 2, derive_seed(run.seed, 0))
            for case in bounds:
                for name, score in self._try(case).verdict.scores.items():
                    typical[name] = max(score.error, typical.get(name, 0.0))

        # Samples come first, since no time budget may take one away.
        fixed = [*run.session.samples(run.profile.index), *cases_at_the_ends(run)]
        fixed += corners.corners(space, run.seed)[len(bounds) :]
        run.planned = len(bounds) + len(fixed) + run.examples
        if left := len(fixed) - sum(1 for _ in self._try_each(fixed)):
            run.leave_out(f"{left} corners, and all generated cases: the time budget is spent")
            return
        for lengths in self._lengths:
            lengths.steer(run, self._try)

        calls = self._try_each(_in_new_pools(self._generated(drawing.result())))
        reached = (1 for call in calls if call.reached_engine)
        generated = sum(itertools.islice(reached, run.examples))
        if sweeps and run.has_checked_enough:
            self._sweep.run(self._try_each)
        if run.is_open_ended:
            generated += sum(reached)
        if run.deadline is not None:
            run.note(f"In its share of the time budget: every corner and {generated} generated cases.")

    def _generated(self, first: list[Case]) -> Iterator[Case]:
        """Gives more than were asked for, so that a rejected case can be drawn again."""
        run = self._run
        yield from spread_over_pairs(self._space, first, run.seed)
        batches = itertools.count(1) if run.is_open_ended else (1, 2)
        for batch in batches:
            yield from draw_cases(self._space, max(run.examples, 10), derive_seed(run.seed, batch))

    def _try_each(self, cases: Iterable[Case]) -> Iterator[Call]:
        """Tries each case while the next is made ready, until the time budget is spent."""
        for case, upcoming in itertools.pairwise(itertools.chain(cases, [None])):
            assert case
            if self._run.is_overdue and not case.sample:
                return
            yield self._try(case, upcoming)

    def _try(self, case: Case, upcoming: Case | None = None) -> Call:
        try:
            call = require_taken(self._run.call(case, upcoming))
        except Failure as failure:
            call = failure.call
            if not call.is_too_coarse:
                raise
            # The search goes on, so that the setting which accepts the worst accepts them all.
            self._coarsest = max(self._coarsest, list(failure.calls), key=_last_error)
            self._run.session.history[-1] = call.with_verdict(Verdict()).lightened()
        if call.status == "ok" and len(self._passed) < LONGEST_HISTORY:
            self._passed.append(call)
        if not case.sample:
            self._sweep.note(call)
            for lengths in self._lengths:
                lengths.note(call)
        return call


def _in_new_pools(cases: Iterable[Case]) -> Iterator[Case]:
    """A long search must not go on with the same few rows."""
    for number, case in enumerate(cases):
        yield replace(case, pool=case.pool and case.pool + number // _CASES_OF_A_POOL)


def _last_error(calls: Sequence[Call]) -> float:
    return max(score.relative.error for score in calls[-1].verdict.scores.values()) if calls else 0.0


class _Lengths:
    """Steers an output whose size depends on the data to its extremes, and says which lengths it had."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shapes: dict[object, set[Shape]] = defaultdict(set)
        """They go by the sizes of the inputs."""

    def note(self, call: Call) -> None:
        if call.status == "ok" and self._name in call.shapes:
            self._shapes[call.case.sizes].add(call.shapes[self._name])

    def steer(self, run: CheckRun, attempt: Callable[[Case], Call]) -> None:
        """Shifts the float inputs until the output has been empty, single and at its largest."""
        space = run.space()

        def is_empty(offset: float) -> bool | None:
            shape = attempt(replace(case, offset=offset)).shapes.get(self._name)
            return None if shape is None else 0 in shape

        for which in ("max", "opt"):
            case = space.case(space.corner(which), run.seed)
            offsets: dict[bool | None, float] = {}  # They go by whether the output is empty there.
            for offset in (0.0, -8.0, 8.0):
                offsets.setdefault(is_empty(offset), offset)
        for _ in range(_BISECTIONS):
            if True in offsets and False in offsets and 1 not in self._seen():
                middle = (offsets[True] + offsets[False]) / 2
                offsets[is_empty(middle) is not False] = middle

    def report(self, run: CheckRun) -> None:
        if lengths := self._seen():
            empty, single = ("reached" if length in lengths else "not reached" for length in (0, 1))
            span = f"{len(lengths)} lengths from {min(lengths)} to {max(lengths)}"
            run.note(f"{self._name!r} had {span}: empty {empty}, single {single}.")
        elif self._shapes:
            line = f"the shape of {self._name!r} depends on the data, and no data changed it"
            run.result.coverage.unexercised.append(line)

    def _seen(self) -> set[int]:
        """Gives the lengths, along the axes that have differed between two calls with the same sizes."""
        groups = self._shapes.values()
        axes = {
            axis for shapes in groups for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1
        }
        shapes = itertools.chain(*groups) if axes else ()
        return {math.prod(size for axis, size in enumerate(shape) if axis in axes) for shape in shapes}
