"""Calls on one fresh context, with their history."""

from collections.abc import Iterable

from trtcheck.core import Call, Case
from trtcheck.execution.trials import trial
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
        self._fresh = False
        if self._counted:
            self._run.count(call)
        if call.reached_engine:
            self.calls.append(call)
        return call

    def fails(self, cases: Iterable[Case]) -> bool:
        """Make the calls up to the first failure."""
        return any(self.call(case).failed for case in cases)
