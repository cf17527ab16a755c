"""Timing an engine on the GPU, with the host's launch time kept out."""

import itertools
import statistics
import time
from collections.abc import Callable

from trtcheck.core import Device, Stream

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
