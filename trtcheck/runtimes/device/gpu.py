"""A GPU and its memory, through cuda-bindings alone. A failure of CUDA itself is a RuntimeError."""

import ctypes
import functools
import gc
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtcheck.core import Array, InputError, Shape, dtypes
from trtcheck.core.errors import Fatal
from trtcheck.runtimes.device.driver import (
    CudaError,
    Event,
    OutOfMemoryError,
    RawStream,
    Stream,
    call,
    cu,
    when_dropped,
)

# This kernel only waits. The driver compiles it for whichever GPU it has.
_DELAY = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry delay(.param .s64 cycles) {
    .reg .s64 end, now;
    .reg .pred early;
    ld.param.s64 end, [cycles];
    mov.u64 now, %clock64;
    add.s64 end, end, now;
WAIT:
    mov.u64 now, %clock64;
    setp.lt.s64 early, now, end;
    @early bra WAIT;
    ret;
}
"""
_DLPACK_ON_HOST = (1, 3)  # Plain and page-locked.
_SMALLEST_BLOCK = 1 << 14
_MOST_WASTE = 16
_MOST_IDLE_BYTES = 4 << 30


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    owner: Any = None
    """The bytes stay for as long as this does."""

    @staticmethod
    def of(array: Array) -> "Memory":
        """Gives the memory of a C-contiguous array on the host."""
        return Memory(array.ctypes.data, array.nbytes, array)

    def part(self, start: int, size: int) -> "Memory":
        return Memory(self.address + start, size, self.owner)

    @property
    def __array_interface__(self) -> object:
        """Lets NumPy view memory that is on the host, and keep it while it does."""
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}


@dataclass(frozen=True)
class DeviceArray:
    """Its elements are in row-major order."""

    memory: Memory
    dtype: str
    shape: Shape


Tensor = Array | DeviceArray


def _owned(address: int, size: int, release: Callable[[int], None]) -> Memory:
    """Gives memory that is released when it and all its parts have been dropped."""
    owner = Memory(address, size)
    when_dropped(owner, release, address)
    return Memory(address, size, owner)


class _BlockCache:
    """Keeps blocks of memory for another use, since CUDA is slow to allocate and waits for the GPU to free."""

    def __init__(self, free: Any, allocate: Any, *flags: int) -> None:
        self._free = free
        self._allocate: Callable[[int], int] = lambda size: int(call(allocate, size, *flags))
        self._lock = threading.Lock()
        self._idle: dict[tuple[int, int], deque[int]] = {}

    def take(self, size: int, stream: int = 0) -> Memory:
        """A block serves only its own stream again, where work that is still queued on it comes first."""
        step = max((1 << size.bit_length()) // 8, _SMALLEST_BLOCK)  # There are four sizes to each doubling.
        capacity = max(size + -size % step, step)
        with self._lock:
            # A larger one will do, or else each of an engine's many sizes would pay for a block of its own.
            fitting = [key for key, idle in self._idle.items() if idle and key[1] == stream]
            key = min((key for key in fitting if capacity <= key[0] <= _MOST_WASTE * capacity), default=None)
            idle = self._idle.setdefault(key or (capacity, stream), deque())
            address = idle.pop() if idle else None
        # It may be dropped on any thread and at any time, so giving it back takes no lock and calls no CUDA.
        return _owned(address or self._new(capacity), size, idle.append)

    def release(self) -> None:
        with self._lock:
            for idle in self._idle.values():
                while idle:
                    self._free(idle.pop())

    def _new(self, capacity: int) -> int:
        with self._lock:
            idle_bytes = sum(size * len(idle) for (size, _), idle in self._idle.items())
        if idle_bytes > _MOST_IDLE_BYTES:
            self.release()
        with suppress(OutOfMemoryError):
            return self._allocate(capacity)
        self.release()
        return self._allocate(capacity)


class Device:
    """Use it within `current`. Copies and fills happen in their stream's order."""

    def __init__(self, index: int) -> None:
        self.index = index
        handle = call(cu.cuDeviceGet, index)
        self.name: str = call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        self.uuid = f"GPU-{uuid.UUID(bytes=call(cu.cuDeviceGetUuid, handle).bytes)}"
        self.cuda_major = call(cu.cuDriverGetVersion) // 1000
        # TensorRT, ONNX Runtime and torch use the primary context too.
        self._context = call(cu.cuDevicePrimaryCtxRetain, handle)
        self._blocks = _BlockCache(cu.cuMemFree, cu.cuMemAlloc)
        self._pinned = _BlockCache(cu.cuMemFreeHost, cu.cuMemHostAlloc, 0)
        self._idle_streams: deque[int] = deque()

    @contextmanager
    def current(self) -> Iterator[None]:
        """TensorRT works on the calling thread's current device."""
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def require_sound(self) -> None:
        """Call it after a failed call. A CUDA fault stays, and whatever ran next would get the blame."""
        try:
            with self.current():
                call(cu.cuCtxSynchronize)
        except RuntimeError as sticky:
            raise Fatal("cuda_error", str(sticky)) from None

    def allocate(self, size: int, stream: Stream) -> Memory:
        """Gives memory that, once it is dropped, may serve later work on this stream."""
        return self._blocks.take(size, stream.cuda_stream)

    def reserve(self, size: int) -> Memory:
        """Gives memory for what is large and stays long. Once it is dropped, it is free for other libraries too."""
        return _owned(int(call(cu.cuMemAlloc, size)), size, self._free)

    def pinned(self, size: int) -> Array:
        """Gives bytes on the host that a copy reaches at full speed."""
        try:
            with self.current():
                return np.asarray(self._pinned.take(size))
        except OutOfMemoryError:  # Systems limit it. That must not pass for a fault of the engine.
            return np.empty(size, np.uint8)

    def release_cache(self) -> None:
        gc.collect()
        with self.current():
            self._blocks.release()
            self._pinned.release()

    def fill(self, memory: Memory, byte: int, stream: Stream) -> None:
        call(cu.cuMemsetD8Async, memory.address, byte, memory.size, stream.cuda_stream)

    def copy(self, target: Memory, source: Memory, stream: Stream) -> None:
        """Copies all of `source`. Either may be on the host."""
        if source.size:
            call(cu.cuMemcpyAsync, target.address, source.address, source.size, stream.cuda_stream)

    def read(self, memory: Memory) -> Array:
        """Gives the bytes on the host, once the caller's stream has done what it has now."""
        data, stream = np.empty(memory.size, np.uint8), self.callers_stream()
        self.copy(Memory.of(data), memory, stream)
        self.synchronize(stream)
        return data

    def new_stream(self) -> Stream:
        """One that was dropped serves again, and brings its blocks along."""
        try:
            handle = self._idle_streams.pop()
        except IndexError:
            handle = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        stream = RawStream(handle)
        when_dropped(stream, self._idle_streams.append, handle)
        return stream

    def callers_stream(self) -> Stream:
        """Gives the stream on which the caller's arrays become ready."""
        return RawStream(0)

    def as_stream(self, stream: Any) -> Stream:
        """Takes a stream of torch, CuPy or cuda-python, or a raw handle."""
        if hasattr(stream, "cuda_stream"):
            return stream  # type: ignore[no-any-return]
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "ptr", stream)
        if not isinstance(handle, int):
            raise InputError(f"{stream!r} is no stream. Pass one of torch, CuPy or cuda-python, or an integer handle.")
        return RawStream(handle)

    def order(self, stream: Stream, *, after: Stream) -> None:
        """Holds back what comes next on `stream` until `after` has done what it has now."""
        if stream.cuda_stream != after.cuda_stream:
            event = Event()
            event.record(after)
            call(cu.cuStreamWaitEvent, stream.cuda_stream, event.handle, 0)

    def synchronize(self, stream: Stream) -> None:
        call(cu.cuStreamSynchronize, stream.cuda_stream)

    def delay(self, stream: Stream, cycles: int) -> None:
        """Keeps a stream busy, so that the host can queue work ahead of the GPU."""
        one_thread = (1,) * 6
        arguments = (cycles,), (ctypes.c_longlong,)
        call(cu.cuLaunchKernel, self._delay_kernel, *one_thread, 0, stream.cuda_stream, arguments, 0)

    def adopt(self, value: Any, dtype: str | None) -> Tensor | None:
        """Takes another library's array, or gives None if it is none. One that stays on the device gets `dtype`."""
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return dtypes.from_torch(value)
        if hasattr(value, "__cuda_array_interface__"):
            return self._from_interface(value, dtype)
        if not hasattr(value, "__dlpack__"):
            return None
        if value.__dlpack_device__()[0] not in _DLPACK_ON_HOST:
            raise InputError("A GPU array with no __cuda_array_interface__ needs a CUDA build of torch. Install one.")
        return np.from_dlpack(value)

    def export(self, value: Tensor, *, on_device: bool) -> Any:
        """Gives the value as a torch tensor, which takes a `TorchDevice`."""
        raise InputError("output='torch' needs a CUDA build of torch. Install one, or pass 'numpy'.")

    def _free(self, address: int) -> None:
        with suppress(CudaError), self.current():
            cu.cuMemFree(address)

    @functools.cached_property
    def _delay_kernel(self) -> Any:
        return call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, _DELAY), b"delay")

    def _from_interface(self, value: Any, dtype: str | None) -> Tensor:
        """An array that needs a cast or another order goes by way of the host, which has NumPy to do it."""
        interface = value.__cuda_array_interface__
        dense = np.empty(interface["shape"], interface["typestr"])
        if not dense.size:
            return dense
        if producer := interface.get("stream"):
            self.order(self.callers_stream(), after=RawStream(producer))
        address = interface["data"][0]
        strides = tuple(interface.get("strides") or dense.strides)
        home = call(cu.cuPointerGetAttribute, cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        row = dtypes.of(dense.dtype)
        if row and dtype in (None, row.name) and strides == dense.strides and home == self.index:
            return DeviceArray(Memory(address, dense.nbytes, value), row.name, dense.shape)
        reaches = [(size - 1) * stride for size, stride in zip(dense.shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = self.read(Memory(address - before, sum(map(abs, reaches)) + dense.itemsize))
        return np.ndarray(dense.shape, dense.dtype, span, before, strides)


class Host:
    """Takes a `Device`'s place for the tensors that TensorRT keeps on the host."""

    def allocate(self, size: int, stream: Stream) -> Memory:
        return Memory.of(np.empty(size, np.uint8))

    def fill(self, memory: Memory, byte: int, stream: Stream) -> None:
        ctypes.memset(memory.address, byte, memory.size)

    def copy(self, target: Memory, source: Memory, stream: Stream) -> None:
        ctypes.memmove(target.address, source.address, source.size)


HOST = Host()
