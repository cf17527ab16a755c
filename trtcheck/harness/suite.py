"""The checks of one engine: running each to its result, and what they share."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core import Figure, Result, extensions, files
from trtcheck.core.errors import ConfigError, LoadError, TrtcheckError
from trtcheck.execution import describing, pairing
from trtcheck.execution.describing import Setup
from trtcheck.harness import pinning
from trtcheck.harness.check import Check
from trtcheck.harness.engine_worker import EngineWorker, ReferenceCrash
from trtcheck.harness.run import NO_INPUTS, CheckRun, Failed, Inconclusive, Lacking, Skipped, Unchecked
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
    golden_home: Path | None = None
    """Where the goldens really lie, if this host has only a copy."""
    checks: Mapping[str, Check] = field(default_factory=dict)
    """The registry."""


class Suite:
    def __init__(self, target: Target, worker: EngineWorker, options: Options | None = None) -> None:
        self.target, self.worker, self.options = target, worker, options or Options()
        self.description = worker.call(target, describing.describe)
        if target.is_guess:
            self.target = pairing.confirmed(target, worker.call(target, describing.disagreement))
        self.notes = [self.target.guess_note] if self.target.is_guess else []
        """For the next result."""
        self.recording: tuple[Golden, str] | TrtcheckError | None = None
        """How --trt-update-golden went. It records all profiles at once."""
        self.reds: dict[tuple[int, str], str] = {}
        """By profile and cause, the first check that has failed for it."""
        self.wants_cold: set[int] = set()
        """The profiles for which a check that is to run takes a cold context."""
        self._setups: dict[tuple[int, bool], Setup] = {}
        self._is_settled = False
        self._gates: dict[tuple[str, int], Result] = {}
        self._ahead: dict[tuple[str, int], CheckRun] = {}

    @functools.cached_property
    def engine_digest(self) -> str:
        return files.digest([self.target.engine])

    @functools.cached_property
    def reference_digest(self) -> str | None:
        path = self.target.original
        return self.worker.call(self.target, describing.reference_digest, path) if path else None

    def setup(self, profile: int) -> Setup:
        if self._setup_key(profile) not in self._setups:
            setup = self.worker.call(self.target, describing.set_up, profile)
            self._setups[self._setup_key(profile)] = setup
        return self._setups[self._setup_key(profile)]

    def _setup_key(self, profile: int) -> tuple[int, bool]:
        """A setup names the reference's device, so it is made again if that changes."""
        return profile, self.target.reference in self.worker.moved_to_cpu

    def load_reference(self, profile: int, *, overlap: bool = True) -> None:
        """Settle the reference and the precision. If it cannot be loaded, the target goes on without a reference.

        Any other trouble is for the check to meet.
        """
        if self._is_settled:
            return
        self._is_settled, target = True, self.target
        if overlap and self.description.has_cache and target.reference and target.reference == target.onnx:
            self._set_up_beside_a_context(profile)
        with contextlib.suppress(TrtcheckError):
            try:
                if target.reference and (problem := self.worker.call(target, describing.reference_problem)):
                    self.target = pairing.unloadable(target, problem)
            except ReferenceCrash as crash:
                self.target = pairing.unloadable(target, str(crash))
        behaviour = ""
        with contextlib.suppress(TrtcheckError):
            behaviour = self.worker.call(self.target, describing.observe)
        self.target = replace(self.target, behaviour=behaviour)

    def _set_up_beside_a_context(self, profile: int) -> None:
        """Nothing tells which of two threads has crashed. Their work is then done again in turn, which does."""
        with contextlib.suppress(TrtcheckError):
            try:
                cold_too = profile in self.wants_cold
                self.worker.call_once(self.target, describing.set_up_beside_a_context, profile, cold_too=cold_too)
            except Crash as crash:
                self.notes.append(f"While the first context and the reference were loaded together, {crash.cause}.")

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
        start = time.monotonic()
        # If contexts will be needed, they start compiling before `signature` has imported onnx.
        if check.runs_reference or not self.target.onnx or (self.description.has_cache and profile in self.wants_cold):
            self.load_reference(profile)
        run = CheckRun(self, check, profile)
        run.deadline, run.progress = deadline, progress or run.progress
        _conclude(run)
        if run.result.outcome != "failed":
            self.note_no_failure(check, profile)
        run.tally.list_unchecked()
        run.result.notes += self.notes
        self.notes.clear()
        run.result.is_compared = _has_compared(run)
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

    def note_failure(self, check: Check, profile: int) -> None:
        """A hook or a time limit can fail a test whose check has passed, or has not ended."""
        known = self._gates.get((check.name, profile))
        if self.options.update_golden and check.gates_recording and not (known and known.outcome == "failed"):
            failure = self._gates[check.name, profile] = Result(self.target.name, profile, check.name)
            failure.fail("pytest has failed it")

    def note_no_failure(self, check: Check, profile: int) -> None:
        """No other check may point to a test that is not red, as one that is expected to fail is not."""
        self.reds = {key: name for key, name in self.reds.items() if (key[0], name) != (profile, check.name)}

    def figures(self, profile: int) -> tuple[Figure, ...]:
        """Those of the gates. The samples' paths stay out of a golden."""
        results = (result for (_, index), result in self._gates.items() if index == profile)
        return tuple(replace(figure, worst=()) for result in results for figure in result.quality)

    def failed_gate(self, asking: CheckRun) -> Result | None:
        """A failure that forbids a recording. A check whose test has not come yet, or never will, is run now."""
        checks = [check for check in self.options.checks.values() if check.gates_recording]
        checks = [check for check in checks if not check.lacks_reference(self.target)]
        profiles = range(len(self.description.profiles))
        gates = [(check, profile) for check in checks if check.applies_to(self.target) for profile in profiles]
        for check, profile in sorted(gates, key=lambda gate: (gate[0].name, gate[1]) not in self._gates):
            if (key := (check.name, profile)) not in self._gates:
                # Its test, if it comes, shows this very result: a fault that comes and goes must not tell two stories.
                run = self._ahead[key] = self.run(check, profile, progress=asking.progress)
                asking.writes += run.writes
                run.writes = []
            if self._gates[key].outcome == "failed" and not self._gates[key].is_unchecked:
                return self._gates[key]
        return None


def _conclude(run: CheckRun) -> None:
    check, result = run.check, run.result
    try:
        _perform(run)
    except Skipped as skip:
        result.outcome, result.message = "inconclusive" if isinstance(skip, Inconclusive) else "skipped", str(skip)
        if isinstance(skip, Lacking) and run.options.strict:
            result.fail("not checked, under --trt-strict", *skip.args)
            result.is_unchecked = True
    except Failed as failure:
        is_compared = check.needs_reference and run.target.original and not run.target.is_broken
        is_unnamed = is_compared and run.compared_files not in failure.args
        result.fail(*failure.args, *[run.compared_files] if is_unnamed else ())
        result.is_unchecked = isinstance(failure, Unchecked)
    except TrtcheckError as error:
        run.is_misconfigured = isinstance(error, ConfigError)
        result.fail(f"{check.name} cannot run", *error.args)


def _perform(run: CheckRun) -> None:
    check = run.check
    try:
        if check.lacks_reference(run.target):
            run.need_reference()
        if not check.plain_calls:
            pinning.try_pinned(run)
        (check.run if check.is_built_in else _run_added)(run)
    except ReferenceCrash as crash:
        run.fail_for_want_of_inputs(*crash.args)
    except LoadError:  # As when the reference has other inputs than the engine.
        run.yield_to_the_first(NO_INPUTS)
        raise


def _has_compared(run: CheckRun) -> bool:
    check = run.check
    if run.target.settings.ignored.issuperset(run.signature.outputs) or not run.result.counts.get("ok"):
        return False
    return run.result.is_compared or bool(run.target.reference and (check.plain_calls or check.needs_reference))


def _run_added(run: CheckRun) -> None:
    """On a copy, so that `judge` never leans on what `run` has set: a replay calls `judge` alone."""
    who, pinned = f"The check {run.check.name!r}", dict(run.result.counts)
    for finding in extensions.verdict_of(who, copy.copy(run.check).run, run).findings:
        run.fail(finding.headline, finding.summary, *finding.log)
    if type(run.check).judge is not Check.judge and run.result.counts == pinned:
        raise TrtcheckError(f"{who} never called its `judge`. End its `run` with `super().run(run)`.")
