"""rollout: with outputs that feed the next call, the engine drifts from the reference no more than rounding does."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from trtcheck.checks.rollout.state import pairs_of
from trtcheck.checks.rollout.steps import Course, Step, steps_of
from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.config.settings import Target
from trtcheck.core import Call, ConfigError, Drift, counted, percent
from trtcheck.failures.failure import VALUES, Failed, Failure
from trtcheck.judge.tolerance import CAP

_STORED_POINTS, _SHOWN_POINTS = 100, 7


class Rollout(BaseCheck):
    name = "rollout"
    needs_reference = gates_recording = True

    def applies_to(self, target: Target) -> bool:
        return bool(target.settings.state)

    def run(self, run: CheckRun) -> None:
        pairs = pairs_of(run.target.settings.state, run.signature, run.target.where("state"))
        run.space()
        steps = list(_steps(run, Course(run.profile.index, pairs, run.seed, run.target.settings.steps)))
        drifts = [drift for step in steps for drift in step.drifts]
        first_out = next((drift for drift in drifts if drift.error > drift.allowed), None)
        leader = first_out or max(drifts, key=lambda drift: drift.used, default=None)
        curve = [drift for drift in drifts if leader and drift.output == leader.output]
        run.result.drift = _thinned(curve, _STORED_POINTS, first_out)
        lines = _curve_lines(_thinned(curve, _SHOWN_POINTS, first_out))
        wrong = next((number for number, step in enumerate(steps, 1) if step.call.failed), None)
        if wrong and (not first_out or wrong <= first_out.step):
            _fail_in_one_step(run, steps[wrong - 1].call, wrong, lines)
        again = f"repeat:  {run.command_with(f'--trt-seed={run.options.seed}')} -k rollout"
        if first_out:
            alone = f"Step {wrong} is wrong by itself too." if wrong else "Each step by itself is within tolerance."
            headline = f"{first_out.output!r} has drifted out of tolerance at step {first_out.step}"
            raise Failed(headline, *lines, alone, again, causes=[VALUES])
        if leak := steps[-1].leak:
            name, gain, allowed = leak
            summary = f"On average over {len(steps)} steps; rounding explains up to {allowed:.3%}."
            run.fail(
                f"{name!r} {'gains' if gain > 0 else 'loses'} {abs(gain):.3%} in each step", summary, *lines, again
            )
        _conclude(run, steps, curve)


def _steps(run: CheckRun, course: Course) -> Iterator[Step]:
    for step in itertools.islice(
        run.session.follow(functools.partial(steps_of, course), course.profile), course.length
    ):
        if isinstance(step, Call):
            step = Step(step, end="the engine has failed")
        run.count(step.call)
        yield step
        if step.end:
            return


def _fail_in_one_step(run: CheckRun, call: Call, number: int, lines: Sequence[str]) -> None:
    """Its bundle has that call alone, with the state that the engine had by then."""
    failure = Failure([call], f"at step {number}", hints=lines)
    if call.inputs:
        raise failure
    run.fail(*failure.lines())


def _conclude(run: CheckRun, steps: Sequence[Step], curve: Sequence[Drift]) -> None:
    result, last, wanted = run.result, steps[-1], run.target.settings.steps
    done = result.counts.get("ok", 0)
    if done < 2:
        if last.call.status == "ok" and len(run.description.profiles) > 1:
            run.skip(f"After one step, {last.end}.")
        raise ConfigError(
            f"{run.target.where('state')}: no second step can be made, since {last.end}",
            "Correct `state`, or widen the profile.",
        )
    if last.call.status != "ok":
        result.not_checked.append(f"steps after {done} of {wanted}, since {last.end}")
    if partings := sum(step.has_parted for step in steps):
        result.not_checked.append(
            f"a drift over many steps. {counted(partings, 'time')}, a tie or the growth of honest rounding sent the "
            "states apart, and all went on from the engine's."
        )
    elif not curve:
        result.not_checked.append("a drift, since no output has floats that are compared place by place.")
    elif (room := max(drift.allowed for drift in curve)) > CAP:
        result.not_checked.append(f"a drift of {curve[0].output!r} under {room:.0%}, which honest rounding reaches.")
    profiles = dict.fromkeys(step.call.case.profile for step in steps)
    result.inferred += [f"{counted(done, 'step')}, on profile {' and then '.join(map(str, profiles))}"]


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
