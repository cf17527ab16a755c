"""timing: the profile's min, opt and max are no slower than their baseline on this GPU model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.checks.golden import claim_folder
from trtcheck.checks.run import BaseCheck, CheckRun, Lacking, Skipped, no_inputs
from trtcheck.config.settings import Target
from trtcheck.core import Case, Timing, milliseconds
from trtcheck.core.times import DISTURBANCE, merged
from trtcheck.failures.failure import Failed, Failure
from trtcheck.report import slowdown
from trtcheck.session.measuring import Effort, Measurement
from trtcheck.store import baselines, writes

_CAREFUL = Effort(warm_up_ms=200)
# A neighbour's bursts of work can hit several measurements in a row and pause whenever NVML is asked. So a slowdown
# is measured twice more, and after each the GPU must stay idle for this many seconds: longest before an alarm.
_QUIET_AFTER_REPEATS = (1.0, 5.0)
_QUIET_AFTER_RECORDING = 1.0


class Inconclusive(Skipped):
    """The check ran, under conditions that make its result worthless."""

    outcome = "inconclusive"


class TimingCheck(BaseCheck):
    name = "timing"
    needs_gpu_alone = True

    def gates(self, target: Target) -> bool:
        return not target.is_candidate

    def run(self, run: CheckRun) -> None:
        if run.target.is_candidate:
            space = run.space()
            _measure_all(run, [space.case(space.corner("opt"), label="opt")], Effort())
            run.note("A candidate's CPU time is shown, and never gates.")
        elif run.options.update_timings:
            _record(run)
        else:
            _gate(run)


def _measure_all(run: CheckRun, cases: Iterable[Case], effort: Effort) -> dict[Case, Measurement]:
    """Also puts the figures in the result."""
    speed = run.result.speed
    speed.engine_bytes = run.path.stat().st_size
    speed.device_memory_bytes = run.description.device_memory[run.profile.index]
    measured = {}
    for case in cases:
        if measurement := _measure(run, case, replace(effort, by_layer=True)):
            measured[case] = measurement
            speed.timings += measurement.timings
    if not measured:
        raise no_inputs("no case could be timed", *run.result.not_checked, run.advice)
    if reasons := [entry.not_captured for entry in measured.values() if entry.not_captured]:
        run.leave_out(f"the time as a CUDA graph: {reasons[0]}")
    speed.layers = merged(entry.layers for entry in measured.values())
    run.result.notes += [entry.float32_remark for entry in measured.values() if entry.float32_remark][:1]
    return measured


def _measure(run: CheckRun, case: Case, effort: Effort) -> Measurement | None:
    found = run.session.measure(case, effort)
    if isinstance(found, Measurement):
        return found
    if found.failed:
        raise Failure([found])
    run.leave_out(f"the time of {case.label}: {found.verdict.reason}")
    return None


def _disturbance(run: CheckRun, measurements: Iterable[Measurement], quiet_seconds: float = 0.0) -> str | None:
    """Gives the first thing that NVML has seen besides the engine, and keeps it in the result's environment."""
    environment = run.result.environment
    throttling = next((entry.throttling for entry in measurements if entry.throttling), None)
    if found := environment.get(DISTURBANCE) or throttling or run.session.other_work(quiet_seconds):
        environment[DISTURBANCE] = found
    return found


def _record(run: CheckRun) -> None:
    origin = claim_folder(run)
    _disturbance(run, [])
    measured = _measure_all(run, corners.bounds(run.space(), 0), _CAREFUL)
    if disturbance := _disturbance(run, measured.values(), _QUIET_AFTER_RECORDING):
        raise Failed(
            f"no baseline was recorded, since {disturbance}", "Record on an idle, cool GPU. The old baseline is kept."
        )
    speed = run.result.speed
    baseline = baselines.Baseline(
        engine=run.target.name,
        gpu=run.description.environment["gpu"],
        environment=dict(run.description.environment),
        engine_bytes=speed.engine_bytes or 0,
        device_memory_bytes=speed.device_memory_bytes or 0,
        timings=tuple(speed.timings),
        layers={run.profile.key: tuple(speed.layers)},
    )
    run.writes += [writes.baseline(baseline, [profile.key for profile in run.description.profiles]), origin]
    run.note(f"Recorded a baseline for {baseline.gpu}.")
    _note_unsteady(run, speed.timings)


def _gate(run: CheckRun) -> None:
    speed = run.result.speed
    threshold = run.settings.timing_threshold
    baseline = _baseline(run)
    measured = _measure_all(run, corners.bounds(run.space(), 0), Effort())
    disturbance = _disturbance(run, measured.values())
    recorded = _recorded(run, baseline)

    def is_over(timing: Timing) -> bool:
        return timing.key in recorded and timing.is_over(recorded[timing.key], threshold)

    # Whatever disturbs a measurement adds time, so a single one within the threshold clears a suspect.
    suspects = {timing.key: [timing] for timing in speed.timings if is_over(timing)}
    for quiet_seconds in _QUIET_AFTER_REPEATS:
        if disturbance:
            break
        cases = [case for case, first in measured.items() if any(timing.key in suspects for timing in first.timings)]
        repeats = [again for case in cases if (again := _measure(run, case, _CAREFUL))]
        for again in repeats:
            for timing in again.timings:
                suspects.get(timing.key, []).append(timing)
        speed.timings = [suspects.get(timing.key, [timing])[-1] for timing in speed.timings]
        suspects = {key: runs for key, runs in suspects.items() if is_over(runs[-1])}
        if suspects:
            disturbance = _disturbance(run, repeats, quiet_seconds)

    slower = [(recorded[key], runs[-1]) for key, runs in suspects.items()]
    lines = [_versus(*pair) for pair in slower]
    doubts = [_doubt(runs, recorded[key], threshold) for key, runs in suspects.items()]
    if disturbance or (doubts and all(doubts)):
        raise Inconclusive(
            f"{'Slower' if slower else 'No slower'}, but inconclusive: {disturbance or doubts[0]}.", *lines
        )
    if slower:
        speed.baseline_layers = list(baseline.layers.get(run.profile.key, ()))
        corner = slowdown.worst_corner(slower)
        raise Failed(
            f"slower than its baseline by over {threshold:.0%}",
            *lines,
            *slowdown.lines(slowdown.parts(speed.baseline_layers, speed.layers, corner), corner),
            "It held on further contexts. If that is meant, record again with --trt-update-timings.",
        )


def _baseline(run: CheckRun) -> baselines.Baseline:
    root = run.options.folders.golden
    gpu = run.description.environment["gpu"]
    if baseline := baselines.read(root, run.target.name, gpu):
        return baseline
    others = ", ".join(baselines.other_gpus(root, run.target.name))
    why = f"; one from {others} is no gate" if others else ""
    raise Lacking(f"No timing baseline for {gpu}{why}. {_record_one(run)}")


def _recorded(run: CheckRun, baseline: baselines.Baseline) -> dict[tuple[str, str, str], Timing]:
    """Gives the baseline's timings. The result gets those of the calls that were measured."""
    speed = run.result.speed
    recorded = {timing.key: timing for timing in baseline.timings}
    speed.baselines = [recorded[timing.key] for timing in speed.timings if timing.key in recorded]
    if not speed.baselines:
        raise Lacking(f"No timing baseline for {baseline.gpu} has this profile and method. {_record_one(run)}")
    if new := [timing for timing in speed.timings if timing.key not in recorded]:
        run.leave_out(f"the time of {_names(new)}: there is no baseline. {_record_one(run)}")
    _note_unsteady(run, speed.baselines)
    return recorded


def _record_one(run: CheckRun) -> str:
    return f"Record one: {run.command_with('--trt-update-timings')}"


def _note_unsteady(run: CheckRun, timings: Iterable[Timing]) -> None:
    if unsteady := [timing for timing in timings if not timing.steady and not timing.waits]:
        run.note(f"The baseline of {_names(unsteady)} never became steady, and may hide a slowdown.")


def _doubt(runs: Sequence[Timing], baseline: Timing, threshold: float) -> str | None:
    """Gives why the slowdown may not be the engine's, unless two of the measurements leave no doubt."""
    doubts = [timing.doubt(baseline, threshold) for timing in runs]
    return None if doubts.count(None) >= 2 else next(filter(None, doubts), "it could not be measured again")


def _names(listed: Iterable[Timing]) -> str:
    return ", ".join(f"{timing.corner} ({timing.method})" for timing in listed)


def _versus(baseline: Timing, timing: Timing) -> str:
    change = f" ({timing.median / baseline.median - 1:+.1%})" if baseline.median else ""
    return (
        f"{timing.corner:<8} {timing.call}   {timing.method} {milliseconds(timing.median)} ms, "
        f"baseline {milliseconds(baseline.median)} ms{change}"
    )
