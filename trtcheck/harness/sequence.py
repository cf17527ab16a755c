"""Calls on one fresh context, with their history."""

from collections.abc import Iterable

from trtcheck.core import FATAL, Call, Case
from trtcheck.execution.trials import prepare_only, trial
from trtcheck.harness.engine_worker import ReferenceCrash
from trtcheck.harness.run import CheckRun


class CallSequence:
    """`calls` are those that reached the engine."""

    def __init__(self, run: CheckRun, *, counted: bool = True) -> None:
        self._run, self._counted, self._fresh = run, counted, True
        self.calls: list[Call] = []

    @property
    def failed(self) -> bool:
        return bool(self.calls) and self.calls[-1].failed

    def call(self, case: Case, upcoming: Case | None = None) -> Call:
        """The worker gets `upcoming` ready while this case runs."""
        call = self._run.attempt(trial, case, self._run.check.assessment(), fresh=self._fresh, upcoming=upcoming)
        if upcoming and any(finding.kind in FATAL for finding in call.verdict.findings) and self._crashes(upcoming):
            return self.call(case)
        self._fresh = False
        if self._counted:
            self._run.count(call)
        if call.reached_engine:
            self.calls.append(call)
        return call

    def fails(self, cases: Iterable[Case]) -> bool:
        """Make the calls up to the first failure."""
        return any(self.call(case).failed for case in cases)

    def _crashes(self, upcoming: Case) -> bool:
        """Whether it was the reference, at work on the next case, that ended the worker."""
        moved = len(self._run.suite.worker.moved_to_cpu)
        try:
            self._run.ask(prepare_only, upcoming)
        except ReferenceCrash:
            return True
        return len(self._run.suite.worker.moved_to_cpu) > moved
