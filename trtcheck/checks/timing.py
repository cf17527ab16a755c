"""timing: the profile's min, opt and max are no slower than their baseline on this GPU model."""

from __future__ import annotations

from trtcheck.cases import corners
from trtcheck.cases.case import Case
from trtcheck.checks.driver import Step
from trtcheck.checks.failure import report
from trtcheck.checks.job import Failed, Inconclusive, Job, Wanting
from trtcheck.compare.verdict import Verdict
from trtcheck.records import delivery, timings
from trtcheck.records.timings import Baseline, Timing
from trtcheck.worker import measure
from trtcheck.worker.measure import Effort, Measurement

_CAREFUL = Effort(warm_up_ms=200)


def run(job: Job) -> None:
    result, environment = job.result, job.description.environment
    recording = job.options.update_timings and not job.target.is_candidate
    busy = job.call(measure.other_work) if recording else None
    result.engine_bytes = job.target.engine.stat().st_size
    result.device_memory_bytes = job.call(measure.device_memory, result.profile)
    measured: dict[Case, Measurement] = {}
    for case in corners.bounds(job.space(), 0):
        measurement = job.call(measure.measure, case, _CAREFUL if recording else Effort())
        if isinstance(measurement, Verdict):
            if measurement.findings:
                report(job, [Step(case, measurement)], "")
            result.not_checked.append(f"the time of {case.label}: {measurement.reason}")
        else:
            measured[case] = measurement
            result.timings += measurement.timings
    if not measured:
        raise Failed("no case could be timed\n  " + "\n  ".join(result.not_checked))
    if reason := next((entry.not_captured for entry in measured.values() if entry.not_captured), None):
        result.not_checked.append(f"the time as a CUDA graph: {reason}")
    if job.target.is_candidate:
        result.notes.append("A candidate's CPU times are shown, and never gate.")
    elif recording:
        if disturbance := busy or _disturbance(job, list(measured.values())):
            raise Failed(
                f"no baseline was recorded, since {disturbance}\n"
                "  Record on an idle, cool GPU. The old baseline is kept."
            )
        baseline = Baseline(
            job.target.name, environment["gpu"], dict(environment), result.engine_bytes,
            result.device_memory_bytes or 0, tuple(result.timings),
        )  # fmt: skip
        job.deliveries.append(delivery.baseline(baseline, [profile.key for profile in job.description.profiles]))
        result.notes.append(f"Recorded a baseline for {environment['gpu']}.")
    else:
        _gate(job, measured)


def _disturbance(job: Job, measurements: list[Measurement]) -> str | None:
    return next((entry.throttling for entry in measurements if entry.throttling), None) or job.call(measure.other_work)


def _gate(job: Job, measured: dict[Case, Measurement]) -> None:
    root, gpu, result = job.options.places.golden, job.description.environment["gpu"], job.result
    baseline = timings.read(root, job.target.name, gpu)
    recorded = {timing.key: timing for timing in baseline.timings} if baseline else {}
    result.baselines = [recorded[timing.key] for timing in result.timings if timing.key in recorded]
    if not result.baselines:
        others = "" if baseline else ", ".join(timings.other_gpus(root, job.target.name))
        record = job.command_with("--trt-update-timings")
        raise Wanting(
            f"No timing baseline for {gpu}{f'; one from {others} is no gate' if others else ''}. Record one: {record}"
        )
    threshold = job.target.settings.timing_threshold

    def slower(measurement: Measurement) -> dict[str, Timing]:
        known = (timing for timing in measurement.timings if timing.key in recorded)
        return {timing.method: timing for timing in known if timing.is_slower(recorded[timing.key], threshold)}

    held: list[Timing] = []
    repeats = []
    for case, measurement in measured.items():
        suspects = slower(measurement)
        if suspects and isinstance(again := job.call(measure.measure, case, _CAREFUL), Measurement):
            repeats.append(again)
            suspects = {method: timing for method, timing in slower(again).items() if method in suspects}
            latest = {timing.key: timing for timing in again.timings}
            result.timings = [latest.get(timing.key, timing) for timing in result.timings]
        held += suspects.values()
    if not held:
        return
    lines = "".join(f"\n  {_versus(timing, recorded[timing.key])}" for timing in held)
    doubts = [doubt_about(timing, recorded[timing.key], threshold) for timing in held]
    if doubt := _disturbance(job, repeats) or (all(doubts) and doubts[0]):
        raise Inconclusive(f"Slower, but inconclusive: {doubt}.{lines}")
    raise Failed(
        f"slower than its baseline by over {threshold:.0%}{lines}\n"
        "  It held on a second context. If that is meant, record again with --trt-update-timings."
    )


def doubt_about(timing: Timing, baseline: Timing, threshold: float) -> str | None:
    """Why this slowdown cannot be put down to the engine, if it cannot."""
    now, then = timing.clock_mhz, baseline.clock_mhz
    if now and then and timing.median * now / then <= baseline.median * (1 + threshold):
        return f"the GPU runs at {now} MHz, and ran at {then} MHz for the baseline"
    now, then = timing.power_limit_w, baseline.power_limit_w
    if now and then and now < then:
        return f"the GPU is limited to {now} W, and had {then} W for the baseline"
    if timing.method == "blocking":
        return "this engine waits for the host within a call, so its time depends on the host"
    return None if timing.steady else "the time never became steady"


def _versus(timing: Timing, baseline: Timing) -> str:
    return (
        f"{timing.corner:<8} {timing.call}   {timing.method} {timing.median:.3f} ms, "
        f"baseline {baseline.median:.3f} ms ({timing.median / baseline.median - 1:+.1%})"
    )
