"""One check on one profile of one engine: what it works with, and the ways in which it can end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec, TypeVar

from trtcheck.cases.space import Space
from trtcheck.cases.strategies import derive_seed
from trtcheck.core import HEADLINES, Call, Case, Finding, Result, Verdict
from trtcheck.core.errors import ConfigError, TrtcheckError
from trtcheck.core.text import command, nearby
from trtcheck.execution.describing import Setup
from trtcheck.execution.runner import Runner
from trtcheck.harness.engine_worker import ReferenceCrash
from trtcheck.harness.tally import Tally
from trtcheck.records.writes import Write
from trtcheck.worker.client import SLOW, Crash

if TYPE_CHECKING:
    from trtcheck.harness.check import Check
    from trtcheck.harness.suite import Suite

P = ParamSpec("P")
R = TypeVar("R")


class Failed(TrtcheckError):
    """The check found a fault. Like the others, it takes a headline and then lines of detail."""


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
        except ReferenceCrash as crash:
            if case.sample:
                raise
            return Call(case, verdict=Verdict(unchecked="rejected", reason=crash.summary))

    def command_with(self, option: str) -> str:
        """The pytest command for this engine's folder, with one more option."""
        return command("pytest", f"--engine-dir={nearby(self.target.folder)}", *self.options.flags, option)

    def need_reference(self) -> None:
        if self.target.is_broken:
            self.fail_for_want_of_inputs("the reference cannot be used", self.target.no_reference)
        if self.target.settings.reference is False:
            self.skip(self.target.no_reference)
        if not self.target.reference:
            raise (Failed if self.target.ambiguous else Lacking)(self.target.no_reference)

    def setup(self, profile: int | None = None) -> Setup:
        index = self.profile.index if profile is None else profile
        try:
            setup = self.suite.setup(index)
        except ConfigError:
            self.yield_to_the_first_without_inputs()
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
        self.yield_to_the_first_without_inputs()
        raise Failed(headline, *details)

    def yield_to_the_first_without_inputs(self) -> None:
        """One cause gets one red."""
        first = self.suite.without_inputs.setdefault(self.profile.index, self.check.name)
        if first != self.check.name:
            self.skip(f"It cannot run, and test_{first} says why.")

    def count(self, call: Call) -> None:
        self.tally.add(call)
        self.progress(f"{sum(self.result.counts.values())} cases so far")

    def require_a_check(self) -> None:
        if not self.tally.is_enough:
            self.tally.list_unchecked()
            self.fail_for_want_of_inputs(HEADLINES["unchecked"], *self.result.not_checked, self.advice)


def crashed(case: Case, crash: Crash) -> Call:
    """A crash of the engine is a verdict on the case. Any other is an error."""
    if not crash.stage.is_under_test:
        raise crash
    hint = SLOW if crash.kind == "hang" else ""
    finding = Finding(crash.kind, "", f"{crash.cause} while {crash.stage.doing}", hint=hint, log=crash.log)
    return Call(case, verdict=Verdict([finding]), description=crash.stage.call)
