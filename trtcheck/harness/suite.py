"""The checks of one engine: running each to its result, and what they share."""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trtcheck.config.settings import Target
from trtcheck.core import Result, extensions
from trtcheck.core.errors import ConfigError, TrtcheckError
from trtcheck.execution import describing
from trtcheck.execution.describing import Setup
from trtcheck.harness import pinning
from trtcheck.harness.check import Check
from trtcheck.harness.engine_worker import EngineWorker, ReferenceCrash
from trtcheck.harness.run import CheckRun, Failed, Inconclusive, Lacking, Skipped
from trtcheck.records.golden import Golden
from trtcheck.records.writes import Folders
from trtcheck.worker.client import Crash


@dataclass(frozen=True)
class Options:
    seed: int = 0
    examples: int | None = None
    strict: bool = False
    update_golden: bool = False
    update_timings: bool = False
    folders: Folders = field(default_factory=Folders)
    flags: tuple[str, ...] = ()
    """What a printed command needs in order to find the same configuration and goldens."""
    checks: Mapping[str, Check] = field(default_factory=dict)
    """The registry."""


class Suite:
    def __init__(self, target: Target, worker: EngineWorker, options: Options | None = None) -> None:
        self.target, self.worker, self.options = target, worker, options or Options()
        self.description = worker.call(target, describing.describe)
        self.recording: tuple[Golden, str] | TrtcheckError | None = None
        """How --trt-update-golden went. It records all profiles at once."""
        self.without_inputs: dict[int, str] = {}
        """By profile, the first check that has failed for want of them."""
        self._setups: dict[tuple[int, bool], Setup] = {}
        self._may_overlap, self._notes = self.description.has_cache and bool(target.reference), list[str]()
        self._gates: dict[tuple[str, int], Result] = {}
        self._ahead: dict[tuple[str, int], CheckRun] = {}

    @functools.cached_property
    def reference_digest(self) -> str | None:
        path = self.target.reference
        return self.worker.call(self.target, describing.reference_digest, path) if path else None

    def setup(self, profile: int) -> Setup:
        """It names the reference's device, so it is made again if that changes."""

        def key() -> tuple[int, bool]:
            return profile, self.target.reference in self.worker.moved_to_cpu

        if key() not in self._setups:
            setup = self._first_setup(profile) or self.worker.call(self.target, describing.set_up, profile)
            self._setups[key()] = setup
        return self._setups[key()]

    def _first_setup(self, profile: int) -> Setup | None:
        """Nothing tells which of two threads has crashed. Their work is then done again in turn, which does."""
        if not self._may_overlap:
            return None
        self._may_overlap = False
        try:
            return self.worker.call_once(self.target, describing.set_up_beside_a_context, profile)
        except Crash as crash:
            self._notes.append(f"While the first context and the reference were loaded together, {crash.cause}.")
            return None

    def run(
        self,
        check: Check,
        profile: int,
        *,
        deadline: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> CheckRun:
        """Whatever happens to the engine, this returns with `result` filled in."""
        if run := self._ahead.pop((check.name, profile), None):
            return run
        run, start = CheckRun(self, check, profile), time.monotonic()
        run.deadline, run.progress = deadline, progress or run.progress
        _conclude(run)
        run.tally.list_unchecked()
        run.result.notes += self._notes
        self._notes.clear()
        if run.result.reference and (cause := self.worker.moved_to_cpu.get(self.target.reference)):
            note = f'The reference crashed, and has run on the CPU since: {cause}. Set reference_device = "cpu".'
            run.result.notes.append(note)
        run.result.seconds = round(time.monotonic() - start, 3)
        # A search that a time budget has cut short clears nothing.
        if (
            self.options.update_golden
            and check.gates_recording
            and (deadline is None or run.result.outcome == "failed")
        ):
            self._gates[check.name, profile] = run.result
        return run

    def failed_gate(self, asking: CheckRun) -> Result | None:
        """A failure that forbids a recording. A check whose test has not come yet, or never will, is run now."""
        checks = [check for check in self.options.checks.values() if check.gates_recording]
        checks = [check for check in checks if self.target.reference or not check.needs_reference]
        profiles = range(len(self.description.profiles))
        gates = [(check, profile) for check in checks if check.applies_to(self.target) for profile in profiles]
        for check, profile in sorted(gates, key=lambda gate: (gate[0].name, gate[1]) not in self._gates):
            if (key := (check.name, profile)) not in self._gates:
                # Its test, if it comes, shows this very result: a fault that comes and goes must not tell two stories.
                run = self._ahead[key] = self.run(check, profile, progress=asking.progress)
                asking.writes += run.writes
                run.writes = []
            if self._gates[key].outcome == "failed":
                return self._gates[key]
        return None


def _conclude(run: CheckRun) -> None:
    check, result = run.check, run.result
    try:
        if check.needs_reference:
            run.need_reference()
        if not check.plain_calls:
            pinning.try_pinned(run)
        (check.run if check.is_built_in else _run_added)(run)
    except (Skipped, ReferenceCrash) as skip:
        result.outcome, result.message = "inconclusive" if isinstance(skip, Inconclusive) else "skipped", str(skip)
        if isinstance(skip, Lacking | ReferenceCrash) and run.options.strict:
            result.fail("not checked, under --trt-strict", *skip.args)
    except Failed as failure:
        result.fail(*failure.args)
    except TrtcheckError as error:
        run.is_misconfigured = isinstance(error, ConfigError)
        result.fail(f"{check.name} cannot run", *error.args)


def _run_added(run: CheckRun) -> None:
    """On a copy, so that `judge` never leans on what `run` has set: a replay calls `judge` alone."""
    who, pinned = f"The check {run.check.name!r}", dict(run.result.counts)
    for finding in extensions.verdict_of(who, copy.copy(run.check).run, run).findings:
        run.fail(finding.headline, finding.summary, *finding.log)
    if type(run.check).judge is not Check.judge and run.result.counts == pinned:
        raise TrtcheckError(f"{who} never called its `judge`. End its `run` with `super().run(run)`.")
