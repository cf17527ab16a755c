"""Timing one case: a warm-up until the time is steady, then the samples."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trtcheck.core.case import Case
from trtcheck.core.dtypes import Tensors
from trtcheck.core.errors import RunError
from trtcheck.core.specs import Shape, show_shape, sizes_of
from trtcheck.core.timing import Timing
from trtcheck.core.verdict import Verdict
from trtcheck.devices import monitor
from trtcheck.execution import guarded
from trtcheck.worker.messages import Stage

if TYPE_CHECKING:
    from trtcheck.execution.station import Station

_STEADY = 0.02
_MOST_WARM_UP_MS = 3000.0


@dataclass(frozen=True)
class Effort:
    warm_up_ms: float = 50.0
    """The least that the warm-up lasts, in the engine's own time."""
    iterations: int | None = None
    """By default 100, or down to 20 where that would take over a quarter of a second."""
    methods: tuple[str, ...] = ("queued", "graph")


@dataclass(frozen=True)
class Measurement:
    timings: tuple[Timing, ...]
    shapes: dict[str, Shape]
    not_captured: str = ""
    throttling: str | None = None


def measure(station: Station, case: Case, effort: Effort) -> Measurement | Verdict:
    """The timings, or the verdict on a case that cannot be run or that damages memory."""
    if reason := station.survey(case.profile).over_budget(case):
        return Verdict(unchecked="over budget", reason=reason)
    inputs = station.inputs(case)
    station.restart()
    with station.new_context(case.profile, settled=True) as context:
        outputs, verdict = station.call(case, inputs, context)
        if verdict.status != "ok":
            return verdict
        timings, not_captured = [], ""
        for method in effort.methods if station.gpu else ("cpu",):
            station.announce(Stage("timing the engine", 100, verdict.call))
            try:
                timings.append(_time(station, context, case, inputs, method, effort))
            except RunError as error:
                guarded.refusal(error, station.gpu)
                if method != "graph":
                    raise
                not_captured = str(error).partition("\n")[0]
        throttling = monitor.throttling(station.gpu.uuid) if station.gpu else None
    shapes = {name: value.shape for name, value in (*inputs.items(), *outputs.items())}
    return Measurement(tuple(timings), shapes, not_captured, throttling)


def _time(station: Station, context: Any, case: Case, inputs: Tensors, method: str, effort: Effort) -> Timing:
    with context.stopwatch(inputs, graph=method == "graph") as watch:
        if station.gpu:
            steady, usual = _warm_up(watch, effort.warm_up_ms)
        else:
            steady, usual = True, watch.batch()[0]
        count = effort.iterations or (int(np.clip(250 / max(usual, 1e-3), 20, 100)) if station.gpu else 10)
        samples: list[float] = []
        while len(samples) < count:
            samples += watch.batch()
        uuid = station.gpu and station.gpu.uuid
        clock, power = (monitor.clock_mhz(uuid), monitor.power_limit_w(uuid)) if uuid else (None, None)
    signature = station.runtime.signature
    call = ", ".join(
        f"{name} {signature.inputs[name].dtype}{show_shape(sizes)}"
        for name, sizes in sizes_of(signature, inputs).items()
    )
    median, p5, p95, p99 = (round(float(value), 5) for value in np.percentile(samples[:count], [50, 5, 95, 99]))
    return Timing(
        case.label, call, station.runtime.profiles[case.profile].key, watch.method, median, p5, p95, p99,
        round(watch.enqueue, 5), tuple(round(float(sample), 5) for sample in samples[:count]), steady, clock, power,
    )  # fmt: skip


def _warm_up(watch: Any, least_ms: float) -> tuple[bool, float]:
    """Whether three batches in a row came to agree, and the time of a call."""
    medians: list[float] = []
    spent, start = 0.0, time.monotonic()
    while True:
        samples = watch.batch()
        medians.append(statistics.median(samples))
        # A tiny engine spends little of its own time, so the wall clock counts too.
        spent = max(spent + sum(samples), (time.monotonic() - start) * 1e3)
        last = medians[-3:]
        steady = len(last) == 3 and max(last) - min(last) <= max(_STEADY * min(last), 0.001)
        if (steady and spent >= least_ms) or (
            len(last) == 3 and spent >= max(least_ms, _MOST_WARM_UP_MS / (10 if watch.method == "blocking" else 1))
        ):
            return steady, medians[-1]


def other_work(station: Station, quiet_seconds: float = 0.0) -> str | None:
    return monitor.other_work(station.gpu.uuid, quiet_seconds) if station.gpu else None


def device_memory(station: Station, profile: int) -> int | None:
    return station.runtime.device_memory(profile)
