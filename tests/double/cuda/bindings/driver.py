"""CUDA's driver, on host memory and a simulated clock.

A stream does its work as late as CUDA may: only when something waits for it. So a missing wait gives a wrong result.
"""

import ctypes
import enum
import functools
import itertools
import os
import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

CUresult = enum.IntEnum("CUresult", {
    "CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_NO_DEVICE": 100, "CUDA_ERROR_INVALID_CONTEXT": 201,
    "CUDA_ERROR_NOT_READY": 600, "CUDA_ERROR_ILLEGAL_MEMORY_ACCESS": 700, "CUDA_ERROR_LAUNCH_FAILURE": 719,
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": 900, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": 901,
})  # fmt: skip
CUevent_flags = enum.Enum("CUevent_flags", "CU_EVENT_DEFAULT CU_EVENT_DISABLE_TIMING")
CUstream_flags = enum.Enum("CUstream_flags", "CU_STREAM_NON_BLOCKING")
CUstreamCaptureMode = enum.Enum("CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL")
CUpointer_attribute = enum.Enum("CUpointer_attribute", "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL")

STATE = SimpleNamespace(milliseconds=0.0, fault=None, room=float("inf"))
BLOCKS = {}
_thread = threading.local()
_handles = itertools.count(3)


class Failure(Exception):
    pass


class Stream:
    def __init__(self):
        self.pending, self._lock = deque(), threading.RLock()
        self.captured, self.is_spoilt = None, False

    def add(self, work):
        (self.pending if self.captured is None else self.captured).append(work)

    def wait(self, is_done=lambda: False):
        if self.captured is not None:
            self.is_spoilt = True
            raise Failure(CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        with self._lock:
            while self.pending and not is_done():
                self.pending.popleft()()
        if STATE.fault:
            raise Failure(STATE.fault)


STREAMS = defaultdict(Stream)
STREAMS[1] = STREAMS[0]


def _api(function, needs_context=True):
    """Returns a status, then the result if there is one."""

    @functools.wraps(function)
    def call(*arguments):
        try:
            if needs_context and not getattr(_thread, "depth", 0):
                raise Failure(CUresult.CUDA_ERROR_INVALID_CONTEXT)
            result = function(*arguments)
        except Failure as failure:
            return failure.args if function.__name__ == "cuEventQuery" else (*failure.args, None)
        return (CUresult.CUDA_SUCCESS,) if result is None else (CUresult.CUDA_SUCCESS, result)

    return call


def _anywhere(function):
    return _api(function, needs_context=False)


def _constant(value=None):
    return lambda *_: (CUresult.CUDA_SUCCESS,) if value is None else (CUresult.CUDA_SUCCESS, value)


cuDeviceGetCount, cuDeviceGet, cuPointerGetAttribute = _constant(1), _constant(0), _constant(0)
cuDevicePrimaryCtxRetain, cuModuleLoadData, cuModuleGetFunction = _constant(1), _constant(1), _constant(1)
cuEventDestroy, cuGraphDestroy, cuGraphExecDestroy = _constant(), _constant(), _constant()
cuDeviceGetUuid = _constant(SimpleNamespace(bytes=bytes(16)))
cuDeviceGetName = _constant(os.environ.get("DOUBLE_GPU", "Double GPU").encode() + b"\0  ")
cuDriverGetVersion = _constant(int(os.environ.get("DOUBLE_DRIVER", "13000")))


@_anywhere
def cuInit(flags):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise Failure(CUresult.CUDA_ERROR_NO_DEVICE)


@_anywhere
def cuGetErrorString(status):
    return status.name.removeprefix("CUDA_ERROR_").replace("_", " ").lower().encode()


@_api
def cuCtxGetDevice():
    return 0


@_anywhere
def cuCtxPushCurrent(context):
    _thread.depth = getattr(_thread, "depth", 0) + 1


@_api
def cuCtxPopCurrent():
    _thread.depth -= 1


@_api
def cuCtxSynchronize():
    for stream in list(STREAMS.values()):
        stream.wait()


def _allocate(size):
    if size + sum(block.size - 256 for block in list(BLOCKS.values())) > STATE.room:
        raise Failure(CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    block = np.empty(size + 256, np.uint8)
    BLOCKS[address := block.ctypes.data + -block.ctypes.data % 256] = block
    return address


@_api
def cuMemAlloc(size):
    return _allocate(size)


@_api
def cuMemHostAlloc(size, flags):
    return _allocate(size)


@_api
def cuMemFree(address):
    cuCtxSynchronize()
    del BLOCKS[address]


cuMemFreeHost = cuMemFree


@_api
def cuMemsetD8Async(address, byte, size, stream):
    STREAMS[stream].add(lambda: ctypes.memset(address, byte, size))


@_api
def cuMemcpyAsync(target, source, size, stream):
    STREAMS[stream].add(lambda: ctypes.memmove(target, source, size))


@_api
def cuStreamCreate(flags):
    return next(_handles)


@_api
def cuStreamSynchronize(stream):
    STREAMS[stream].wait()


@_api
def cuStreamWaitEvent(stream, event, flags):
    if event.stream.pending:
        STREAMS[stream].add(lambda: _reach(event))


@_api
def cuLaunchKernel(kernel, x, y, z, threads_x, threads_y, threads_z, shared, stream, arguments, extra):
    """The only kernel is the delay."""
    STREAMS[stream].add(lambda: setattr(STATE, "milliseconds", STATE.milliseconds + arguments[0][0] / 1e6))


def _reach(event):
    event.stream.wait(lambda: event.time is not None)


@_api
def cuEventCreate(flags):
    return SimpleNamespace()


@_api
def cuEventRecord(event, stream):
    event.stream, event.time = STREAMS[stream], None
    event.stream.add(lambda: setattr(event, "time", STATE.milliseconds))


@_api
def cuEventQuery(event):
    if event.time is None:
        raise Failure(CUresult.CUDA_ERROR_NOT_READY)


@_api
def cuEventSynchronize(event):
    _reach(event)


@_api
def cuEventElapsedTime(start, end):
    return end.time - start.time


@_api
def cuStreamBeginCapture(stream, mode):
    STREAMS[stream].captured, STREAMS[stream].is_spoilt = [], False


@_api
def cuStreamEndCapture(stream):
    graph, STREAMS[stream].captured = STREAMS[stream].captured, None
    if STREAMS[stream].is_spoilt:
        raise Failure(CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    return graph


@_api
def cuGraphInstantiate(graph, flags):
    return graph


@_api
def cuGraphLaunch(graph, stream):
    STREAMS[stream].pending.extend(graph)
