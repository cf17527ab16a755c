"""What the runner asks of a GPU. A failure of CUDA itself is a RuntimeError."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trtcheck.core import Array, Shape
from trtcheck.core.errors import Fatal


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    owner: Any
    """The bytes stay for as long as this does."""

    @classmethod
    def of(cls, array: Array) -> "Memory":
        """Of a C-contiguous array on the host."""
        return cls(array.ctypes.data, array.nbytes, array)

    def part(self, start: int, size: int) -> "Memory":
        return Memory(self.address + start, size, self.owner)


@dataclass(frozen=True)
class DeviceArray:
    """In row-major order."""

    memory: Memory
    dtype: str
    shape: Shape


class Stream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class Event(Protocol):
    def record(self, stream: Stream) -> None: ...

    def query(self) -> bool:
        """Whether the stream has come this far."""

    def synchronize(self) -> None: ...

    def milliseconds_to(self, later: Any) -> float: ...


class Allocator(Protocol):
    """The memory of a GPU, or of the host. Copies and fills happen in the stream's order."""

    def allocate(self, size: int, stream: Stream) -> Memory:
        """Once it is dropped, it may serve later work on this stream."""

    def pinned(self, size: int) -> Array:
        """Bytes on the host that a copy reaches at full speed."""

    def fill(self, memory: Memory, byte: int, stream: Stream) -> None: ...

    def copy(self, target: Memory, source: Memory, stream: Stream) -> None:
        """All of `source`. Either may be on the host."""


class Device(Allocator, Protocol):
    """Use it within `current`."""

    name: str
    uuid: str
    cuda_major: int
    """The newest CUDA that the driver runs."""

    def current(self) -> AbstractContextManager[None]:
        """TensorRT works on the calling thread's current device."""

    def reserve(self, size: int) -> Memory:
        """For what is large and stays long. Once it is dropped, it is free for other libraries too."""

    def require_sound(self) -> None:
        """After a failed call. A CUDA fault stays, and whatever ran next would get the blame."""
        try:
            with self.current():
                self.synchronize()
        except RuntimeError as sticky:
            raise Fatal("cuda_error", str(sticky).strip().partition("\n")[0]) from None

    def new_stream(self) -> Stream: ...

    def callers_stream(self) -> Stream:
        """The one on which the caller's arrays become ready."""

    def as_stream(self, stream: Any) -> Stream:
        """For a stream of torch, CuPy or cuda-python, or a raw handle."""

    def new_event(self, *, timing: bool = False) -> Event: ...

    def order(self, stream: Stream, *, after: Stream) -> None:
        """Hold back what comes next on `stream` until `after` has done what it has now."""

    def synchronize(self, stream: Stream | None = None) -> None:
        """Wait for a stream, or for the whole device."""

    def delay(self, stream: Stream, cycles: int) -> None:
        """Keep a stream busy, so that the host can queue work ahead of the GPU."""

    def capture(self, stream: Stream, launch: Callable[[], None]) -> Callable[[], None]:
        """Record what `launch` enqueues, and give the function that enqueues it again. A failure spoils no stream."""

    def adopt(self, value: Any, dtype: str | None) -> Array | DeviceArray | None:
        """Another library's array, or None if it is none. With a `dtype`, one on the device is cast to it."""

    def export(self, value: Array | DeviceArray, *, on_device: bool) -> Any:
        """As a torch tensor. Raises InputError if this back end has none."""

    def release_cache(self) -> None: ...


class Host(Allocator):
    def allocate(self, size: int, stream: Stream) -> Memory:
        return Memory.of(self.pinned(size))

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def fill(self, memory: Memory, byte: int, stream: Stream) -> None:
        ctypes.memset(memory.address, byte, memory.size)

    def copy(self, target: Memory, source: Memory, stream: Stream) -> None:
        ctypes.memmove(target.address, source.address, source.size)


HOST = Host()
