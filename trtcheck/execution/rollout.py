"""Calls whose outputs feed the next one. The engine, the reference and its rounded runs each keep their own state."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from trtcheck.cases import steps
from trtcheck.core import DTYPES, Array, Call, Case, Drift, Score, Tensors, show_shape
from trtcheck.core.errors import RunError
from trtcheck.core.precision import HALVES
from trtcheck.execution import stages
from trtcheck.execution.runner import Runner
from trtcheck.judge.drift import Drifting, Leak
from trtcheck.judge.verdict import Judge
from trtcheck.worker.messages import announce

# The floor of a single step changes little, so it is measured on every so many.
_FLOOR_STEPS = 8


@dataclass(frozen=True)
class Course:
    profile: int
    state: Mapping[str, str]
    """By input, the output that feeds it."""
    seed: int


@dataclass(frozen=True)
class Step:
    call: Call
    """Its verdict is on this step alone, from the engine's state."""
    drifts: tuple[Drift, ...] = ()
    has_parted: bool = False
    """All have gone on from the engine's state."""
    leak: tuple[str, float, float] | None = None
    end: str = ""
    """Why there is no next step."""


def step_of(runner: Runner, course: Course, number: int) -> Step:
    """Steps are asked for in order. A new worker first catches up."""
    if not number or not runner.ongoing:
        runner.ongoing = enumerate(_Rollout(runner, course).steps())
    step: Step = next(step for place, step in runner.ongoing if place == number)
    return step


class _Rollout:
    def __init__(self, runner: Runner, course: Course) -> None:
        assert runner.engine.reference
        self._runner, self._course, self._reference = runner, course, runner.engine.reference
        self._drifting, self._leak = Drifting(set(course.state.values())), Leak()
        self._has_failed = False
        self._scores: dict[str, Score] = {}

    def steps(self) -> Iterator[Step]:
        runner, course = self._runner, self._course
        runner.restart()
        case = steps.first_case(runner.engine.valid_inputs(course.profile).space, course.state, course.seed)
        state = self._initial(case)
        # The exact state, then those of a rounded run and of a probe.
        others, number = [state] * 3, 0
        while True:
            judge = runner.engine.judge(case.profile)
            call = self._call(judge, case, state, number)
            if (
                not call.outputs
                or call.verdict.unchecked
                or any(found.kind not in ("value", "coarse") for found in call.verdict.findings)
            ):
                yield Step(call.lightened(), end=call.verdict.reason or "the engine has failed")
                return
            truth, *rounded = results = self._others(judge, call, others, number)
            runs = [outputs for outputs in rounded if outputs]
            drifts = self._drifting.measure(judge, call, number + 1, truth, runs)
            has_parted = drifts is None
            state = self._fed(call.outputs)
            others = [self._fed(outputs) if outputs and not has_parted else state for outputs in results]
            leak = self._leak.worst(judge.variants.roundoff)
            following = self._following(case, state, number + 1)
            shapes = ", ".join(f"{name} {show_shape(value.shape)}" for name, value in list(state.items())[:1])
            end = "" if following else f"no profile takes {shapes} with the other inputs"
            yield Step(call.lightened(), tuple(drifts or ()), has_parted, leak, end)
            if not following:
                return
            case, number = following, number + 1

    def _initial(self, case: Case) -> dict[str, Array]:
        """Zeros, as programs start, unless the input's values are known or no other input would move it."""
        feeds, given = self._runner.engine.valid_inputs(case.profile).space.feeds, self._runner.inputs(case)
        is_driven = len(self._course.state) < len(feeds)
        free = [name for name, feed in feeds.items() if feed.kind == "values" and not (feed.range or feed.values)]
        return {
            name: np.zeros_like(given[name]) if is_driven and name in free else given[name]
            for name in self._course.state
        }

    def _fed(self, outputs: Tensors) -> dict[str, Array]:
        return {name: outputs[source].copy() for name, source in self._course.state.items()}

    def _call(self, judge: Judge, case: Case, state: Tensors, number: int) -> Call:
        runner, specs = self._runner, self._runner.runtime.signature.inputs
        if not (call := runner.prepare_inputs(case)).reached_engine:
            return call
        positions = steps.counting_on(runner.engine.valid_inputs(case.profile).space, state, call.inputs, number)
        held = {name: value.astype(DTYPES[specs[name].dtype].numpy, copy=False) for name, value in state.items()}
        call = dataclasses.replace(
            call, inputs={**call.inputs, **positions, **held}, description=f"step {number + 1}: {call.description}"
        )
        announce(stages.REFERENCE)
        call = runner.call(runner.with_expected(call))
        if not call.outputs:
            return call
        # After a failure only the drift is wanted, and a further verdict would take many runs of the reference.
        if self._has_failed:
            return dataclasses.replace(call, verdict=dataclasses.replace(call.verdict, scores=self._scores))
        call = call.judged(judge.compare(call.outputs, call.expected, call.inputs), call.expected)
        self._has_failed, self._scores = call.failed, call.verdict.scores
        if judge.variants.rounds_to in HALVES and not judge.variants.is_quantized and call.status == "ok":
            rounded = None if number % _FLOOR_STEPS else judge.variants.rounded(call.inputs)
            self._leak.add(judge, call, self._course.state.values(), rounded)
        return call

    def _others(self, judge: Judge, call: Call, states: list[dict[str, Array]], number: int) -> list[Tensors | None]:
        exact, rounded, probed = ({**call.inputs, **state} for state in states)
        try:
            truth = self._reference.run(exact)
        except RunError:
            truth = None
        variants = judge.variants
        outputs = variants.rounded(rounded)
        # With no rounded run, one salt throughout stands for weights that are rounded the same way in every step.
        salt = 0 if not outputs and variants.precision.floats in HALVES else number
        return [truth, outputs, variants.probe(probed, salt=salt, gain=1)]

    def _following(self, case: Case, state: Tensors, number: int) -> Case | None:
        """On the same profile if it takes the state. Otherwise on another, as a decoder goes on after its prefill."""
        engine, shapes = self._runner.engine, {name: value.shape for name, value in state.items()}
        profiles = sorted(engine.runtime.profiles, key=lambda profile: profile.index != case.profile)
        spaces = (engine.valid_inputs(profile.index).space for profile in profiles if not profile.refusal(shapes))
        return next(
            filter(None, (steps.next_case(space, shapes, self._course.seed + number) for space in spaces)), None
        )
