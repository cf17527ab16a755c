"""Timing an engine and its layers on the GPU, with the host's launch time kept out."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from trtcheck.runtimes.device.driver import Event
from trtcheck.runtimes.tensorrt.binding import Binding
from trtcheck.runtimes.tensorrt.library import library

_CYCLES_PER_MILLISECOND = 2_000_000
_LONGEST_DELAY = 64 * _CYCLES_PER_MILLISECOND
_BATCH = 10
# The layers are timed in this many passes, or in the fewest once that has taken this long.
_PASSES, _FEWEST_PASSES, _SECONDS = 7, 3, 0.5


class Stopwatch:
    """Calls are queued while the GPU is held up, so that it never waits for one.

    `method` is "queued" or "graph". It is "single" for an engine that waits for the GPU within a call: only what
    comes before that can be queued, so each call gets a delay of its own.
    """

    def __init__(self, binding: Binding, graph: bool) -> None:
        self._binding = binding
        self._launch: Callable[[], None] = binding.launch
        if graph:
            self._launch = binding.capture()
            self.method = "graph"
        else:
            binding.launch_and_wait()
            self.method = "single" if binding.native.growing else "queued"
        self._delay = _CYCLES_PER_MILLISECOND // 2
        self._batch = _BATCH
        self._enqueues: list[float] = []

    @property
    def enqueue(self) -> float:
        return statistics.median(self._enqueues[-100:])

    def batch(self) -> list[float]:
        while self.method != "single":
            # The first call follows the delay and not another call, so it is left out.
            times, was_ahead = self._queued(self._batch + 1, self._delay)
            if was_ahead:
                return times[1:]
            if self._delay < _LONGEST_DELAY:
                self._delay *= 2
            elif self._batch > 1:  # CUDA's queue is full before the batch is in it.
                self._batch //= 2
            else:
                self.method = "single"
        delay = _delay_for_a_call(self._binding)
        return [self._queued(1, delay)[0][0] for _ in range(_BATCH)]

    def _queued(self, count: int, delay: int) -> tuple[list[float], bool]:
        """Gives each call's milliseconds, and whether all were queued before the delay had ended."""
        stream = self._binding.stream
        events = [Event(timing=True) for _ in range(count + 1)]
        self._binding.gpu.delay(stream, delay)
        events[0].record(stream)
        for event in events[1:]:
            start = time.perf_counter()
            self._launch()
            self._enqueues.append((time.perf_counter() - start) * 1e3)
            event.record(stream)
        was_ahead = not events[0].query()
        events[-1].synchronize()
        return [before.milliseconds_to(after) for before, after in itertools.pairwise(events)], was_ahead


def _delay_for_a_call(binding: Binding) -> int:
    """Gives the cycles in which the host can surely queue one."""
    start = time.perf_counter()
    binding.launch_and_wait()
    return min(int((time.perf_counter() - start) * 2e3 * _CYCLES_PER_MILLISECOND), _LONGEST_DELAY)


def time_layers(binding: Binding) -> dict[str, float]:
    """Gives median milliseconds, by name and in the order in which they run. A layer in a loop has its sum."""
    passes: list[dict[str, float]] = [defaultdict(float)]

    def report(layer: str, milliseconds: float) -> None:
        passes[-1][layer] += milliseconds

    binding.native.handle.profiler = profiler = library().implement("IProfiler", report_layer_time=report)
    binding.native.kept.append(profiler)
    start = time.perf_counter()
    delay = _delay_for_a_call(binding)
    passes.clear()
    while len(passes) < (_PASSES if time.perf_counter() - start < _SECONDS else _FEWEST_PASSES):
        passes.append(defaultdict(float))
        # Queued behind a delay, the layers do not wait for the host. For a small ViT that waiting doubled their times.
        binding.gpu.delay(binding.stream, delay)
        binding.launch_and_wait()
    return {name: statistics.median(times[name] for times in passes) for name in passes[0]}
