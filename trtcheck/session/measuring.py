"""Timing one case: a warm-up until the time is steady, then the samples."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.core import (
    HALVES,
    QUANTIZED,
    Call,
    Case,
    Layer,
    RunError,
    Shape,
    Signature,
    Tensors,
    Timing,
    show_shape,
    size,
    sizes_of,
)
from trtcheck.runtimes.device import monitor
from trtcheck.runtimes.protocols import Cache, Runtime, Stopwatch
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce, refusal

TIMED: Cache = "copy"
"""A context that is timed gets a copy of the kernels that an earlier one has compiled for its shape. On TensorRT-RTX
1.4 one that shares them is 18% slower."""
_FEW_BYTES = 1 << 20
_STEADY = 0.02
_SAMPLES, _FEWEST, _ENOUGH_MS = 100, 20, 250
_MOST_WARM_UP_MS = 3000.0


@dataclass(frozen=True)
class Effort:
    warm_up_ms: float = 50.0
    """The warm-up lasts at least this long, in the engine's own time."""
    iterations: int | None = None
    """By default there are 100, or down to 20 where that would take over a quarter of a second."""
    methods: tuple[str, ...] = ("queued", "graph")
    by_layer: bool = False
    """A pass with the profiler on follows."""


@dataclass(frozen=True)
class Measurement:
    timings: tuple[Timing, ...]
    shapes: dict[str, Shape]
    not_captured: str = ""
    throttling: str | None = None
    layers: tuple[Layer, ...] = ()
    float32_remark: str | None = None


def measure(runner: Runner, case: Case, effort: Effort) -> Measurement | Call:
    """Gives the timings, or else the call that cannot be run or that damages memory."""
    gpu = runner.runtime.gpu
    methods = effort.methods if gpu else ("cpu",)
    call = runner.prepare_inputs(case)
    if not call.reached_engine:
        return call.lightened()
    runner.restart()
    with runner.new_context(case, settled=True) as context:
        call = runner.call(call, context)
    if call.status != "ok":
        return call.lightened()
    with runner.new_context(case, settled=True, cache=TIMED) as context:
        timings = []
        not_captured = ""
        for method in methods:
            announce(Stage("timing the engine", 100, call.description))
            try:
                with context.stopwatch(call.inputs, graph=method == "graph") as watch:
                    timings.append(_time(runner.runtime, watch, call, effort))
            except RunError as error:
                refusal(error, gpu)
                if method != "graph":
                    raise
                not_captured = error.summary
        throttling = monitor.throttling(gpu.uuid) if gpu else None
        profiled = context.profile_layers(call.inputs) if effort.by_layer else []
    layers = runner.blocks.layers(profiled, case.label) if profiled else []
    shapes = {name: value.shape for name, value in (*call.inputs.items(), *call.outputs.items())}
    remark = _unexpected_float32(runner, layers) if effort.by_layer else None
    return Measurement(tuple(timings), shapes, not_captured, throttling, tuple(layers), remark)


def _time(runtime: Runtime, watch: Stopwatch, call: Call, effort: Effort) -> Timing:
    gpu = runtime.gpu
    steady = warm_up(watch, effort.warm_up_ms) if gpu else True
    samples: list[float] = []
    fewest = effort.iterations or (_FEWEST if gpu else 1)
    most = effort.iterations or _SAMPLES
    while len(samples) < fewest or (len(samples) < most and sum(samples) < _ENOUGH_MS):
        samples += watch.batch()
    samples = samples[: effort.iterations]
    median, p5, p95, p99 = np.percentile(samples, [50, 5, 95, 99]).round(5).tolist()
    return Timing(
        corner=call.case.label,
        call=call_text(runtime.signature, call.inputs),
        profile=runtime.profiles[call.case.profile].key,
        method=watch.method,
        median=median,
        p5=p5,
        p95=p95,
        p99=p99,
        enqueue=round(watch.enqueue, 5),
        samples=tuple(np.round(samples, 5).tolist()),
        steady=steady,
        clock_mhz=monitor.clock_mhz(gpu.uuid) if gpu else None,
        power_limit_w=monitor.power_limit_w(gpu.uuid) if gpu else None,
    )


def call_text(signature: Signature, inputs: Tensors) -> str:
    sizes = sizes_of(signature, inputs)
    return ", ".join(f"{name} {signature.inputs[name].dtype}{show_shape(sizes[name])}" for name in sizes)


def _unexpected_float32(runner: Runner, layers: Sequence[Layer]) -> str | None:
    """Gives a remark, if the plan shows that an engine which should have a reduced precision mostly lacks it."""
    precision = runner.precision
    facts = runner.runtime.facts
    if precision.name not in (*HALVES, *QUANTIZED) or not facts:
        return None
    times = [(sum(layer.milliseconds.values()), layer.precision) for layer in layers if layer.precision]
    wide = sum(spent for spent, kind in times if kind == "fp32")
    total = sum(spent for spent, _ in times)
    weights = runner.blocks.weights
    if wide > total / 2:
        sign = f"{wide / total:.0%} of its time goes to float32 layers"
    # Each profile may have its own copy of the weights.
    elif not times and len(runner.runtime.profiles) == 1 and (facts.weight_bytes or 0) > 3.6 * weights > _FEW_BYTES:
        sign = f"its weights take {size(facts.weight_bytes or 0)}, as they would in float32"
    else:
        return None
    return (
        f"It should be {precision.name.upper()} ({precision.source}), but {sign}. "
        "`trtcheck build --dry-run` shows how it would be built."
    )


def other_work(runner: Runner, quiet_seconds: float = 0.0) -> str | None:
    """Says what else keeps the GPU busy, if anything does."""
    return monitor.other_work(runner.runtime.gpu.uuid, quiet_seconds) if runner.runtime.gpu else None


def warm_up(watch: Stopwatch, least_ms: float) -> bool:
    """Tells whether three batches in a row came to agree."""
    medians: list[float] = []
    spent = 0.0
    start = time.monotonic()
    most_ms = _MOST_WARM_UP_MS / 10 if watch.method == "single" else _MOST_WARM_UP_MS
    while True:
        samples = watch.batch()
        medians.append(statistics.median(samples))
        # A tiny engine spends little of its own time, so the wall clock counts too.
        spent = max(spent + sum(samples), (time.monotonic() - start) * 1e3)
        last = medians[-3:]
        steady = len(last) == 3 and max(last) - min(last) <= max(_STEADY * min(last), 0.001)
        if len(last) == 3 and spent >= least_ms and (steady or spent >= most_ms):
            return steady
