"""Runs the checks of one engine, each to its result."""

import functools
import time
from collections.abc import Iterator, Sequence

from trtcheck.checks.run import BaseCheck, CheckRun, Lacking, Options, Skipped, Unchecked
from trtcheck.checks.search import remember_failure, try_pinned
from trtcheck.core import ConfigError, LoadError, Result, TrtcheckError
from trtcheck.failures.failure import NO_INPUTS, VALUES, Failed, Failure
from trtcheck.failures.shrink import shrunk
from trtcheck.session.session import ReferenceCrash, Session

_OF_VALUES = ("value", "coarse", "nan", "infinity", "shape", "missing", "assertion")


class Suite:
    def __init__(self, session: Session, options: Options) -> None:
        self.session, self.options = session, options
        self.wants_cold: set[int] = set()
        """A check that is to run takes a cold context for each of these profiles."""
        self._reds: dict[tuple[int, str], BaseCheck] = {}
        """By profile and cause, this is the first check that has failed for it."""
        self._gates: dict[tuple[str, int], Result] = {}
        self._ahead: dict[tuple[str, int], CheckRun] = {}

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
        with run.cleanup:
            self._conclude(run)
        result = run.result
        run.list_unchecked()
        result.notes += session.notes
        session.notes.clear()
        result.is_compared = _has_compared(run)
        if result.reference and (cause := session.reference_crash):
            run.note(f'The reference crashed, and has run on the CPU since: {cause}. Set reference_device = "cpu".')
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
            self._perform(run)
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

    def _perform(self, run: CheckRun) -> None:
        try:
            if run.check.lacks_reference(run.target):
                run.need_reference()
            if not run.check.plain_calls:
                try_pinned(run)
            run.check.run(run)
        except TrtcheckError as error:
            self._yield_to_the_first(run, _causes(error, run.check))
            if isinstance(error, Failure):
                raise run.report(_investigated(run, error) if error.is_history else error) from None
            if isinstance(error, ReferenceCrash):
                raise Unchecked(*error.args) from None
            raise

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
