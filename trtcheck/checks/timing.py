"""timing: the profile's min, opt and max are no slower than their baseline on this GPU model."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.checks.golden import namesakes, passes_golden
from trtcheck.checks.run import BaseCheck, CheckRun, Inconclusive, Lacking, no_inputs
from trtcheck.config.settings import Target
from trtcheck.core import Case, Layer, Timing
from trtcheck.core.text import milliseconds
from trtcheck.core.times import DISTURBANCE, merged
from trtcheck.failures.failure import Failed, Failure
from trtcheck.report import slowdown
from trtcheck.session.measuring import Effort, Measurement
from trtcheck.store import baselines, writes
from trtcheck.store.baselines import Baseline

_CAREFUL = Effort(warm_up_ms=200)
# A neighbour's bursts of work can hit several measurements in a row and pause whenever NVML is asked. So a slowdown
# is measured twice more, and after each the GPU must stay idle for this many seconds: longest before an alarm.
_QUIET_AFTER_REPEATS = (1.0, 5.0)
_QUIET_AFTER_RECORDING = 1.0
Key = tuple[str, str, str]


class TimingCheck(BaseCheck):
    name = "timing"
    needs_gpu_alone = True

    def gates(self, target: Target) -> bool:
        return not target.is_candidate

    def run(self, run: CheckRun) -> None:
        result = run.result
        recording = run.options.update_timings and not run.target.is_candidate
        origin = busy = None
        if recording:
            origin, busy = namesakes.claim(run, functools.partial(passes_golden, run)), run.session.other_work()
        result.speed.engine_bytes = run.target.engine.stat().st_size
        result.speed.device_memory_bytes = run.description.device_memory[result.profile]
        measured: dict[Case, Measurement] = {}
        for case in corners.bounds(run.space(), 0):
            if measurement := _measure(run, case, replace(_CAREFUL if recording else Effort(), by_layer=True)):
                measured[case] = measurement
                result.speed.timings += measurement.timings
        if not measured:
            raise no_inputs("no case could be timed", *result.not_checked, run.advice)
        if reason := next((entry.not_captured for entry in measured.values() if entry.not_captured), None):
            result.not_checked.append(f"the time as a CUDA graph: {reason}")
        if run.target.is_candidate:
            result.notes.append("A candidate's CPU times are shown, and never gate.")
            return
        result.speed.layers = merged(entry.layers for entry in measured.values())
        result.notes += [entry.float32_remark for entry in measured.values() if entry.float32_remark][:1]
        if busy:
            result.environment[DISTURBANCE] = busy
        _look_around(run, measured.values(), _QUIET_AFTER_RECORDING if recording else 0.0)
        if origin:
            _record(run)
            run.writes.append(origin)
        else:
            _gate(run, measured)


def _measure(run: CheckRun, case: Case, effort: Effort) -> Measurement | None:
    found = run.session.measure(case, effort)
    if isinstance(found, Measurement):
        return found
    if found.failed:
        raise Failure([found])
    run.result.not_checked.append(f"the time of {case.label}: {found.verdict.reason}")
    return None


def _look_around(run: CheckRun, measurements: Iterable[Measurement], quiet_seconds: float) -> None:
    """Puts what NVML sees besides the engine, if anything, in the result's environment."""
    known = run.result.environment.get(DISTURBANCE)
    throttling = next((entry.throttling for entry in measurements if entry.throttling), None)
    if disturbance := known or throttling or run.session.other_work(quiet_seconds):
        run.result.environment[DISTURBANCE] = disturbance


def _record(run: CheckRun) -> None:
    result, environment = run.result, run.description.environment
    if disturbance := result.environment.get(DISTURBANCE):
        raise Failed(
            f"no baseline was recorded, since {disturbance}", "Record on an idle, cool GPU. The old baseline is kept."
        )
    baseline = Baseline(
        engine=run.target.name,
        gpu=environment["gpu"],
        environment=dict(environment),
        engine_bytes=result.speed.engine_bytes or 0,
        device_memory_bytes=result.speed.device_memory_bytes or 0,
        timings=tuple(result.speed.timings),
        layers={result.bounds: tuple(result.speed.layers)},
    )
    run.writes.append(writes.baseline(baseline, [profile.key for profile in run.description.profiles]))
    result.notes.append(f"Recorded a baseline for {environment['gpu']}.")
    _note_unsteady(run, result.speed.timings)


def _note_unsteady(run: CheckRun, baselines: Iterable[Timing]) -> None:
    if unsteady := [timing for timing in baselines if not timing.steady and timing.method != "blocking"]:
        run.result.notes.append(f"The baseline of {_names(unsteady)} never became steady, and may hide a slowdown.")


def _baselines(run: CheckRun) -> tuple[dict[Key, Timing], Sequence[Layer]]:
    """Gives those of the timings that were measured, and the profile's layers."""
    root, gpu, result = run.options.folders.golden, run.description.environment["gpu"], run.result
    baseline = baselines.read(root, run.target.name, gpu)
    recorded = {timing.key: timing for timing in baseline.timings} if baseline else {}
    result.speed.baselines = [recorded[timing.key] for timing in result.speed.timings if timing.key in recorded]
    advice = f"Record one: {run.command_with('--trt-update-timings')}"
    if not (baseline and result.speed.baselines):
        others = ", ".join(baselines.other_gpus(root, run.target.name))
        why = f"; one from {others} is no gate" if others else ""
        raise Lacking(f"No timing baseline for {gpu}{' has this profile and method' if baseline else why}. {advice}")
    if new := [timing for timing in result.speed.timings if timing.key not in recorded]:
        result.not_checked.append(f"the time of {_names(new)}: there is no baseline. {advice}")
    _note_unsteady(run, result.speed.baselines)
    return {timing.key: timing for timing in result.speed.baselines}, baseline.layers.get(result.bounds, ())


def _gate(run: CheckRun, measured: Mapping[Case, Measurement]) -> None:
    result, threshold = run.result, run.target.settings.timing_threshold
    recorded, old_layers = _baselines(run)

    def is_over(timing: Timing) -> bool:
        return timing.key in recorded and timing.is_over(recorded[timing.key], threshold)

    # Whatever disturbs a measurement adds time, so a single one within the threshold clears a suspect.
    suspects = {timing.key: [timing] for timing in result.speed.timings if is_over(timing)}
    for quiet_seconds in _QUIET_AFTER_REPEATS:
        if not suspects or DISTURBANCE in result.environment:
            break
        cases = [case for case, first in measured.items() if any(timing.key in suspects for timing in first.timings)]
        repeats = [again for case in cases if (again := _measure(run, case, _CAREFUL))]
        for timing in (timing for again in repeats for timing in again.timings if timing.key in suspects):
            result.speed.timings = [timing if old.key == timing.key else old for old in result.speed.timings]
            suspects[timing.key].append(timing)
        suspects = {key: runs for key, runs in suspects.items() if is_over(runs[-1])}
        if suspects:
            _look_around(run, repeats, quiet_seconds)
    lines = [_versus(runs[-1], recorded[key]) for key, runs in suspects.items()]
    doubts = [_doubt(runs, recorded[key], threshold) for key, runs in suspects.items()]
    if doubt := result.environment.get(DISTURBANCE) or (doubts and all(doubts) and doubts[0]):
        raise Inconclusive(f"{'Slower' if suspects else 'No slower'}, but inconclusive: {doubt}.", *lines)
    if suspects:
        result.speed.baseline_layers = list(old_layers)
        corner = slowdown.worst_corner((recorded[key], runs[-1]) for key, runs in suspects.items())
        raise Failed(
            f"slower than its baseline by over {threshold:.0%}",
            *lines,
            *slowdown.lines(slowdown.parts(old_layers, result.speed.layers, corner), corner),
            "It held on further contexts. If that is meant, record again with --trt-update-timings.",
        )


def _doubt(runs: Sequence[Timing], baseline: Timing, threshold: float) -> str | None:
    """None if two of the measurements leave no doubt."""
    doubts = [timing.doubt(baseline, threshold) for timing in runs]
    return None if doubts.count(None) >= 2 else next(filter(None, doubts), "it could not be measured again")


def _names(listed: Iterable[Timing]) -> str:
    return ", ".join(f"{timing.corner} ({timing.method})" for timing in listed)


def _versus(timing: Timing, baseline: Timing) -> str:
    change = f" ({timing.median / baseline.median - 1:+.1%})" if baseline.median else ""
    return (
        f"{timing.corner:<8} {timing.call}   {timing.method} {milliseconds(timing.median)} ms, "
        f"baseline {milliseconds(baseline.median)} ms{change}"
    )
