"""The time of each layer, from TensorRT's profiler."""

import statistics
import time
from collections import defaultdict

from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext
from trtcheck.runtimes.tensorrt.stopwatch import CYCLES_PER_MILLISECOND, LONGEST_DELAY

_PASSES, _FEWEST_PASSES, _SECONDS = 7, 3, 0.5


def time_layers(context: NativeContext, binding: Binding) -> dict[str, float]:
    """Median milliseconds, by name and in the order in which they run. A layer in a loop has its sum."""
    gpu, trt = context.plan.gpu, context.plan.library.trt
    passes: list[dict[str, float]] = []

    class Profiler(trt.IProfiler):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            passes[-1][layer_name] += ms

    def run(delay: int) -> None:
        passes.append(defaultdict(float))
        if delay:
            gpu.delay(binding.stream, delay)
        binding.launch()
        gpu.synchronize(binding.stream)

    context.set_profiler(Profiler())
    start = time.perf_counter()
    run(0)
    # Queued behind a delay, the layers do not wait for the host. For a small ViT that waiting doubled their times.
    delay = (
        0 if binding.growing else min(int((time.perf_counter() - start) * 2e3 * CYCLES_PER_MILLISECOND), LONGEST_DELAY)
    )
    passes.clear()
    while len(passes) < (_PASSES if time.perf_counter() - start < _SECONDS else _FEWEST_PASSES):
        run(delay)
    return {name: statistics.median(times.get(name, 0.0) for times in passes) for name in passes[0]}
