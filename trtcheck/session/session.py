"""All that a check or a command can ask of an engine. Nothing else knows that the engine is in another process."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, cast

from trtcheck.cases.samples import find_samples
from trtcheck.cases.space import Space
from trtcheck.config.settings import Known, Target
from trtcheck.core import Call, Case, LoadError, TrtcheckError, files, nearby
from trtcheck.session import measuring, setup, stages, stored
from trtcheck.session.comparing import Assessment, assess_values, trial
from trtcheck.session.coverage import sensitivity, unexercised
from trtcheck.session.hints import hint_for
from trtcheck.session.known import excused
from trtcheck.session.pairing import Pairing, confirmed
from trtcheck.session.runner import Runner
from trtcheck.session.worker import Crash, Worker
from trtcheck.store.storage import SampleFile

P = ParamSpec("P")
R = TypeVar("R")
Perform = Callable[[Runner, Sequence[Case]], list[Call]]

LONGEST_HISTORY = 2000  # After more calls on one context, a failure could not be replayed in time.


class ReferenceCrash(TrtcheckError):
    """The reference has ended the worker, on the CPU too."""


def _in_worker(function: Callable[Concatenate[Runner, P], R]) -> Callable[Concatenate["Session", P], R]:
    """Gives a method of `Session` that runs the function on the worker's runner. It takes no keywords."""
    return cast(Callable[..., R], lambda session, *args: session._ask(function, *args))  # noqa: SLF001


class Session:
    """An engine with its reference. Where a method gives a `Call`, a crash of the engine is that call's verdict."""

    inputs = _in_worker(Runner.inputs)
    sample_inputs = _in_worker(Runner.sample_inputs)
    reference_signature = _in_worker(setup.reference_signature)
    coverage = _in_worker(sensitivity)
    unexercised = _in_worker(unexercised)
    record = _in_worker(stored.record)
    padding = _in_worker(stored.padding_of)
    measure = _in_worker(measuring.measure)
    other_work = _in_worker(measuring.other_work)

    def __init__(self, target: Target, worker: Worker) -> None:
        self.given = self.target = target
        self.worker = worker
        self.history: list[Call] = []
        """These calls have reached the engine since the last `restart`."""
        self.reference_crash = ""
        """It says how the reference crashed, if it has had to move to the CPU."""
        self.unfit: dict[str, None] = {}
        """These lines name the samples that have been found to fit no profile."""
        self.known: Mapping[int, Known] = {}
        self.setup = functools.cache(lambda profile: self._ask(setup.set_up, profile))
        self.description = self._ask(Runner.describe)
        self.signature = self.description.signature
        if target.is_guess:
            self.target = confirmed(target, self._ask(Runner.disagreement))
        self.notes = [self.target.guess_note] if self.target.is_guess else []

    def start_ahead(self, profile: int, *, cold_too: bool) -> None:
        """Loads the reference while the first contexts compile.

        Nothing tells which of two threads has crashed, so after a crash their work is done again in turn.
        """
        target = self.target
        has_onnx_reference = target.reference and target.reference == target.onnx
        if self.description.has_cache and target.behaviour is None and has_onnx_reference:
            with contextlib.suppress(TrtcheckError):
                try:
                    self._ask_once(Runner.start_ahead, profile, cold_too)
                except Crash as crash:
                    self.notes.append(f"While the first context and the reference were loaded together, {crash.cause}.")

    def settle(self, *, observe: bool = True) -> Target:
        """Decides the reference and the precision. The engine goes on without a reference that cannot be loaded.

        Any other trouble is left for a check to meet. Without `observe`, the engine is not run to tell its precision.
        """
        if self.target.behaviour is None:
            behaviour = ""
            with contextlib.suppress(TrtcheckError):
                try:
                    self._ask(Runner.load_reference)
                except (LoadError, ReferenceCrash) as error:
                    # An ONNX file may hold what only TensorRT can run. Any other reference was named to be used.
                    bare = self.target.without_reference(f"The reference cannot be loaded. {error}", keep_graph=True)
                    self.target = replace(bare, is_broken=self.target.reference != self.target.onnx)
                behaviour = self._ask(Runner.observe) if observe else ""
            self.target = replace(self.target, behaviour=behaviour)
        return self.target

    @functools.cached_property
    def pairing(self) -> Pairing:
        self.settle()
        return self._ask(Runner.pairing)

    def space(self, profile: int) -> Space:
        return self.setup(profile).space

    @functools.cached_property
    def engine_digest(self) -> str:
        return files.digest([self.target.engine])

    @functools.cached_property
    def reference_digest(self) -> str | None:
        path = self.target.original
        return self._ask(setup.reference_digest, path) if path else None

    def samples(self, profile: int, *, by_path: bool = False) -> Iterator[Case]:
        """Gives the user's samples that fit the profile. Each file is read only when its turn comes."""
        paths = find_samples(self.target)[0]
        namesakes = Counter(path.name for path in paths)
        for path in paths:
            name = path.name if namesakes[path.name] == 1 else f"{path.parent.name}/{path.name}"
            cases, unfit = self._ask(Runner.cases_in, path, nearby(path) if by_path else name, profile)
            self.unfit |= dict.fromkeys(unfit)
            yield from cases

    def named_sample(self, sample: SampleFile, profile: int, home: Path) -> Case:
        return stored.find_named_sample(self.target, sample, profile, home, self.inputs)

    def prepare(self, case: Case, *, expected: bool = True) -> Call:
        """Gives the case's inputs and the reference's outputs, or the reason why it cannot be run."""
        return self._ask(Runner.prepare if expected else Runner.prepare_inputs, case)

    def progress(self, text: str) -> None:
        """Says how far the work has come. It is shown if that takes long."""
        self.worker.task = text

    def restart(self) -> None:
        """Makes the next call the first on a fresh context."""
        self.history = []

    def call(self, case: Case, assess: Assessment | None, upcoming: Case | None = None) -> Call:
        """Runs a case, and gets `upcoming` ready meanwhile. A call that `assess` passes leaves its tensors behind."""
        if len(self.history) >= LONGEST_HISTORY:
            self.restart()
        try:
            call = self._ask(trial, case, assess, not self.history, upcoming)
        except Crash as crash:
            call = excused(self, crash.as_call(case))
            if upcoming and self._ends_the_reference(upcoming):
                return self.call(case, assess)
        if call.reached_engine:
            self.history.append(call)
        return call

    def replay(self, cases: Iterable[Case], assess: Assessment | None = assess_values) -> list[Call]:
        """Makes the calls on a fresh context, up to the first that fails."""
        self.restart()
        return _up_to_a_failure(self.call(case, assess) for case in cases)

    def replay_stored(self, cases: Iterable[Case], outputs: Sequence[stored.StoredOutputs]) -> list[Call]:
        """Does as `replay`, and judges each call by outputs that were stored."""

        def judged(case: Case, against: stored.StoredOutputs) -> Call:
            try:
                return self._ask(stored.stored_trial, case, against)
            except Crash as crash:
                return excused(self, crash.as_call(case))

        return _up_to_a_failure(map(judged, cases, outputs))

    def experiment(self, perform: Perform, cases: Sequence[Case]) -> list[Call]:
        """Hands the engine to a check that runs several cases together, and gives a call for each."""
        try:
            return self._ask(_experiment, perform, cases)
        except Crash as crash:
            return [excused(self, crash.as_call(cases[0])), *map(Call, cases[1:])]

    def follow(self, steps: Callable[[Runner], Iterator[R]], profile: int) -> Iterator[R | Call]:
        """Hands the engine to a check whose calls build on each other. A crash ends the steps with its call."""
        for number in itertools.count():
            try:
                yield self._ask(_step, steps, number)
            except Crash as crash:
                yield crash.as_call(Case(profile))
                return

    def perform(self, function: Callable[Concatenate[Runner, P], R], *args: P.args, **_: P.kwargs) -> R:
        """Hands the engine to work that gives no call, so that a crash is an error."""
        return self._ask(function, *args, **_)

    def explain(self, case: Case) -> str:
        """Gives a cause of the case's failure that is no fault of TensorRT, if the reference bears one out."""
        with contextlib.suppress(Crash, ReferenceCrash):
            return self._ask(hint_for, case)
        return ""

    def empty_cache(self) -> None:
        """Keeps the kernels that earlier contexts have compiled from all later ones."""
        if self.description.has_cache:
            with contextlib.suppress(Crash):  # The next worker's is empty too.
                self._ask(Runner.empty_cache)

    def release(self) -> None:
        """Frees the engine. It is loaded again if it is needed."""
        self.worker.release(self.target.engine)

    def _ask(self, function: Callable[Concatenate[Runner, P], R], *args: P.args, **_: P.kwargs) -> R:
        """Runs the function in the worker. After a crash of the reference it asks again, with that on the CPU."""
        target = self.target
        of_the_reference = (stages.LOADING_REFERENCE, stages.REFERENCE)
        try:
            return self._ask_once(function, *args)
        except Crash as crash:
            # Between two requests, the reference is at work on the next case.
            if not target.reference or crash.stage not in (*of_the_reference, stages.STARTING):
                raise
            cause = crash.cause
        try:
            answer = self._ask_once(function, *args, on_cpu=True)
        except Crash as crash:
            if crash.stage not in of_the_reference:
                raise
            summary = f"the reference {target.reference} broke down, and not the engine: {crash.cause}"
            advice = f"Name another `reference`, or narrow the `inputs`, under {target.where()}."
            raise ReferenceCrash(summary, *crash.details, advice) from None
        if target.reference == target.onnx:
            self.reference_crash = cause
            vars(self).pop("pairing", None)  # It names the reference's device.
        return answer

    def _ask_once(self, function: Callable[..., R], *args: object, on_cpu: bool = False) -> R:
        target = self.target
        if on_cpu or self.reference_crash:
            target = target.with_settings(reference_device="cpu")
        self.worker.admit(target.code)
        answer = self.worker.request(target.engine, _knowing, self.known, function, *args, resource=(Runner, target))
        return cast(R, answer)

    def _ends_the_reference(self, upcoming: Case) -> bool:
        """Tells whether it was the reference, at work on the next case, that ended the worker."""
        before = self.reference_crash
        try:
            self.prepare(upcoming)
        except ReferenceCrash:
            return True
        return self.reference_crash != before


def _knowing(runner: Runner, known: Mapping[int, Known], function: Callable[..., R], *args: object) -> R:
    runner.known = known
    return function(runner, *args)


def _up_to_a_failure(calls: Iterable[Call]) -> list[Call]:
    made = []
    for call in calls:
        made.append(call)
        if call.failed:
            break
    return made


def _experiment(runner: Runner, perform: Perform, cases: Sequence[Case]) -> list[Call]:
    runner.restart()
    calls = [excused(runner, call) for call in perform(runner, cases)]
    # No call of an experiment can be made again by itself, so after a failure all bring their tensors.
    return calls if any(call.failed for call in calls) else [call.lightened() for call in calls]


def _step(runner: Runner, steps: Callable[[Runner], Iterator[R]], number: int) -> R:
    """Gives the step with this number. They are asked for in order, and a new worker first catches up."""
    if not number or not runner.ongoing:
        runner.ongoing = enumerate(steps(runner))
    return cast(R, next(step for place, step in runner.ongoing if place == number))
