"""trtcheck's `Gpu`, on host memory and a simulated clock.

A stream does its work as late as CUDA may: only when something waits for it. So a missing wait gives a wrong result.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections import deque

import torch
from torch.overrides import TorchFunctionMode

STATE = threading.local()
STREAMS = weakref.WeakValueDictionary()
_handles = itertools.count(2)


class Clock:
    milliseconds = 0.0


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = next(_handles) if handle is None else handle
        self.pending, self._lock = deque(), threading.RLock()
        STREAMS[self.cuda_stream] = self

    def wait_stream(self, other):
        if other.pending:
            (event := Event()).record(other)
            self.pending.append(event.synchronize)

    def work_until(self, is_done):
        with self._lock, torch._C.DisableTorchFunction():
            while self.pending and not is_done():
                self.pending.popleft()()

    def synchronize(self):
        self.work_until(lambda: False)


DEFAULT = Stream(0)


def current_stream():
    return getattr(STATE, "stream", DEFAULT)


class Event:
    def record(self, stream):
        self._stream, self.time = stream, None
        stream.pending.append(lambda: setattr(self, "time", Clock.milliseconds))

    def query(self):
        return self.time is not None

    def synchronize(self):
        self._stream.work_until(self.query)

    def elapsed_time(self, end):
        return end.time - self.time


class OnStream(TorchFunctionMode):
    """Makes a stream current, and puts torch's own work in that stream's order."""

    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __enter__(self):
        self._before, STATE.stream = current_stream(), self._stream
        return super().__enter__()

    def __exit__(self, *error):
        STATE.stream = self._before
        return super().__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def work():
            return function(*args, **kwargs or {})

        stream, name = self._stream, function.__name__
        if not stream.pending:
            return work()
        if name in ("add_", "fill_") or (name == "copy_" and kwargs and kwargs.get("non_blocking")):
            stream.pending.append(work)
            return args[0]
        if name != "copy_" and not _computes(result := work(), args):
            return result
        stream.synchronize()
        return work()


def _computes(result, args):
    """Whether the result has values of its own, which a view and an empty tensor do not."""
    sources = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
    return bool(sources) and isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in sources


class Graph:
    def __init__(self, launches):
        self.launches = launches

    def replay(self):
        current_stream().pending.extend(self.launches)


class HostGpu:
    device = torch.device("cpu")
    uuid = "GPU-double"

    def __init__(self, index=None):
        self.name = os.environ.get("DOUBLE_GPU", "Double GPU")

    def current(self):
        return contextlib.nullcontext()

    def on(self, stream):
        return OnStream(stream)

    def new_stream(self):
        return Stream()

    def current_stream(self):
        return current_stream()

    def as_stream(self, stream):
        return stream if isinstance(stream, Stream) else STREAMS[stream]

    def new_event(self, timing=False):
        return Event()

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def enter(self, stream):
        return OnStream(stream).__enter__()

    def leave(self, before):
        before.__exit__(None, None, None)

    def hand_over(self, tensor):
        pass

    def delay(self, cycles):
        current_stream().pending.append(lambda: setattr(Clock, "milliseconds", Clock.milliseconds + cycles / 1e6))

    def capture(self, stream, launch):
        launches = STATE.captured = []
        try:
            launch()
        finally:
            STATE.captured = None
        return Graph(launches)

    def synchronize(self):
        for stream in list(STREAMS.values()):
            stream.synchronize()

    def release_cache(self):
        pass
