"""Calls whose outputs feed the next one. The engine, the reference and its rounded runs each keep their own state."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trtcheck.cases.space import Sizes, Space
from trtcheck.checks.rollout.drift import Drifting, Leak
from trtcheck.core import DTYPES, HALVES, Array, Call, Case, Drift, RunError, Score, Shape, Tensors, show_shape
from trtcheck.judge.verdict import Judge
from trtcheck.session import stages
from trtcheck.session.runner import Runner
from trtcheck.session.stages import announce

# The floor of a single step changes little, so it is measured on every so many.
_FLOOR_STEPS = 8


@dataclass(frozen=True)
class Course:
    profile: int
    state: Mapping[str, str]
    """It has the output that feeds each input."""
    seed: int
    length: int


@dataclass(frozen=True)
class Step:
    call: Call
    """Its verdict is on this step alone, from the engine's state."""
    drifts: tuple[Drift, ...] = ()
    has_parted: bool = False
    """All have gone on from the engine's state."""
    leak: tuple[str, float, float] | None = None
    end: str = ""
    """It says why there is no next step."""


def steps_of(course: Course, runner: Runner) -> Iterator[Step]:
    return _Rollout(runner, course).steps()


class _Rollout:
    def __init__(self, runner: Runner, course: Course) -> None:
        assert runner.reference
        self._runner, self._course, self._reference = runner, course, runner.reference
        self._drifting, self._leak = Drifting(set(course.state.values())), Leak()
        self._has_failed = False
        self._scores: dict[str, Score] = {}

    def steps(self) -> Iterator[Step]:
        runner, course = self._runner, self._course
        runner.restart()
        case = first_case(runner.space(course.profile), course.state, course.seed)
        state = self._initial(case)
        # The exact state, then those of a rounded run and of a probe.
        others, number = [state] * 3, 0
        while True:
            judge = runner.judge(case.profile)
            call = self._call(judge, case, state, number)
            if (
                not call.outputs
                or call.verdict.unchecked
                or any(found.kind not in ("value", "coarse") for found in call.verdict.findings)
            ):
                leak = self._leak.worst(judge.variants.roundoff)
                yield Step(call.lightened(), leak=leak, end=call.verdict.reason or "the engine has failed")
                return
            truth, *rounded = results = self._others(judge, call, others, number)
            runs = [outputs for outputs in rounded if outputs]
            drifts = self._drifting.measure(judge, call, number + 1, truth, runs)
            has_parted = drifts is None
            state = self._fed(call.outputs)
            others = [self._fed(outputs) if outputs and not has_parted else state for outputs in results]
            following = self._following(case, state, number + 1)
            is_last = not following or number + 1 == course.length
            leak = self._leak.worst(judge.variants.roundoff) if is_last else None
            shapes = ", ".join(f"{name} {show_shape(value.shape)}" for name, value in list(state.items())[:1])
            end = "" if following else f"no profile takes {shapes} with the other inputs"
            yield Step(call.lightened(), tuple(drifts or ()), has_parted, leak, end)
            if not following:
                return
            case, number = following, number + 1

    def _initial(self, case: Case) -> dict[str, Array]:
        """It is zeros, as in a program, unless the input's values are known or no other input would move it."""
        feeds, given = self._runner.space(case.profile).feeds, self._runner.inputs(case)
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
        positions = counting_on(runner.space(case.profile), state, call.inputs, number)
        held = {name: value.astype(DTYPES[specs[name].dtype].numpy, copy=False) for name, value in state.items()}
        call = replace(
            call, inputs={**call.inputs, **positions, **held}, description=f"step {number + 1}: {call.description}"
        )
        announce(stages.REFERENCE)
        call = runner.call(runner.with_expected(call))
        if not call.outputs:
            return call
        # After a failure only the drift is wanted, and a further verdict would take many runs of the reference.
        if self._has_failed:
            return replace(call, verdict=replace(call.verdict, scores=self._scores))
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
        """It stays on a profile that takes the state, and otherwise moves on, as a decoder does after its prefill."""
        engine, shapes = self._runner, {name: value.shape for name, value in state.items()}
        profiles = sorted(engine.runtime.profiles, key=lambda profile: profile.index != case.profile)
        spaces = (engine.space(profile.index) for profile in profiles if not profile.refusal(shapes))
        return next(filter(None, (next_case(space, shapes, self._course.seed + number) for space in spaces)), None)


# A short prompt leaves the cache room to grow.
_PROMPT = 5


def first_case(space: Space, state: Collection[str], seed: int) -> Case:
    caches = {name: space.dims[name].min for name in _cache_dims(space, state)}
    wanted = {dim.name: min(dim.opt, _PROMPT) if caches else dim.opt for dim in space.free}
    shortest = _pinned(space, caches).fit(wanted)
    return _case(space, shortest if space.admits(shortest) else space.fit(wanted), seed)


def next_case(space: Space, shapes: Mapping[str, Shape], seed: int) -> Case | None:
    """Gives the case with the fewest new tokens for state of these shapes, or None if the profile has none."""
    held: Sizes = {}
    for name, shape in shapes.items():
        sizes = map(space.leader, space.feeds[name].sizes)
        held |= {size: given for size, given in zip(sizes, shape, strict=False) if isinstance(size, str)}
    free = _pinned(space, held).corner("min" if _cache_dims(space, shapes) else "opt")
    case = _case(space, free, seed)
    return case if space.admits(free) and shapes.items() <= space.shapes(case).items() else None


def counting_on(space: Space, state: Collection[str], inputs: Mapping[str, Array], step: int) -> dict[str, Array]:
    """Gives the positions that no growing cache tells, as beside one of a fixed size."""
    moved = {}
    for name, feed in space.feeds.items():
        if feed.kind == "positions" and name not in state and not _cache_dims(space, state):
            count = inputs[name].shape[-1]
            later = np.broadcast_to(step * count + np.arange(count), inputs[name].shape)
            moved[name] = (later % (int(feed.range[1]) + 1) if feed.range else later).astype(inputs[name].dtype)
    return moved


def _pinned(space: Space, sizes: Sizes) -> Space:
    """One of them may itself follow from others, as a cache's length does from its mask's."""
    return space.with_dims(*(space.dims[name].limited_to([size], "") for name, size in sizes.items()))


def _case(space: Space, sizes: Sizes, seed: int) -> Case:
    """Padding that changed from step to step would hide parts of the state."""
    return space.unpadded(space.case(sizes, seed))


def _cache_dims(space: Space, state: Collection[str]) -> set[str]:
    """Gives those that the state has and no other input does. An empty cache of a prefill profile is one too."""

    def dims_of(names: Collection[str]) -> set[str]:
        sizes = (space.leader(size) for name in names for size in space.feeds[name].sizes)
        return {size for size in sizes if isinstance(size, str)}

    return dims_of(state) - dims_of(space.feeds.keys() - set(state))
