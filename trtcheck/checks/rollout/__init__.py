"""rollout: with outputs that feed the next call, the engine drifts from the reference no more than rounding does."""

import contextlib
import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.checks.rollout.state import first_case, initial_state, next_case, pairs_of, prepare_step
from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.config.settings import Target
from trtcheck.core import HALVES, Call, ConfigError, Drift, RunError, Tensors, counted, norms, percent, show_shape
from trtcheck.failures.failure import VALUES, Failed, Failure
from trtcheck.judge.floats import compare_by_rule
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import L2, PEAK
from trtcheck.judge.tolerance import CAP, L2_FACTOR, VACUOUS, jump_size
from trtcheck.judge.verdict import Judge
from trtcheck.session.runner import Runner

_STORED_POINTS = 100
_SHOWN_POINTS = 7
# The floor of a single step changes little, so it is measured on every so many.
_FLOOR_STEPS = 8
# Half precision rounds to the nearest, so its errors have no direction. This many roundings are room for approximate
# functions. TF32 may truncate, which shrinks every product.
_STEADY_GAIN = 1.5
_STANDARD_ERRORS = 4
_ENOUGH_STEPS = 16


@dataclass
class Step:
    call: Call
    """Its verdict is on this step alone, from the engine's state."""
    end: str = ""
    """It says why there is no next step."""
    drifts: Sequence[Drift] | None = ()
    """It is None if the states have parted, and all have gone on from the engine's."""
    leak: tuple[str, float, float] | None = None


class Rollout(BaseCheck):
    name = "rollout"
    needs_reference = gates_recording = True

    def applies_to(self, target: Target) -> bool:
        return bool(target.settings.state)

    def run(self, run: CheckRun) -> None:
        steps = _follow(run)
        drifts = [drift for step in steps for drift in step.drifts or ()]
        first_out = next((drift for drift in drifts if drift.is_out), None)
        leader = first_out or max(drifts, key=lambda drift: drift.used, default=None)
        curve = [drift for drift in drifts if leader and drift.output == leader.output]
        run.result.drift = _thinned(curve, _STORED_POINTS, first_out)
        lines = _curve_lines(_thinned(curve, _SHOWN_POINTS, first_out))
        last = steps[-1]
        if last.call.failed and not first_out:
            # Its bundle has that call alone, with the state that the engine had by then.
            failure = Failure([last.call], f"at step {len(steps)}", hints=lines)
            raise failure if last.call.inputs else Failed(*failure.lines())
        again = f"repeat:  {run.command_with(f'--trt-seed={run.options.seed}')} -k rollout"
        if first_out:
            alone = "Each step by itself is within tolerance."
            if last.call.failed:
                alone = f"Step {len(steps)} is wrong by itself too."
            headline = f"{first_out.output!r} has drifted out of tolerance at step {first_out.step}"
            raise Failed(headline, *lines, alone, again, causes=[VALUES])
        if last.leak:
            name, gain, allowed = last.leak
            headline = f"{name!r} {'gains' if gain > 0 else 'loses'} {abs(gain):.3%} in each step"
            summary = f"On average over {len(steps)} steps; rounding explains up to {allowed:.3%}."
            raise Failed(headline, summary, *lines, again)
        _conclude(run, steps, curve)


def _follow(run: CheckRun) -> list[Step]:
    sources = pairs_of(run.settings.state, run.signature, run.target.where("state"))
    profile = run.space().profile
    steps = []
    for step in run.session.follow(functools.partial(_steps, profile, sources, run.seed), profile):
        if isinstance(step, Call):
            step = Step(step, "the engine has failed")
        run.count(step.call)
        steps.append(step)
        if step.end or len(steps) == run.settings.steps:
            break
    return steps


def _conclude(run: CheckRun, steps: Sequence[Step], curve: Sequence[Drift]) -> None:
    last = steps[-1]
    done = run.result.counts.get("ok", 0)
    if done < 2:
        if last.call.status == "ok" and len(run.description.profiles) > 1:
            run.skip(f"After one step, {last.end}.")
        raise ConfigError(
            f"{run.target.where('state')}: no second step can be made, since {last.end}",
            "Correct `state`, or widen the profile.",
        )
    if last.call.status != "ok":
        run.leave_out(f"steps after {done} of {run.settings.steps}, since {last.end}")
    if partings := sum(step.drifts is None for step in steps):
        run.leave_out(
            f"a drift over many steps. {counted(partings, 'time')}, a tie or the growth of honest rounding sent the "
            "states apart, and all went on from the engine's."
        )
    elif not curve:
        run.leave_out("a drift, since no output has floats that are compared place by place.")
    elif (room := max(drift.allowed for drift in curve)) > CAP:
        run.leave_out(f"a drift of {curve[0].output!r} under {room:.0%}, which honest rounding reaches.")
    profiles = dict.fromkeys(step.call.case.profile for step in steps)
    run.result.inferred.append(f"{counted(done, 'step')}, on profile {' and then '.join(map(str, profiles))}")


def _thinned(curve: Sequence[Drift], count: int, kept: Drift | None) -> list[Drift]:
    places = {round(index * (len(curve) - 1) / (count - 1)) for index in range(count)}
    return [drift for place, drift in enumerate(curve) if place in places or drift is kept]


def _curve_lines(points: Sequence[Drift]) -> list[str]:
    rows = {
        "step": [str(point.step) for point in points],
        "drift": [percent(point.error) for point in points],
        "allowed": [percent(point.allowed) for point in points],
    }
    return [f"{title:<8}{''.join(f' {cell:<8}' for cell in cells)}".rstrip() for title, cells in rows.items() if points]


def _steps(profile: int, sources: Mapping[str, str], seed: int, runner: Runner) -> Iterator[Step]:
    """Makes the calls, in the worker. `sources` has the output that feeds each input."""

    def fed(outputs: Tensors) -> Tensors:
        return {name: outputs[source].copy() for name, source in sources.items()}

    runner.restart()
    case = first_case(runner.space(profile), sources, seed)
    state: Tensors = initial_state(runner, case, sources)
    others = [state] * 3
    drifting = Drifting(set(sources.values()))
    leak = Leak()
    for number in itertools.count():
        judge = runner.judge(case.profile)
        variants = judge.variants
        call = runner.call(prepare_step(runner, case, state, number))
        if call.outputs:
            call = call.judged(judge.compare(call.outputs, call.expected, call.inputs), call.expected)
        step = Step(call.lightened())
        if call.status != "ok":
            step.end = call.verdict.reason or "the engine has failed"
        else:
            if variants.rounds_to in HALVES and not variants.is_quantized:
                rounded = None if number % _FLOOR_STEPS else variants.rounded(call.inputs)
                leak.add(judge, call, sources.values(), rounded)
            results = _reference_runs(runner, judge, [{**call.inputs, **other} for other in others], number)
            step.drifts = drifting.measure(judge, call, number + 1, *results)
            state = fed(call.outputs)
            others = [fed(outputs) if outputs and step.drifts is not None else state for outputs in results]
            if following := next_case(runner, case, state):
                case = following
            else:
                name = next(iter(state))
                step.end = f"no profile takes {name} {show_shape(state[name].shape)} with the other inputs"
        if step.end or number + 1 == runner.target.settings.steps:
            step.leak = leak.worst(variants.roundoff)
        yield step


def _reference_runs(runner: Runner, judge: Judge, inputs: Sequence[Tensors], number: int) -> list[Tensors | None]:
    """Gives the outputs of an exact run, a rounded run and a probe, each of which keeps a state of its own."""
    assert runner.reference
    truth = None
    with contextlib.suppress(RunError):
        truth = runner.reference.run(inputs[0])
    rounded = judge.variants.rounded(inputs[1])
    # With no rounded run, one salt throughout stands for weights that are rounded the same way in every step.
    salt = 0 if not rounded and judge.variants.precision.floats in HALVES else number
    return [truth, rounded, judge.variants.probe(inputs[2], salt=salt, gain=1)]


def _outputs(judge: Judge, inputs: Tensors, actual: Tensors, expected: Tensors) -> dict[str, Output]:
    """Gives the float outputs that are compared place by place."""
    reruns = judge.reruns(inputs)
    outputs = (judge.output(name, reruns, actual, expected) for name in expected if name in actual)
    fitting = (output for output in outputs if output.has_expected_shape and output.expected.size)
    return {
        out.name: out
        for out in fitting
        if out.is_float and not (out.rule.ignore or out.fact.random) and out.rule.compare == "ordered"
    }


class Drifting:
    """The engine may drift from the reference a few times as far as rounding makes that drift."""

    def __init__(self, state: Collection[str]) -> None:
        self._state = state
        self._room: dict[str, float] = {}
        """By output, this is the error that is allowed. It is a root mean square, since a cache grows."""

    def measure(
        self, judge: Judge, call: Call, step: int, truth: Tensors | None, *rounded: Tensors | None
    ) -> list[Drift] | None:
        """Gives each output's drift from `truth`. The call has its verdict as a step by itself.

        Gives None if a tie has fallen the other way or rounding has swamped the state, so that a drift says nothing.
        The next step is then measured afresh.
        """
        if truth:
            runs = [call.outputs, *filter(None, rounded)]
            compared = [_outputs(judge, call.inputs, outputs, truth) for outputs in runs]
            drifts = list(self._drifts(call, step, *compared))
            is_swamped = any(drift.output in self._state and not drift.allowed < VACUOUS for drift in drifts)
            if not (is_swamped or any(self._has_parted(*run, truth) for run in zip(runs, compared, strict=True))):
                return drifts
        self._room.clear()
        return None

    def _drifts(self, call: Call, step: int, own: dict[str, Output], *others: dict[str, Output]) -> Iterator[Drift]:
        for name, output in own.items():
            root = math.sqrt(output.expected.size)
            size = float(output.ruler.size[L2])
            if output.rule.has_tolerance:
                finding, score = compare_by_rule(output)
                assert score
                error = max(score.error, 1.01 * score.allowed) if finding else min(score.error, score.allowed)
                yield Drift(name, step, error, score.allowed)
            elif (name in self._state or not output.fact.can_jump) and name in call.verdict.scores and size:
                floors = [L2_FACTOR * float(other[name].error[L2]) for other in others if name in other]
                # One step's floor can be luck, so the room never shrinks.
                room = max(call.verdict.scores[name].allowed * size, *floors, 0) / root
                self._room[name] = max(self._room.get(name, 0.0), room)
                yield Drift(name, step, float(output.error[L2]) / size, self._room[name] * root / size)

    def _has_parted(self, outputs: Tensors, smooth: Mapping[str, Output], truth: Tensors) -> bool:
        for name in self._state:
            if output := smooth.get(name):
                differs = output.fact.can_jump and output.error[PEAK] > jump_size(
                    output.ruler.size[PEAK], output.roundoff
                )
            elif truth[name].dtype.kind in "biu":
                differs = not np.array_equal(outputs[name], truth[name])
            else:
                differs = outputs[name].shape != truth[name].shape
            if differs:
                return True
        return False


class Leak:
    """Finds a state that each step scales by a little. A model that forgets keeps that within any norm's tolerance.

    But it lies along the state in every step, so its mean shows where rounding's is next to nothing.
    """

    def __init__(self) -> None:
        self._gains: dict[str, list[float]] = defaultdict(list)
        self._floors: dict[str, list[float]] = defaultdict(list)

    def add(self, judge: Judge, call: Call, state: Collection[str], rounded: Tensors | None) -> None:
        """`rounded` is the same step as the call's, on the engine's state."""
        others = _outputs(judge, call.inputs, rounded, call.expected) if rounded else {}
        for name, output in _outputs(judge, call.inputs, call.outputs, call.expected).items():
            size = float(output.ruler.size[L2])
            if name in state and not output.rule.has_tolerance and 0 < size < math.inf:
                wanted = np.asarray(output.ruler.expected, np.float64)
                error = output.ruler.without_fills(output.comparable(output.actual)).astype(np.float64) - wanted
                gain = float((error * wanted).sum()) / size**2
                self._gains[name].append(gain)
                if name in others:
                    self._floors[name].append(float(others[name].error[L2]) / size)
                elif not output.usual.l2:  # With no rounded run, the rest of the error shows rounding's size.
                    self._floors[name].append(norms(error, gain * wanted)[0] / size)

    def worst(self, roundoff: float) -> tuple[str, float, float] | None:
        """Gives the output whose mean gain is furthest out, that gain, and what was allowed."""
        found = []
        for name, gains in self._gains.items():
            if len(gains) >= _ENOUGH_STEPS and (floors := self._floors[name]):
                mean = statistics.fmean(gains)
                standard_error = float(np.std(gains)) / math.sqrt(len(gains) - 1)
                allowed = max(_STEADY_GAIN * roundoff, statistics.median(floors)) + _STANDARD_ERRORS * standard_error
                if abs(mean) > allowed:
                    found.append((name, mean, allowed))
        return max(found, key=lambda entry: abs(entry[1]) / entry[2], default=None)
