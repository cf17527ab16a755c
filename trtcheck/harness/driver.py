"""Driving one context through cases, and remembering its history."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from trtcheck.core.case import Case
from trtcheck.core.verdict import Verdict
from trtcheck.execution.trials import trial
from trtcheck.harness.job import Job


@dataclass(frozen=True)
class Step:
    case: Case
    verdict: Verdict


class Driver:
    """A fresh context. `steps` are the calls that reached the engine."""

    def __init__(self, job: Job, counted: bool = True) -> None:
        self._job, self._counted, self._fresh = job, counted, True
        self.steps: list[Step] = []

    @property
    def failed(self) -> bool:
        return bool(self.steps) and self.steps[-1].verdict.status == "failed"

    def run(self, case: Case, upcoming: Case | None = None) -> Verdict:
        """The worker gets `upcoming` ready while this case runs."""
        verdict = self._job.verdict(trial, case, self._fresh, upcoming)
        self._fresh = False
        if self._counted:
            self._job.count(case, verdict)
        if verdict.status not in ("rejected", "over budget"):
            self.steps.append(Step(case, verdict))
        return verdict

    def fails(self, cases: Iterable[Case]) -> bool:
        """Run the cases up to the first failure."""
        return any(self.run(case).status == "failed" for case in cases)
