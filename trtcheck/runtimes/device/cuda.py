"""The GPU through cuda-bindings alone. The worker always has this one."""

import ctypes
import functools
import gc
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from trtcheck.core import DTYPES, Array, InputError, LoadError, dtypes
from trtcheck.runtimes.device.driver import CudaError, Event, Graph, RawStream, call, cu, when_dropped
from trtcheck.runtimes.device.interface import Device, DeviceArray, Memory, Stream
from trtcheck.runtimes.device.pooled import Block, BlockCache

# A kernel that only waits. The driver compiles it for whichever GPU it has.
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
_DEFAULT_STREAM = RawStream(0)
_DLPACK_ON_HOST = (1, 3)  # Plain and page-locked.
_NEEDS_TORCH = "needs a CUDA build of torch"


def open_device(index: int | None) -> "CudaDevice":
    try:
        call(cu.cuInit, 0)
        count = call(cu.cuDeviceGetCount)
        if index is None:
            status, current = cu.cuCtxGetDevice()
            index = 0 if status else int(current)
        if 0 <= index < count:
            return _device(index)
    except (CudaError, LoadError) as error:
        raise LoadError(f"No GPU is usable ({error}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.") from None
    raise LoadError(f"There is no GPU {index}. Choose from 0 to {count - 1}.")


@functools.cache
def _device(index: int) -> "CudaDevice":
    return CudaDevice(index)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index, handle = index, call(cu.cuDeviceGet, index)
        self.name = call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        self.uuid = f"GPU-{uuid.UUID(bytes=call(cu.cuDeviceGetUuid, handle).bytes)}"
        self.cuda_major = call(cu.cuDriverGetVersion) // 1000
        # The one that TensorRT, ONNX Runtime and torch use too.
        self._context = call(cu.cuDevicePrimaryCtxRetain, handle)
        self._blocks = BlockCache(lambda size: int(call(cu.cuMemAlloc, size)), cu.cuMemFree)
        self._pinned = BlockCache(lambda size: int(call(cu.cuMemHostAlloc, size, 0)), cu.cuMemFreeHost)
        self._idle_streams: deque[int] = deque()

    @contextmanager
    def current(self) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def allocate(self, size: int, stream: Stream) -> Memory:
        block = self._blocks.take(size, stream.cuda_stream)
        return Memory(block.address, size, block)

    def reserve(self, size: int) -> Memory:
        block = Block(int(call(cu.cuMemAlloc, size)))
        when_dropped(block, self._free, block.address)
        return Memory(block.address, size, block)

    def pinned(self, size: int) -> Array:
        try:
            with self.current():
                block = self._pinned.take(size)
        except CudaError as error:
            if not error.is_out_of_memory:
                raise
            return np.empty(size, np.uint8)  # Systems limit it. That must not pass for a fault of the engine.
        return np.asarray(_Bytes(Memory(block.address, size, block)))

    def fill(self, memory: Memory, byte: int, stream: Stream) -> None:
        call(cu.cuMemsetD8Async, memory.address, byte, memory.size, stream.cuda_stream)

    def copy(self, target: Memory, source: Memory, stream: Stream) -> None:
        if source.size:
            call(cu.cuMemcpyAsync, target.address, source.address, source.size, stream.cuda_stream)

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
        return _DEFAULT_STREAM

    def as_stream(self, stream: Any) -> Stream:
        if hasattr(stream, "cuda_stream"):
            return stream  # type: ignore[no-any-return]
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "ptr", stream)
        if not isinstance(handle, int):
            raise InputError(f"{stream!r} is no stream. Pass one of torch, CuPy or cuda-python, or an integer handle.")
        return RawStream(handle)

    def new_event(self, *, timing: bool = False) -> Event:
        return Event(timing)

    def order(self, stream: Stream, *, after: Stream) -> None:
        if stream.cuda_stream != after.cuda_stream:
            (event := self.new_event()).record(after)
            call(cu.cuStreamWaitEvent, stream.cuda_stream, event.handle, 0)

    def synchronize(self, stream: Stream | None = None) -> None:
        if stream is None:
            call(cu.cuCtxSynchronize)
        else:
            call(cu.cuStreamSynchronize, stream.cuda_stream)

    def delay(self, stream: Stream, cycles: int) -> None:
        one_thread, arguments = (1,) * 6, ((cycles,), (ctypes.c_longlong,))
        call(cu.cuLaunchKernel, self._delay_kernel, *one_thread, 0, stream.cuda_stream, arguments, 0)

    def capture(self, stream: Stream, launch: Callable[[], None]) -> Callable[[], None]:
        was_collecting = gc.isenabled()
        gc.disable()  # Freeing some forgotten context in the middle would spoil the capture.
        try:
            return Graph(stream, launch)
        finally:
            if was_collecting:
                gc.enable()

    def adopt(self, value: Any, dtype: str | None) -> Array | DeviceArray | None:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return dtypes.from_torch(value)
        if hasattr(value, "__cuda_array_interface__"):
            return self._from_interface(value, dtype)
        if not hasattr(value, "__dlpack__"):
            return None
        if value.__dlpack_device__()[0] not in _DLPACK_ON_HOST:
            raise InputError(f"A GPU array with no __cuda_array_interface__ {_NEEDS_TORCH}. Install one.")
        return np.from_dlpack(value)

    def export(self, value: Array | DeviceArray, *, on_device: bool) -> Any:
        raise InputError(f"output='torch' {_NEEDS_TORCH}. Install one, or pass 'numpy'.")

    def release_cache(self) -> None:
        gc.collect()
        with self.current():
            self._blocks.release()
            self._pinned.release()

    def _free(self, address: int) -> None:
        with suppress(CudaError), self.current():
            cu.cuMemFree(address)

    @functools.cached_property
    def _delay_kernel(self) -> Any:
        return call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, _DELAY), b"delay")

    def _from_interface(self, value: Any, dtype: str | None) -> Array | DeviceArray:
        """One that needs a cast or another order goes by way of the host, which has NumPy to do it."""
        interface, stream = value.__cuda_array_interface__, self.callers_stream()
        shape, kind, address = tuple(interface["shape"]), np.dtype(interface["typestr"]), interface["data"][0]
        dense = np.empty(shape, kind)
        if not dense.size:
            return dense
        if producer := interface.get("stream"):
            self.order(stream, after=RawStream(producer))
        strides, row = tuple(interface.get("strides") or dense.strides), dtypes.of(kind)
        home = call(cu.cuPointerGetAttribute, cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        if row and strides == dense.strides and row is DTYPES[dtype or row.name] and home == self.index:
            return DeviceArray(Memory(address, dense.nbytes, value), row.name, shape)
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + kind.itemsize, np.uint8)
        self.copy(Memory.of(span), Memory(address - before, span.size, value), stream)
        self.synchronize(stream)
        return np.ndarray(shape, kind, span, before, strides)


class _Bytes:
    """Host memory that NumPy can view, and keeps while it does."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.size,),
            "data": (memory.address, False),
        }
