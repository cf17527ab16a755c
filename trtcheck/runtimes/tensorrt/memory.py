"""Buffers for a call's tensors, with the guards and the poison that show what an engine did to them."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from trtcheck.core import Array, Finding, Shape, show_shape
from trtcheck.core.arrays import in_stretches
from trtcheck.judge import explain
from trtcheck.runtimes.device.driver import Stream
from trtcheck.runtimes.device.gpu import Device, Host, Memory
from trtcheck.runtimes.protocols import Guarded
from trtcheck.runtimes.tensorrt.library import library

ALIGNMENT = 256
_GUARD = 4096
# Both are large as floats, so that an engine that adds to its output shows too.
POISONS = (0x7B, 0xF6)


class Buffer:
    """Holds aligned bytes that are never at address zero, which TensorRT reads as unset even for an empty tensor.

    With a `poison` byte, the buffer starts out full of it, and so does a guard zone on each side.
    """

    def __init__(
        self, size: int, home: Device | Host, stream: Stream, poison: int | None = None, alignment: int = ALIGNMENT
    ) -> None:
        guard = 0 if poison is None else _GUARD
        self.capacity, self.home = size, home
        self._block = home.allocate(size + alignment + 2 * guard, stream)
        self._start = guard + -(self._block.address + guard) % alignment
        self.reuse(size, poison, stream)

    def reuse(self, size: int, poison: int | None, stream: Stream) -> None:
        self.memory, self._poison = self._block.part(self._start, size), poison
        if poison is not None:
            self.home.fill(self._block, poison, stream)

    def snapshot(self, stream: Stream) -> Array:
        """Gives its bytes with the guard zones, on the host. They are there once the stream has been waited for."""
        if isinstance(self.home, Host):
            return np.asarray(self._block)
        copy = self.home.pinned(self._block.size)
        self.home.copy(Memory.of(copy), self._block, stream)
        return copy

    def examine(self, snapshot: Array) -> tuple[Array, str]:
        """Gives the buffer's own bytes in a snapshot, and where the guard zones were written to, if they were."""
        end = self._start + self.memory.size
        before = np.flatnonzero(snapshot[: self._start] != self._poison)
        after = np.flatnonzero(snapshot[end:] != self._poison)
        trespass = ""
        if after.size:
            trespass = f"up to {after[-1] + 1} bytes past its end"
        elif before.size:
            trespass = f"up to {self._start - before[0]} bytes before its start"
        return snapshot[self._start : end], trespass


class GrowingOutput:
    """Holds the memory of one data-dependent output, which is reused from call to call and only grows."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
        self.buffer: Buffer | None = None
        self.allocator = library().implement(
            "IOutputAllocator",
            reallocate_output=self._reserve,
            reallocate_output_async=self._reserve,
            notify_shape=self._note_shape,
        )

    def begin(self, poison: int | None, stream: Stream) -> None:
        self._poison, self._stream = poison, stream
        self.shape: Shape | None = None
        self.error: Exception | None = None

    def _reserve(self, name: str, memory: Any, size: int, alignment: int, stream: int | None = None) -> int:
        """`stream` is the one on which TensorRT will write, which may be an auxiliary one."""
        # TensorRT would print an exception and drop it, so it is kept for the caller.
        try:
            if self.buffer and size <= self.buffer.capacity and self.buffer.memory.address % max(alignment, 1) == 0:
                self.buffer.reuse(size, self._poison, self._stream)
            else:
                self.buffer = Buffer(size, self._gpu, self._stream, self._poison, max(alignment, ALIGNMENT))
            if stream is not None and self._poison is not None:
                self._gpu.order(self._gpu.as_stream(stream), after=self._stream)
            return self.buffer.memory.address
        except Exception as error:
            self.error = error
            return 0

    def _note_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)

    def close(self) -> None:
        self.buffer = self.allocator = None


def with_poison(call: Callable[[int], Guarded], partly_written: Container[str]) -> Guarded:
    """An element that equals the poison may be a true result, so it has to equal a second poison too.

    In the `partly_written` outputs such elements become zero, unless nothing else is there.
    """
    outputs, findings = call(POISONS[0])
    suspects = [name for name, value in outputs.items() if any(in_stretches(_has_poison, value))]
    again = call(POISONS[1])[0] if suspects else {}
    for name in suspects:
        if again[name].shape != outputs[name].shape:
            continue
        unwritten = np.asarray(_poisoned(outputs[name], POISONS[0]) & _poisoned(again[name], POISONS[1]))
        if name in partly_written and not unwritten.all():
            outputs[name][unwritten] = 0
        elif unwritten.any():
            first = np.unravel_index(unwritten.argmax(), unwritten.shape)
            summary = f"{np.count_nonzero(unwritten)} of {unwritten.size} elements still hold the poison"
            if not unwritten.all():
                summary += "; `partly_written` allows that"
            place = f"{name}{show_shape(first)} is the first{explain.where(unwritten)}"
            findings.append(Finding("unwritten", name, summary, place))
    return outputs, findings


def _has_poison(array: Array) -> bool:
    return bool(_poisoned(array, POISONS[0]).any())


def _poisoned(array: Array, poison: int) -> Any:
    return array.view(f"u{array.itemsize}") == int.from_bytes(bytes([poison]) * array.itemsize, "little")
