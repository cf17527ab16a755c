"""Calls of CUDA's driver, and the streams, events and graphs that it hands out.

The driver's interface is the same under CUDA 12 and 13, and needs no toolkit.
"""

import weakref
from collections.abc import Callable
from typing import Any

from cuda import bindings
from cuda.bindings import driver as cu

from trtcheck.core import LoadError
from trtcheck.runtimes.device.interface import Stream

__all__ = ["CudaError", "Event", "Graph", "RawStream", "call", "cu", "mismatch", "when_dropped"]


class CudaError(RuntimeError):
    def __init__(self, status: Any) -> None:
        super().__init__(f"CUDA error: {cu.cuGetErrorString(status)[1].decode()}")
        self.is_out_of_memory = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The function's result, if it has one besides its status."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # From the bindings themselves, for a library or a function that is not there.
        raise LoadError(mismatch() or f"CUDA's driver cannot be used: {error}") from None
    if status:
        raise CudaError(status)
    return results[0] if results else None


def mismatch() -> str | None:
    """Bindings for a newer CUDA than the driver's may ask it for functions that it lacks."""
    try:
        major = cu.cuDriverGetVersion()[1] // 1000
    except RuntimeError:
        return None
    if int(bindings.__version__.split(".")[0]) <= major:
        return None
    return (
        f"cuda-bindings {bindings.__version__} is too new for this driver, which has CUDA {major}. "
        f"Run `pip install 'cuda-bindings=={major}.*'`."
    )


def when_dropped(owner: object, function: Callable[..., object], *arguments: object) -> None:
    """Not at exit, when CUDA may be gone."""
    weakref.finalize(owner, function, *arguments).atexit = False


class RawStream:
    def __init__(self, handle: int) -> None:
        self.cuda_stream = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        """How cuda.core and CuPy take a stream of another library."""
        return 0, self.cuda_stream


class Event:
    def __init__(self, timing: bool) -> None:
        flags = cu.CUevent_flags
        self.handle = call(cu.cuEventCreate, flags.CU_EVENT_DEFAULT if timing else flags.CU_EVENT_DISABLE_TIMING)
        when_dropped(self, cu.cuEventDestroy, self.handle)

    def record(self, stream: Stream) -> None:
        call(cu.cuEventRecord, self.handle, stream.cuda_stream)

    def query(self) -> bool:
        (status,) = cu.cuEventQuery(self.handle)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise CudaError(status)
        return not status

    def synchronize(self) -> None:
        call(cu.cuEventSynchronize, self.handle)

    def milliseconds_to(self, later: "Event") -> float:
        return float(call(cu.cuEventElapsedTime, self.handle, later.handle))


class Graph:
    """What `launch` enqueues on a stream. Call it to enqueue that again."""

    def __init__(self, stream: Stream, launch: Callable[[], None]) -> None:
        self._stream = stream
        call(cu.cuStreamBeginCapture, stream.cuda_stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            launch()
        except BaseException:
            status, graph = cu.cuStreamEndCapture(stream.cuda_stream)  # Even if it fails, it ends the capture.
            if not status:
                cu.cuGraphDestroy(graph)
            raise
        graph = call(cu.cuStreamEndCapture, stream.cuda_stream)
        try:
            self._handle = call(cu.cuGraphInstantiate, graph, 0)
        finally:
            cu.cuGraphDestroy(graph)
        when_dropped(self, cu.cuGraphExecDestroy, self._handle)

    def __call__(self) -> None:
        call(cu.cuGraphLaunch, self._handle, self._stream.cuda_stream)
