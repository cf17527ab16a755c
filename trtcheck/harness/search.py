"""The search for a failing case on one context: corners, samples, generated cases, then every size."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from trtcheck.cases import corners
from trtcheck.cases.strategies import derive_seed, draw_cases
from trtcheck.cases.sweep import spread_over_pairs
from trtcheck.core import Call, Case, Finding, Verdict
from trtcheck.core.errors import ConfigError
from trtcheck.execution.describing import sample_cases
from trtcheck.harness.failure import fail, report
from trtcheck.harness.lengths import Lengths
from trtcheck.harness.run import NO_INPUTS, CheckRun
from trtcheck.harness.sequence import CallSequence
from trtcheck.harness.sweep import Sweep

_LONGEST_HISTORY = 2000


def try_case(run: CheckRun, sequence: CallSequence, case: Case, upcoming: Case | None = None) -> Call:
    call = sequence.call(case, upcoming)
    if sequence.failed:
        fail(run, sequence.calls)
    return _unless_rejected(call)


def _unless_rejected(call: Call) -> Call:
    case = call.case
    if case.sample and call.status == "rejected":
        raise ConfigError(
            f"{case.sample}: the reference rejects this sample: {call.verdict.reason} Correct or remove it."
        )
    return call


class Search:
    def __init__(self, run: CheckRun, *, sweeps: bool = False) -> None:
        self._run, self._space, self._sequence = run, run.space(), CallSequence(run)
        self._lengths, self._sweep = Lengths(run), Sweep(run) if sweeps else None
        self.passed: list[Call] = []
        self._coarsest: tuple[float, list[Call]] = 0.0, []
        """The largest error that rounding explains and the cap refuses, with the calls that led to it."""

    def run(self) -> None:
        """Fails the check on a finding, or if too few cases could be checked."""
        run = self._run
        self._try_all()
        self._report_coarsest()
        self._lengths.report()
        first = next((call for call in self._sequence.calls if call.verdict.unchecked), None)
        if first and not run.tally.is_enough:
            run.yield_to_the_first(NO_INPUTS)
            verdict = dataclasses.replace(first.verdict, findings=[Finding("unchecked", "", first.verdict.reason)])
            report(run, [first.with_verdict(verdict)], remark=run.advice)
        run.require_a_check()

    def _report_coarsest(self) -> None:
        """Shrinking would make its error smaller. It is needed only if the call is right by itself."""
        if calls := self._coarsest[1]:
            alone = CallSequence(self._run, counted=False).call(calls[-1].case)
            if alone.failed:
                report(self._run, [alone])
            fail(self._run, calls)

    def _try_all(self) -> None:
        run = self._run
        # The bounds get the same values in every run, so that two runs' errors can be compared.
        first = corners.bounds(self._space, 0)
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the worker creates its context.
            drawing = helper.submit(draw_cases, self._space, run.examples + 2, derive_seed(run.seed, 0))
            tried = list(map(self._try, first))
        for call in tried:
            for name, score in call.verdict.scores.items():
                run.result.typical_error[name] = max(run.result.typical_error.get(name, 0.0), score.error)
        rest = corners.corners(self._space, run.seed)[len(first) :]
        samples = run.ask(sample_cases, run.profile.index) if run.target.settings.samples else []
        # Samples come first, since no time budget may take one away.
        for done, (case, upcoming) in enumerate(itertools.pairwise([*samples, *rest, None])):
            assert case
            if run.is_overdue and not case.sample:
                run.result.not_checked.append(
                    f"{len(rest) + len(samples) - done} corners, and all generated cases: the time budget is spent"
                )
                return
            self._try(case, upcoming)
        self._lengths.steer(self._try)
        cases = itertools.pairwise(itertools.chain(self._generated(drawing.result()), [None]))
        generated = self._try_generated(cases, run.examples)
        if self._sweep and run.tally.is_enough:
            self._sweep.run(self._try)
        generated += self._try_generated(cases, math.inf) if run.is_open_ended else 0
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
        """More than were asked for, so that a rejected case can be drawn again."""
        run = self._run
        yield from spread_over_pairs(self._space, first, run.seed)
        for batch in itertools.count(1) if run.is_open_ended else range(1, 3):
            yield from draw_cases(self._space, max(run.examples, 10), derive_seed(run.seed, batch))

    def _try(self, case: Case, upcoming: Case | None = None) -> Call:
        if len(self._sequence.calls) >= _LONGEST_HISTORY:  # Any longer, and a failure could not be replayed in time.
            self._sequence = CallSequence(self._run)
        call = _unless_rejected(self._sequence.call(case, upcoming))
        if call.is_too_coarse:  # The search goes on, so that the setting which accepts the worst accepts them all.
            error = max(score.relative.error for score in call.verdict.scores.values())
            self._coarsest = max(self._coarsest, (error, list(self._sequence.calls)), key=lambda entry: entry[0])
            self._sequence.calls[-1] = call.with_verdict(Verdict()).lightened()
        elif call.failed:
            fail(self._run, self._sequence.calls)
        if call.status == "ok" and len(self.passed) < _LONGEST_HISTORY:
            self.passed.append(call)
        self._lengths.note(call)
        if self._sweep:
            self._sweep.note(call)
        return call
