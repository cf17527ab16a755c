"""trtcheck's `Gpu`, on host memory and a simulated clock."""

import contextlib
import itertools
import os
import threading

import torch

STATE = threading.local()
_handles = itertools.count(2)


class Clock:
    milliseconds = 0.0
    delays = 0


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = next(_handles) if handle is None else handle

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Event:
    def record(self, stream=None):
        self.time, self.held_up = Clock.milliseconds, Clock.delays

    def query(self):
        """What was queued behind a delay is pending until somebody waits."""
        return self.held_up == 0 or Clock.delays == 0

    def synchronize(self):
        Clock.delays = 0

    def elapsed_time(self, end):
        return end.time - self.time


class Graph:
    def __init__(self, launches):
        self.launches = launches

    def replay(self):
        for launch in self.launches:
            launch()


class HostGpu:
    device = torch.device("cpu")
    uuid = "GPU-double"
    _default = Stream(0)

    def __init__(self, index=None):
        self.name = os.environ.get("DOUBLE_GPU", "Double GPU")

    def current(self):
        return contextlib.nullcontext()

    def on(self, stream):
        return contextlib.nullcontext()

    def new_stream(self):
        return Stream()

    def current_stream(self):
        return self._default

    def as_stream(self, stream):
        return stream if isinstance(stream, Stream) else Stream(stream)

    def new_event(self, timing=False):
        return Event()

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def enter(self, stream):
        pass

    def leave(self, before):
        pass

    def hand_over(self, tensor):
        pass

    def delay(self, cycles):
        Clock.milliseconds += cycles / 1e6
        Clock.delays += 1

    def capture(self, stream, launch):
        launches = STATE.captured = []
        try:
            launch()
        finally:
            STATE.captured = None
        return Graph(launches)

    def synchronize(self):
        pass

    def release_cache(self):
        pass
