"""Timing an engine and its layers on the GPU, with the host's launch time kept out."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from trtcheck.runtimes.device.interface import Device, Stream
from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext

_BATCH = 10
CYCLES_PER_MILLISECOND = 2_000_000
LONGEST_DELAY = 64 * CYCLES_PER_MILLISECOND


class Stopwatch:
    """`method` is "queued" or "graph", or "blocking" for an engine that waits for the GPU within a call."""

    def __init__(self, gpu: Device, stream: Stream, launch: Callable[[], None], method: str) -> None:
        self._gpu, self._stream, self._launch, self.method = gpu, stream, launch, method
        self._delay = CYCLES_PER_MILLISECOND // 2
        self._batch = _BATCH
        self._enqueues: list[float] = []

    @property
    def enqueue(self) -> float:
        """The host's milliseconds for one launch."""
        return statistics.median(self._enqueues[-100:])

    def batch(self) -> list[float]:
        """The milliseconds of a few calls, queued while the GPU is held up so that it never waits for one."""
        while True:
            events = [self._gpu.new_event(timing=True) for _ in range(self._batch + 2)]
            if self.method != "blocking":
                self._gpu.delay(self._stream, self._delay)
            events[0].record(self._stream)
            for event in events[1:]:
                start = time.perf_counter()
                self._launch()
                self._enqueues.append((time.perf_counter() - start) * 1e3)
                event.record(self._stream)
            was_ahead = not events[0].query()
            events[-1].synchronize()
            if was_ahead or self.method == "blocking":
                # The first call follows the delay and not another call, so it is left out.
                return [before.milliseconds_to(after) for before, after in itertools.pairwise(events[1:])]
            if self._delay < LONGEST_DELAY:
                self._delay *= 2
            elif self._batch > 1:  # CUDA's queue is full before the batch is in it.
                self._batch //= 2
            else:
                self.method = "blocking"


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
