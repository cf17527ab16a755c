"""Checks that run a set of cases together in the worker, and compare the engine with itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trtcheck.core.case import Case
from trtcheck.core.verdict import Verdict
from trtcheck.execution.station import Station
from trtcheck.harness.driver import Step
from trtcheck.harness.failure import report
from trtcheck.harness.job import Job, crash_verdict
from trtcheck.worker.client import Crash

# It gives a verdict for each case, or the reason why it does not apply.
Experiment = Callable[[Station, Sequence[Case]], list[Verdict] | str]


def attempt(job: Job, experiment: Experiment, cases: Sequence[Case]) -> list[Step] | str:
    try:
        verdicts = job.call(experiment, cases)
    except Crash as crash:
        verdicts = [crash_verdict(crash), *(Verdict() for _ in cases[1:])]
    if isinstance(verdicts, str):
        return verdicts
    return [Step(case, verdict) for case, verdict in zip(cases, verdicts, strict=True)]


def conduct(job: Job, experiment: Experiment, cases: Sequence[Case], circumstance: str) -> str | None:
    """Fails the check on a finding. Returns the reason if the experiment does not apply."""
    steps = attempt(job, experiment, cases)
    if isinstance(steps, str):
        return steps
    for step in steps:
        job.count(step.case, step.verdict)
    if any(step.verdict.findings for step in steps):
        report(job, steps, circumstance)
    return None
