"""The base of every check, and what a check works with while it runs on one profile of one engine."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from trtcheck.cases.space import Space
from trtcheck.cases.strategies import derive_seed
from trtcheck.config.settings import Known, Target
from trtcheck.core import HEADLINES, Call, Case, Result, TrtcheckError, Verdict, command, counted, nearby, one_line
from trtcheck.core.errors import indented
from trtcheck.core.extensions import is_function
from trtcheck.core.results import Outcome, Trial
from trtcheck.failures.bundling import bundle_files, replay_flags
from trtcheck.failures.failure import NO_INPUTS, Failed, Failure, Replay
from trtcheck.failures.tries import cache_remark, has_failed
from trtcheck.session.comparing import Assessment, assess_values
from trtcheck.session.runner import Runner
from trtcheck.session.session import Session
from trtcheck.session.setup import Setup
from trtcheck.store import bundles, goldens, writes
from trtcheck.store.writes import Folders, Write

_MOST_TRIALS = 400


class Unchecked(Failed):
    """Nothing was found wrong, but the check could not have found it. That is red too."""


class Skipped(TrtcheckError):
    """The check does not apply."""

    outcome: Outcome = "skipped"


class Lacking(Skipped):
    """The check lacks a reference, a golden or a baseline. --trt-strict makes that a failure."""


def no_inputs(*lines: str) -> Unchecked:
    """Gives the failure for a cause that would stop the other checks too."""
    return Unchecked(*lines, causes=[NO_INPUTS])


class BaseCheck:
    """A check passes if `run` returns. To end in another way, that raises a `Failure`, `Failed` or `Skipped`."""

    name = ""
    """Its test is `test_<name>`."""
    needs_reference = False
    needs_plan = False
    """It is not collected for a candidate."""
    gates_recording = False
    """An engine that fails it is refused a golden."""
    needs_gpu_alone = False
    runs_reference = True
    """Otherwise a file that can only be read will do."""
    searches = False
    """It goes on until its examples, or its share of the time budget, are used up."""
    plain_calls = True
    """Its failures show in calls on one context, by their values alone."""
    is_built_in = True
    circumstance = ""
    """A failure's headline ends with it."""
    assess: Assessment = staticmethod(assess_values)

    def run(self, run: CheckRun) -> None:
        raise NotImplementedError

    def replay(self, session: Session, cases: Sequence[Case]) -> list[Call]:
        """Makes the calls of a failure again."""
        return session.replay(cases, self.assess)

    def applies_to(self, target: Target) -> bool:
        return not (self.needs_plan and target.is_candidate)

    def gates(self, target: Target) -> bool:
        """Tells whether its pass says anything of the engine."""
        return True

    def lacks_reference(self, target: Target) -> bool:
        return self.needs_reference and not (target.reference if self.runs_reference else target.original)


class Experiment(BaseCheck):
    """Runs several cases together, and compares the engine with itself."""

    plain_calls = False

    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """Gives a call for each case, or raises Skipped."""
        raise NotImplementedError

    def replay(self, session: Session, cases: Sequence[Case]) -> list[Call]:
        return session.experiment(self.perform, cases)

    def conduct(self, run: CheckRun, cases: Sequence[Case]) -> None:
        calls = run.replay(cases)
        run.count(*calls)
        if has_failed(calls):
            raise Failure(calls, replay=run.replay)


@dataclass(frozen=True)
class Options:
    seed: int = 0
    examples: int | None = None
    strict: bool = False
    update_golden: bool = False
    update_timings: bool = False
    folders: Folders = field(default_factory=Folders)
    flags: tuple[str, ...] = ()
    """A printed command needs these in order to find the same configuration and goldens."""
    is_reported: bool = False
    golden_home: Path | None = None
    """The goldens really lie here, if this host has only a copy."""
    checks: Mapping[str, BaseCheck] = field(default_factory=dict)


class CheckRun:
    """A user's check may rely on `path`, `signature`, `profile`, `fail` and `skip`."""

    def __init__(self, session: Session, check: BaseCheck, profile: int, options: Options) -> None:
        self.session, self.check, self.options = session, check, options
        self.target = session.target
        self.path = self.target.engine
        self.settings = self.target.settings
        self.description = session.description
        self.signature = self.description.signature
        self.profile = self.description.profiles[profile]
        self.result = Result(
            self.target.name,
            profile,
            check.name,
            runtime=self.description.runtime,
            environment=dict(self.description.environment),
            bounds=self.profile.key,
        )
        self.seed = derive_seed(options.seed, self.target.name, profile, check.name)
        """It is the same whichever other tests run, and wherever."""
        self.examples = self.settings.examples if options.examples is None else options.examples
        self.replay: Replay = functools.partial(check.replay, session)
        self.writes: list[Write] = []
        self.cleanup = contextlib.ExitStack()
        """It holds what has to last until a failure has been reported."""
        self.is_misconfigured = False
        self.deadline: float | None = None
        self.planned = 0
        """It expects to make about this many calls."""
        self.gates: Callable[[], Iterable[Result]] = tuple
        """It gives the results of the checks that decide on a recording, and runs those that are missing."""
        self.known_calls: list[Call] = []
        """In each, a `known` entry has excused a finding."""
        self._unchecked: dict[str, Counter[str]] = defaultdict(Counter)
        """By status, it counts the reasons why cases were neither a pass nor a failure."""

    def fail(self, headline: str, *details: str) -> NoReturn:
        raise Failed(headline, *details)

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    def note(self, text: str) -> None:
        self.result.notes.append(text)

    def leave_out(self, what: str) -> None:
        """Lists something as not checked."""
        self.result.not_checked.append(what)

    @property
    def is_open_ended(self) -> bool:
        """Under a time budget, a search goes on until its share is spent."""
        return self.deadline is not None and self.options.examples is None

    @property
    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @property
    def is_cut_short(self) -> bool:
        return self.deadline is not None and sum(self.result.counts.values()) < self.planned

    @property
    def advice(self) -> str:
        return f"Say what is valid under {self.target.where()}, with `inputs`, `dims`, `samples` or `adjust`."

    @property
    def compared_files(self) -> str:
        other = self.target.original if self.check.runs_reference else self.target.onnx or self.target.reference
        assert other
        guess = ", which is a guess from the names" if self.target.is_guess else ""
        return f"files    {nearby(self.path)}, reference {nearby(other)}{guess}"

    def command_with(self, *words: str) -> str:
        """Gives the pytest command for this engine's folder, with more arguments."""
        return command("pytest", f"--engine-dir={nearby(self.target.folder)}", *self.options.flags, *words)

    @property
    def record_command(self) -> str:
        """It names this engine's test where it would otherwise record over the goldens of others too."""
        has_goldens = any(self.options.folders.golden.glob(f"*/{goldens.MANIFEST}"))
        test = f"trtcheck::test_golden[{one_line(self.target.name)}-p0]"
        return self.command_with("--trt-update-golden", *[test] * has_goldens)

    def need_reference(self) -> NoReturn:
        """Ends a check that has none. That is red unless the user has said so, or something else checks values."""
        target = self.target
        metrics = self.settings.metrics
        accept = f"To go without a reference, set `reference = false` under {target.where()}."
        if self.settings.reference is False:
            self.skip(target.no_reference)
        if target.is_broken or target.ambiguous or target.graph:
            raise no_inputs("the reference cannot be used", target.no_reference, accept)
        has_golden = self.options.update_golden or goldens.exists(self.options.folders.golden, target.name)
        if has_golden or not self.check.runs_reference or (metrics and all(map(is_function, metrics))):
            raise Lacking(target.no_reference)
        record = f"Or record a golden: {self.record_command}"
        raise no_inputs("its values were compared with nothing", target.no_reference, record, accept)

    @functools.cached_property
    def setup(self) -> Setup:
        """Gives what was worked out about the profile, and puts that in the result."""
        setup = self.session.setup(self.profile.index)
        pairing = self.session.pairing
        result = self.result
        result.reference = pairing.reference_runtime
        result.precision = str(pairing.precision)
        result.precision_name = pairing.precision.name
        result.inferred = setup.space.describe()
        result.dims = {dim.name: (dim.min, dim.max) for dim in setup.space.varying}
        return setup

    def space(self, profile: int | None = None) -> Space:
        """Gives the valid inputs of its own profile, or of another. The check ends if none can be made for its own."""
        why = self.setup.why_unusable
        if why and self.settings.samples:
            raise Lacking("No valid input can be generated.", *why)
        if why:
            raise no_inputs("no valid input can be generated", *why)
        space = self.session.space(self.profile.index if profile is None else profile)
        return replace(space, pool=derive_seed(self.options.seed)) if space.is_heavy else space

    def call(self, case: Case, upcoming: Case | None = None) -> Call:
        """Makes and counts one more call on the present context. A failure ends the check, and is shrunk."""
        call = self.session.call(case, self.check.assess, upcoming)
        self.count(call)
        if call.failed:
            raise self.history_failure(self.session.history)
        return call

    def history_failure(self, calls: Sequence[Call]) -> Failure:
        """Gives a failure that is yet to be shrunk."""
        return Failure(calls, replay=self.replay, is_history=True)

    def count(self, *calls: Call) -> None:
        result = self.result
        for call in calls:
            case = call.case
            scores = call.verdict.scores
            status: str = call.status
            if call.verdict.known and not call.failed:
                status = "known"
                self.known_calls.append(call.lightened())
            result.counts[status] = result.counts.get(status, 0) + 1
            if case.profile == result.profile and case.sizes and (len(result.trials) < _MOST_TRIALS or call.failed):
                used = max((score.used for score in scores.values()), default=0.0)
                result.trials.append(Trial(dict(case.sizes), status, round(min(used, 1e6), 3)))
            if call.status not in ("ok", "failed"):
                self._unchecked[call.status][call.verdict.reason] += 1
                continue
            for name, score in scores.items():
                known = result.worst.get(name)
                if math.isfinite(score.error) and (not known or score.relative.error >= known.error):
                    result.worst[name] = score.relative
        done = sum(result.counts.values())
        self.session.progress(f"{done} of about {self.planned} cases" if done < self.planned else counted(done, "case"))

    @property
    def shown(self) -> dict[int, Known]:
        """Gives the `known` entries that have excused something, by their place in the settings."""
        return {key: self.settings.known[key] for call in self.known_calls for key in call.verdict.known}

    @property
    def has_checked_enough(self) -> bool:
        """A few easy cases among many that are out of range are no check of the engine."""
        return 4 * (self.result.counts.get("ok", 0) + len(self.known_calls)) > self.result.counts.get("out of range", 0)

    def require_a_check(self) -> None:
        if not self.has_checked_enough:
            self.list_unchecked()
            raise no_inputs(HEADLINES["unchecked"], *self.result.not_checked, self.advice)

    def list_unchecked(self) -> None:
        """Gives the result a line for each status, with its most common reason."""
        for status, reasons in self._unchecked.items():
            self.leave_out(f"{counted(reasons.total(), 'case')} {status}: {reasons.most_common(1)[0][0]}")
        self._unchecked.clear()

    def report(self, failure: Failure) -> Failed:
        """Makes the failure's bundle, and gives its message."""
        session, target, result = self.session, self.target, self.result
        failure.circumstance = failure.circumstance or self.check.circumstance
        failure.remarks = [*failure.remarks, cache_remark(session, failure)]
        if failure.call.is_too_coarse:
            failure.hints = [*self._how_to_accept(failure.call.verdict), *failure.hints]
        lines = list(failure.lines(self.profile.index))
        if target.reference and not failure.stored:
            lines.append(self.compared_files)
        name = bundles.folder_name(result.subject, result.check)
        folder = self.options.folders.failures / name
        try:
            files = bundle_files(
                session,
                failure,
                result,
                seed=self.options.seed,
                folder=folder,
                text=indented(*lines),
                is_built_in=self.check.is_built_in,
            )
        except TrtcheckError as error:
            lines.append(f"No bundle could be made: {error.summary}")
        else:
            self.writes.append(writes.bundle(name, files))
            result.bundle = f"failures/{name}"
            trust = replay_flags(target, failure.calls, nearby)
            lines.append(f"replay:  {command('trtcheck', 'replay', folder, *trust)}")
            if target.onnx and target.reference and self.check.plain_calls and not target.is_piece:
                lines.append(f"locate:  {command('trtcheck', 'locate', folder, *trust)}")
            if not (failure.stored or target.is_piece or failure.finding.kind == "unchecked"):
                named = ["--engine-dir", nearby(target.folder)] if target.code else []
                named += (flag.replace("trt-", "", 1) for flag in self.options.flags if flag.startswith("--trt-config"))
                lines.append(f"accept:  {command('trtcheck', 'accept', folder, *named, '--reason', 'TEXT')}")
        session.empty_cache()  # A wrong kernel could otherwise fail every later check too.
        return (Unchecked if failure.finding.kind == "unchecked" else Failed)(*lines)

    def _how_to_accept(self, verdict: Verdict) -> Iterator[str]:
        precision = self.session.pairing.precision.name.upper()
        yield f"Honest {precision} rounding explains this error. `trtcheck locate` finds the nodes."
        error = max(verdict.scores[finding.tensor].relative.error for finding in verdict.findings)
        enough = float(f"{1.5 * error:.1g}")
        if enough < 1:
            yield f"To accept it, set max_tolerance = {enough:g} under {self.target.where()}."
