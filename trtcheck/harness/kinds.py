"""The two kinds of built-in check."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from trtcheck.core import Call, Case
from trtcheck.execution import trials
from trtcheck.execution.runner import Runner
from trtcheck.harness import warmth
from trtcheck.harness.check import Check
from trtcheck.harness.failure import report
from trtcheck.harness.run import CheckRun, crashed
from trtcheck.worker.client import Crash


class PlainCheck(Check):
    """It makes calls on one context, and compares their values."""

    searches = False
    plain_calls = True

    def assessment(self) -> trials.Assessment:
        return trials.assess_values


class Piece(PlainCheck):
    """What `trtcheck locate` puts a piece of a graph through. No run collects it."""

    name = "locate"


class Experiment(Check, ABC):
    """It runs a set of cases together in the worker, and compares the engine with itself."""

    searches = False

    @abstractmethod
    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """In the worker. Gives a call for each case, or raises Skipped."""

    def replay(self, run: CheckRun, cases: Sequence[Case]) -> list[Call]:
        try:
            return run.ask(_perform, self.perform, cases)
        except Crash as crash:
            return [crashed(cases[0], crash), *map(Call, cases[1:])]

    def conduct(self, run: CheckRun, cases: Sequence[Case]) -> None:
        calls = self.replay(run, cases)
        for call in calls:
            run.count(call)
        if any(call.failed for call in calls):
            report(run, calls, remark=warmth.remark(run, calls, functools.partial(self.replay, run)))


def _perform(
    runner: Runner, perform: Callable[[Runner, Sequence[Case]], list[Call]], cases: Sequence[Case]
) -> list[Call]:
    """No call of an experiment can be made again by itself, so after a failure all bring their tensors."""
    runner.restart()
    calls = perform(runner, cases)
    return calls if any(call.failed for call in calls) else [call.lightened() for call in calls]
