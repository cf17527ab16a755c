"""Calls of CUDA's driver, and the streams, events and graphs that it hands out.

The driver's interface is the same under CUDA 12 and 13, and needs no toolkit.
"""

import functools
import gc
import importlib
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from trtcheck.core import LoadError

_import_once = functools.cache(importlib.import_module)


class _LazyDriver:
    """Imports cuda-bindings at first use, since neither pytest's own process nor a run of candidates needs it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_import_once("cuda.bindings.driver"), name)


cu = _LazyDriver()


class CudaError(RuntimeError):
    pass


class OutOfMemoryError(CudaError):
    pass


def _check(status: Any) -> None:
    if status:
        kind = OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise kind(f"CUDA error: {cu.cuGetErrorString(status)[1].decode()}")


def call(function: Any, *arguments: Any) -> Any:
    """Checks the function's status, and gives its result if it has one."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings raise this for a library or a function that is not there.
        raise LoadError(mismatch() or f"CUDA's driver cannot be used: {error}") from None
    _check(status)
    return results[0] if results else None


def mismatch() -> str | None:
    """Says so if the bindings are for a newer CUDA than the driver's. They may then ask for functions that it lacks."""
    try:
        major = cu.cuDriverGetVersion()[1] // 1000
    except RuntimeError:
        return None
    version = _import_once("cuda.bindings").__version__
    if int(version.split(".")[0]) <= major:
        return None
    return (
        f"cuda-bindings {version} is too new for this driver, which has CUDA {major}. "
        f"Run `pip install 'cuda-bindings=={major}.*'`."
    )


def when_dropped(owner: object, release: Any, handle: object) -> None:
    """Releases the handle when its owner goes, but not at exit, when CUDA may be gone."""
    weakref.finalize(owner, release, handle).atexit = False


class Stream(Protocol):
    """A stream is one of ours or one of torch's."""

    cuda_stream: int


@dataclass(eq=False)
class RawStream:
    cuda_stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        """cuda.core and CuPy take another library's stream by this method."""
        return 0, self.cuda_stream


class Event:
    def __init__(self, *, timing: bool = False) -> None:
        flags = cu.CUevent_flags
        self.handle = call(cu.cuEventCreate, flags.CU_EVENT_DEFAULT if timing else flags.CU_EVENT_DISABLE_TIMING)
        when_dropped(self, cu.cuEventDestroy, self.handle)

    def record(self, stream: Stream) -> None:
        call(cu.cuEventRecord, self.handle, stream.cuda_stream)

    def query(self) -> bool:
        """Tells whether the stream has come this far."""
        (status,) = cu.cuEventQuery(self.handle)
        if status != cu.CUresult.CUDA_ERROR_NOT_READY:
            _check(status)
        return not status

    def synchronize(self) -> None:
        call(cu.cuEventSynchronize, self.handle)

    def milliseconds_to(self, later: "Event") -> float:
        return float(call(cu.cuEventElapsedTime, self.handle, later.handle))


class Graph:
    """Records what `launch` enqueues on a stream, and enqueues it again when called. A failure spoils no stream."""

    def __init__(self, stream: Stream, launch: Callable[[], None]) -> None:
        self._stream = stream
        with ExitStack() as cleanup:
            if gc.isenabled():
                gc.disable()  # Freeing some forgotten context in the middle would spoil the capture.
                cleanup.callback(gc.enable)
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            call(cu.cuStreamBeginCapture, stream.cuda_stream, mode)
            try:
                launch()
            finally:
                status, graph = cu.cuStreamEndCapture(stream.cuda_stream)  # Even if it fails, it ends the capture.
                if not status:
                    cleanup.callback(cu.cuGraphDestroy, graph)
            _check(status)
            self._handle = call(cu.cuGraphInstantiate, graph, 0)
        when_dropped(self, cu.cuGraphExecDestroy, self._handle)

    def __call__(self) -> None:
        call(cu.cuGraphLaunch, self._handle, self._stream.cuda_stream)
