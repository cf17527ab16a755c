"""What a check works with, and the ways in which it can end."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from trtcheck.cases.space import Space
from trtcheck.cases.strategies import derive_seed
from trtcheck.config.settings import Target
from trtcheck.core.case import Case
from trtcheck.core.errors import TrtcheckError
from trtcheck.core.result import Result, Trial
from trtcheck.core.specs import Description, Profile
from trtcheck.core.text import command, counted, nearby
from trtcheck.core.verdict import HEADLINES, Finding, Verdict
from trtcheck.execution.station import Station
from trtcheck.records.delivery import Delivery, Places
from trtcheck.worker.client import SLOW, Crash, Worker
from trtcheck.worker.messages import Setup

P = ParamSpec("P")
R = TypeVar("R")
_MOST_TRIALS = 400


@dataclass(frozen=True)
class Options:
    seed: int = 0
    examples: int | None = None
    strict: bool = False
    update_golden: bool = False
    update_timings: bool = False
    places: Places = field(default_factory=Places)
    flags: tuple[str, ...] = ()
    """What a printed command needs in order to find the same configuration and goldens."""


class Failed(TrtcheckError):
    """The check found a fault."""


class Skipped(TrtcheckError):
    """The check does not apply."""


class Wanting(Skipped):
    """The check lacks a reference, a golden or a baseline. --trt-strict makes that a failure."""


class Inconclusive(Skipped):
    """The check ran, under conditions that make its result worthless."""


@dataclass
class Job:
    target: Target
    description: Description
    options: Options
    worker: Worker
    result: Result
    memo: dict[str, Any] = field(default_factory=dict)
    """Shared by the checks of one engine."""
    deadline: float | None = None
    progress: Callable[[str], None] = lambda text: None
    deliveries: list[Delivery] = field(default_factory=list)
    _reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    _setups: dict[int, Setup] = field(default_factory=dict)

    @property
    def profile(self) -> Profile:
        return self.description.profiles[self.result.profile]

    @property
    def seed(self) -> int:
        """The same whichever other tests run, and wherever."""
        return derive_seed(self.options.seed, self.target.name, self.result.profile, self.result.check)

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

    def call(self, function: Callable[Concatenate[Station, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self.worker.call(self.target, function, *args, **kwargs)

    def verdict(
        self, function: Callable[Concatenate[Station, P], Verdict], *args: P.args, **kwargs: P.kwargs
    ) -> Verdict:
        """Like `call`, for one call of the engine, whose crash is a verdict too."""
        try:
            return self.call(function, *args, **kwargs)
        except Crash as crash:
            return crash_verdict(crash)

    def command_with(self, option: str) -> str:
        """The pytest command for this engine's folder, with one more option."""
        return command("pytest", f"--engine-dir={nearby(self.target.folder)}", *self.options.flags, option)

    def need_reference(self) -> None:
        if not self.target.onnx:
            raise (Failed if self.target.ambiguous else Wanting)(self.target.no_reference)

    def setup(self, profile: int | None = None) -> Setup:
        index = self.result.profile if profile is None else profile
        if index not in self._setups:
            setup = self._setups[index] = self.call(Station.setup, index)
            if index == self.result.profile:
                result = self.result
                result.reference, result.inferred = setup.reference, setup.space.describe()
                result.set_precision(setup.precision, setup.precision_source)
                result.dims = {dim.name: (dim.min, dim.max) for dim in setup.space.free if dim.count > 1}
        return self._setups[index]

    def space(self, profile: int | None = None) -> Space:
        return self.setup(profile).space

    def count(self, case: Case, verdict: Verdict) -> None:
        result, status = self.result, verdict.status
        result.counts[status] = result.counts.get(status, 0) + 1
        used = max((score.used for score in verdict.scores.values()), default=0.0)
        if case.profile == result.profile and case.sizes and (len(result.trials) < _MOST_TRIALS or status == "failed"):
            result.trials.append(Trial(dict(case.sizes), status, round(min(used, 1e6), 3)))
        if status in ("ok", "failed"):
            for name, score in verdict.scores.items():
                known = result.worst.get(name)
                if math.isfinite(score.error) and (
                    not known or (score.used, score.allowed) > (known.used, known.allowed)
                ):
                    result.worst[name] = score
        else:
            self._reasons[status, verdict.reason] += 1
        self.progress(f"{sum(result.counts.values())} cases so far")

    def summarize(self) -> None:
        """List what was not checked, a line for each status with its most common reason."""
        for status in dict.fromkeys(status for status, _ in self._reasons):
            reason = next(reason for (other, reason), _ in self._reasons.most_common() if other == status)
            self.result.not_checked.append(f"{counted(self.result.counts[status], 'case')} {status}: {reason}")
        self._reasons.clear()

    @property
    def advice(self) -> str:
        return f"Give ranges, samples or an adjust function under {self.target.where()}."

    @property
    def checked_enough(self) -> bool:
        """A few easy cases among many that are out of range are no check of the engine."""
        counts = self.result.counts
        return 4 * counts.get("ok", 0) > counts.get("out of range", 0)

    def require_a_check(self) -> None:
        if not self.checked_enough:
            self.summarize()
            raise Failed(HEADLINES["unchecked"], *self.result.not_checked, self.advice)


def standalone(target: Target, check: str, worker: Worker, options: Options | None = None) -> Job:
    """A job outside pytest, for a command."""
    description = worker.call(target, Station.describe)
    return Job(
        target,
        description,
        options or Options(),
        worker,
        Result(target.name, 0, check, runtime=description.runtime),
    )


def crash_verdict(crash: Crash) -> Verdict:
    """A crash of the engine is a verdict on the case. Any other is an error."""
    if not crash.stage.blames_engine:
        raise crash
    hint = SLOW if crash.kind == "hang" else ""
    finding = Finding(crash.kind, "", f"{crash.cause} while {crash.stage.doing}", hint=hint, log=crash.log)
    return Verdict([finding], call=crash.stage.call)
