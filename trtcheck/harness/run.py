"""One check on one profile of one engine: what it works with, and the ways in which it can end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec, TypeVar

from trtcheck.cases.space import Space
from trtcheck.cases.strategies import derive_seed
from trtcheck.config.settings import Target
from trtcheck.core import HEADLINES, Call, Case, Finding, Result, Verdict
from trtcheck.core.errors import ConfigError, TrtcheckError
from trtcheck.core.extensions import is_function
from trtcheck.core.text import command, nearby
from trtcheck.execution.describing import Setup
from trtcheck.execution.runner import Runner
from trtcheck.harness.tally import Tally
from trtcheck.records import golden as goldens
from trtcheck.records.writes import Write
from trtcheck.worker.client import SLOW, Crash

if TYPE_CHECKING:
    from trtcheck.harness.check import Check
    from trtcheck.harness.suite import Suite

P = ParamSpec("P")
R = TypeVar("R")
# Causes that several checks can fail for.
VALUES, NO_INPUTS = "value", "no inputs"


class Failed(TrtcheckError):
    """The check found a fault. Like the others, it takes a headline and then lines of detail."""


class Unchecked(Failed):
    """Nothing was found wrong, but the check could not have found it. That is red too."""


class Skipped(TrtcheckError):
    """The check does not apply."""


class Lacking(Skipped):
    """The check lacks a reference, a golden or a baseline. --trt-strict makes that a failure."""


class Inconclusive(Skipped):
    """The check ran, under conditions that make its result worthless."""


class CheckRun:
    """A user's check may rely on `path`, `signature`, `profile`, `fail` and `skip`."""

    def __init__(self, suite: Suite, check: Check, profile: int) -> None:
        self.suite, self.check = suite, check
        self.target, self.description, self.options = suite.target, suite.description, suite.options
        self.path, self.signature = self.target.engine, self.description.signature
        self.profile = self.description.profiles[profile]
        self.result = Result(
            self.target.name,
            profile,
            check.name,
            runtime=self.description.runtime,
            environment=dict(self.description.environment),
            bounds=self.profile.key,
        )
        self.tally = Tally(self.result)
        self.writes: list[Write] = []
        self.is_misconfigured = False
        self.deadline: float | None = None
        self.progress: Callable[[str], None] = lambda text: None

    def fail(self, headline: str, *details: str) -> NoReturn:
        raise Failed(headline, *details)

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    @property
    def seed(self) -> int:
        """The same whichever other tests run, and wherever."""
        return derive_seed(self.options.seed, self.target.name, self.profile.index, self.check.name)

    @property
    def examples(self) -> int:
        return self.target.settings.examples if self.options.examples is None else self.options.examples

    @property
    def is_open_ended(self) -> bool:
        """Under a time budget, a search goes on until its share is spent."""
        return self.deadline is not None and self.options.examples is None

    @property
    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @property
    def advice(self) -> str:
        return f"Say what is valid under {self.target.where()}, with `inputs`, `dims`, `samples` or `adjust`."

    @property
    def compared_files(self) -> str:
        """A line of a failure."""
        other = self.target.original if self.check.runs_reference else self.target.onnx or self.target.reference
        assert other
        guess = ", which is a guess from the names" if self.target.is_guess else ""
        return f"files    {nearby(self.path)}, reference {nearby(other)}{guess}"

    def ask(self, function: Callable[Concatenate[Runner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `function(runner, ...)` in the worker."""
        return self.suite.worker.call(self.target, function, *args, **kwargs)

    def attempt(
        self, function: Callable[Concatenate[Runner, Case, P], Call], case: Case, *args: P.args, **kwargs: P.kwargs
    ) -> Call:
        """Like `ask`, for one call of the engine, whose crash is a verdict too."""
        try:
            return self.ask(function, case, *args, **kwargs)
        except Crash as crash:
            return crashed(case, crash)

    def command_with(self, option: str) -> str:
        """The pytest command for this engine's folder, with one more option."""
        return command("pytest", f"--engine-dir={nearby(self.target.folder)}", *self.options.flags, option)

    def need_reference(self) -> None:
        """End the check, which has none. That is red unless the user has said so, or something else checks values."""
        target, metrics = self.target, self.target.settings.metrics
        if target.settings.reference is False:
            self.skip(target.no_reference)
        if target.is_broken or target.ambiguous or target.graph:
            self.fail_for_want_of_inputs("the reference cannot be used", target.no_reference, _accept(target))
        has_golden = self.options.update_golden or goldens.exists(self.options.folders.golden, target.name)
        if has_golden or not self.check.runs_reference or (metrics and all(map(is_function, metrics))):
            raise Lacking(target.no_reference)
        record = f"Or record a golden: {self.command_with('--trt-update-golden')}"
        self.fail_for_want_of_inputs(
            "its values were compared with nothing", target.no_reference, record, _accept(target)
        )

    def setup(self, profile: int | None = None) -> Setup:
        index = self.profile.index if profile is None else profile
        try:
            setup = self.suite.setup(index)
        except ConfigError:
            self.yield_to_the_first(NO_INPUTS)
            raise
        if index == self.profile.index and not self.result.inferred:
            self.result.reference, self.result.inferred = setup.reference, setup.space.describe()
            self.result.set_precision(setup.precision.name, setup.precision.source)
            self.result.dims = {dim.name: (dim.min, dim.max) for dim in setup.space.free if dim.count > 1}
        return setup

    def space(self, profile: int | None = None) -> Space:
        """Ends the check if the reference runs no input that can be made for its own profile."""
        setup = self.setup(profile)
        if setup.obstacle and setup.space.profile == self.profile.index:
            if self.target.settings.samples:
                raise Lacking("No valid input can be generated.", *setup.obstacle)
            self.fail_for_want_of_inputs("no valid input can be generated", *setup.obstacle)
        return setup.space

    def fail_for_want_of_inputs(self, headline: str, *details: str) -> NoReturn:
        self.yield_to_the_first(NO_INPUTS)
        raise Unchecked(headline, *details)

    def yield_to_the_first(self, cause: str) -> None:
        """One cause gets one red. One of the checks that decide on a recording has to show it, too."""
        first = self.suite.reds.setdefault((self.profile.index, cause), self.check.name)
        gates = [name for name, check in self.options.checks.items() if check.gates_recording and cause != NO_INPUTS]
        is_gate = self.options.update_golden and self.check.name in gates and first not in gates
        if first != self.check.name and not is_gate:
            self.skip(f"It cannot pass while test_{first} fails, which says why.")

    def count(self, call: Call) -> None:
        self.tally.add(call)
        self.progress(f"{sum(self.result.counts.values())} cases so far")

    def require_a_check(self) -> None:
        if not self.tally.is_enough:
            self.tally.list_unchecked()
            self.fail_for_want_of_inputs(HEADLINES["unchecked"], *self.result.not_checked, self.advice)


def _accept(target: Target) -> str:
    return f"To go without a reference, set `reference = false` under {target.where()}."


def crashed(case: Case, crash: Crash) -> Call:
    """A crash of the engine is a verdict on the case. Any other is an error."""
    if not crash.stage.is_under_test:
        raise crash
    hint = SLOW if crash.kind == "hang" else ""
    finding = Finding(crash.kind, "", f"{crash.cause} while {crash.stage.doing}", hint=hint, log=crash.log)
    return Call(case, verdict=Verdict([finding]), description=crash.stage.call)
