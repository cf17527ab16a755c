"""Runs the checks of one engine, each to its result."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trtcheck.checks import known
from trtcheck.checks.run import BaseCheck, CheckRun, Lacking, Options, Skipped, Unchecked
from trtcheck.checks.search import remember_failure, try_pinned
from trtcheck.core import Call, Case, ConfigError, LoadError, Result, TrtcheckError, Verdict, counted
from trtcheck.core.results import no_longer_shows
from trtcheck.failures.failure import NO_INPUTS, VALUES, Failed, Failure
from trtcheck.failures.shrink import shrunk
from trtcheck.session.known import excused
from trtcheck.session.session import ReferenceCrash, Session

_OF_VALUES = ("value", "coarse", "nan", "infinity", "shape", "missing", "assertion")
_MOST_NAMED = 10


class Suite:
    def __init__(self, session: Session, options: Options) -> None:
        self.session, self.options = session, options
        self.wants_cold: set[int] = set()
        """A check that is to run takes a cold context for each of these profiles."""
        self._reds: dict[tuple[int, str], BaseCheck] = {}
        """By profile and cause, this is the first check that has failed for it."""
        self._gates: dict[tuple[str, int], Result] = {}
        self._ahead: dict[tuple[str, int], CheckRun] = {}
        self._has_named_unfit = False
        self._absent: dict[int, set[int]] = defaultdict(set)
        """For each `known` entry, it has the profiles that its check has searched without meeting it."""

    def run(self, check: BaseCheck, profile: int, *, deadline: float | None = None) -> CheckRun:
        """Whatever happens to the engine, this returns with `result` filled in."""
        if run := self._ahead.pop((check.name, profile), None):
            return run
        session = self.session
        start = time.monotonic()
        is_cold = profile in self.wants_cold
        # If contexts will be needed, they start compiling before `signature` has imported onnx.
        if check.runs_reference or not session.target.onnx or (session.description.has_cache and is_cold):
            session.start_ahead(profile, cold_too=is_cold)
            session.settle()
        session.restart()
        run = CheckRun(session, check, profile, self.options)
        run.deadline = deadline
        run.gates = functools.partial(self._all_gates, run)
        outer = session.known  # A recording runs other checks within its own.
        with run.cleanup:
            self._conclude(run)
        session.known = outer
        result = run.result
        run.list_unchecked()
        result.notes += session.notes
        session.notes.clear()
        result.is_compared = _has_compared(run)
        if result.reference and (cause := session.reference_crash):
            run.note(f'The reference crashed, and has run on the CPU since: {cause}. Set reference_device = "cpu".')
        if self.options.is_reported:
            digests = {"plan": session.engine_digest, "reference": session.reference_digest}
            result.digests = {name: digest[:12] for name, digest in digests.items() if digest}
        result.seconds = round(time.monotonic() - start, 3)
        # A search that a time budget has cut short clears nothing.
        if check.gates_recording and (deadline is None or result.outcome == "failed"):
            self._gates[check.name, profile] = result
        return run

    def note_failure(self, check: BaseCheck, profile: int) -> None:
        """A hook or a time limit can fail a test whose check has passed, or has not ended."""
        known = self._gates.get((check.name, profile))
        if check.gates_recording and not (known and known.outcome == "failed"):
            failure = self._gates[check.name, profile] = Result(self.session.target.name, profile, check.name)
            failure.fail("pytest has failed it")

    def note_no_failure(self, check: BaseCheck, profile: int) -> None:
        """No other check may point to a test that is not red, as one that is expected to fail is not."""
        self._reds = {key: red for key, red in self._reds.items() if (key[0], red.name) != (profile, check.name)}

    def _conclude(self, run: CheckRun) -> None:
        check, result = run.check, run.result
        try:
            try:
                self._perform(run)
            except Skipped:
                self._require_every_sample(run)
                raise
            self._require_every_sample(run)
            self._note_absent(run)
        except Skipped as skip:
            result.outcome = skip.outcome
            result.message = str(skip)
            if isinstance(skip, Lacking) and run.options.strict:
                result.fail("not checked, under --trt-strict", *skip.args)
                result.is_unchecked = True
        except Failed as failure:
            is_compared = check.needs_reference and run.target.original and not run.target.is_broken
            if is_compared and run.compared_files not in failure.args:
                failure.args += (run.compared_files,)
            result.fail(*failure.args)
            result.is_unchecked = isinstance(failure, Unchecked)
        except TrtcheckError as error:
            run.is_misconfigured = isinstance(error, ConfigError)
            result.fail(f"{check.name} cannot run", *error.args)
        result.known = list(dict.fromkeys(entry.reason for entry in run.shown.values()))
        if result.known and result.outcome in ("passed", "skipped"):
            result.outcome = "known"
            result.message = "; ".join(result.known)

    def _perform(self, run: CheckRun) -> None:
        try:
            run.session.known = dict(known.entries_for(run))
            if run.check.lacks_reference(run.target):
                run.need_reference()
            if not run.check.plain_calls:
                try_pinned(run)
            run.check.run(run)
        except TrtcheckError as error:
            if call := _as_known(run, error):
                run.known_calls.append(call)
                return
            self._yield_to_the_first(run, _causes(error, run.check))
            if isinstance(error, Failure):
                raise run.report(_investigated(run, error) if error.is_history else error) from None
            if isinstance(error, ReferenceCrash):
                raise Unchecked(*error.args) from None
            raise

    def _require_every_sample(self, run: CheckRun) -> None:
        """The first check that has passed over such samples fails for them, once the others have run."""
        if (unfit := list(self.session.unfit)) and not self._has_named_unfit:
            self._has_named_unfit = True
            more = [f"{len(unfit) - _MOST_NAMED} more are not listed."] if unfit[_MOST_NAMED:] else []
            headline = f"{counted(len(unfit), 'sample')} went unchecked, for want of a profile"
            raise Unchecked(headline, *unfit[:_MOST_NAMED], *more, "The other samples have run.")

    def _note_absent(self, run: CheckRun) -> None:
        """An entry is out of date once its check has gone through all its profiles without meeting it."""
        for key, entry in run.session.known.items():
            if entry.check != run.check.name or entry.intermittent or key in run.shown or run.is_cut_short:
                continue
            self._absent[key].add(run.profile.index)
            profiles = {profile.index for profile in run.description.profiles if entry.profile in (None, profile.index)}
            if run.profile.index in profiles and profiles <= self._absent[key]:
                headline = no_longer_shows(entry.reason)
                advice = f"Delete entry {key + 1} of {run.target.where('known')}, or mark it as `intermittent`."
                if run.options.strict:
                    raise Failed(headline, advice)
                run.note(f"{headline}. {advice}")

    def _yield_to_the_first(self, run: CheckRun, causes: Sequence[str]) -> None:
        """One cause gets one red. One of the checks that decide on a recording has to show it, too."""
        check = run.check
        for cause in causes:
            first = self._reds.get((run.profile.index, cause), check)
            is_first_gate = self.options.update_golden and check.gates_recording and not first.gates_recording
            if first.name != check.name and (cause == NO_INPUTS or not is_first_gate):
                run.skip(f"It cannot pass while test_{first.name} fails, which says why.")
        for cause in causes:
            self._reds.setdefault((run.profile.index, cause), check)

    def _all_gates(self, asking: CheckRun) -> Iterator[Result]:
        """Gives the known results first. A check whose test has not come yet, or never will, is run now."""
        target = self.session.target
        gates = [
            (check.name, profile.index)
            for check in self.options.checks.values()
            if check.gates_recording and check.applies_to(target) and not check.lacks_reference(target)
            for profile in asking.description.profiles
        ]
        for key in sorted(gates, key=lambda key: key not in self._gates):
            if key not in self._gates:
                # Its test, if it comes, shows this very result: a fault that comes and goes must not tell two stories.
                run = self._ahead[key] = self.run(self.options.checks[key[0]], key[1])
                asking.writes += run.writes
                run.writes = []
            yield self._gates[key]


def _as_known(run: CheckRun, error: TrtcheckError) -> Call | None:
    """Gives what stands for a failure that has ended the check, if an entry covers it."""
    if isinstance(error, Failure):
        call = excused(run.session, error.call)
        return None if call.failed or error.finding.kind == "unchecked" else call.lightened()
    own = (
        key
        for key, entry in run.session.known.items()
        if entry.check == run.check.name and entry.profile in (None, run.profile.index) and known.is_general(entry)
    )
    keys = dict.fromkeys(own, math.inf)
    return Call(Case(run.profile.index), verdict=Verdict(known=keys)) if keys and type(error) is Failed else None


def _causes(error: TrtcheckError, check: BaseCheck) -> Sequence[str]:
    if isinstance(error, Failure):
        kind = error.finding.kind
        if kind in _OF_VALUES:
            # Values that are wrong only when the engine is held against itself have a cause of their own.
            return [VALUES] if check.plain_calls else []
        return [NO_INPUTS if kind == "unchecked" else kind]
    if isinstance(error, Failed):
        return error.causes
    if isinstance(error, LoadError | ReferenceCrash):
        return [NO_INPUTS]
    return [str(error)] if isinstance(error, ConfigError) else []


def _investigated(run: CheckRun, history: Failure) -> Failure:
    failure = shrunk(run.session, history)
    remember_failure(run, failure)
    is_one_call = len(failure.calls) == 1 and failure.replay and run.check.plain_calls
    if is_one_call and run.target.reference and failure.finding.kind in ("value", "nan", "infinity"):
        failure.hints = [run.session.explain(failure.call.case), *failure.hints]
    return failure


def _has_compared(run: CheckRun) -> bool:
    check = run.check
    if run.settings.ignored.issuperset(run.signature.outputs) or not run.result.counts.get("ok"):
        return False
    return run.result.is_compared or bool(run.target.reference and (check.plain_calls or check.needs_reference))
