"""Buffers for a call's tensors, with the guards and the poison that show what an engine did to them."""

import functools
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from trtcheck.core import Array, Finding, Shape, show_shape
from trtcheck.core.arrays import in_stretches
from trtcheck.judge import explain
from trtcheck.runtimes.device.interface import Allocator, Device, Memory, Stream
from trtcheck.runtimes.protocols import Guarded

ALIGNMENT = 256
GUARD = 4096


class Buffer:
    """Aligned bytes that are never at address zero: TensorRT reads that as unset, even when empty.

    With a `poison` byte, the buffer starts out full of it, and so does a guard zone on each side.
    """

    def __init__(
        self, size: int, home: Allocator, stream: Stream, poison: int | None = None, alignment: int = ALIGNMENT
    ) -> None:
        guard = 0 if poison is None else GUARD
        self.capacity, self.home = size, home
        self._block = home.allocate(size + alignment + 2 * guard, stream)
        self._start = guard + -(self._block.address + guard) % alignment
        self.reuse(size, poison, stream)

    def reuse(self, size: int, poison: int | None, stream: Stream) -> None:
        self.memory, self._poison = self._block.part(self._start, size), poison
        if poison is not None:
            self.home.fill(self._block, poison, stream)

    def snapshot(self, stream: Stream) -> "Snapshot":
        """It holds the bytes once the stream has been waited for."""
        copy = self.home.pinned(self._block.size)
        self.home.copy(Memory.of(copy), self._block, stream)
        return Snapshot(copy, self._start, self.memory.size, self._poison)


class Snapshot:
    """A buffer with its guard zones, on the host."""

    def __init__(self, block: Array, start: int, size: int, poison: int | None) -> None:
        self._before, self.data, self._after = block[:start], block[start : start + size], block[start + size :]
        self._poison = poison

    def trespass(self) -> str | None:
        """Where the guard zones were written to, if they were."""
        if (hits := np.flatnonzero(self._after != self._poison)).size:
            return f"up to {hits[-1] + 1} bytes past its end"
        if (hits := np.flatnonzero(self._before != self._poison)).size:
            return f"up to {len(self._before) - hits[0]} bytes before its start"
        return None


class GrowingOutput:
    """The memory of one data-dependent output. It is reused from call to call and only grows."""

    def __init__(self, trt: Any, gpu: Device) -> None:
        self._gpu = gpu
        self.buffer: Buffer | None = None
        self.allocator = _allocator_class(trt)(self)

    def begin(self, poison: int | None, stream: Stream) -> None:
        self._poison, self._stream = poison, stream
        self.shape: Shape | None = None
        self.error: Exception | None = None

    def reserve(self, size: int, alignment: int, stream: int | None = None) -> int:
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

    def close(self) -> None:
        self.buffer = self.allocator = None


@functools.cache
def _allocator_class(trt: Any) -> Any:
    class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, output: GrowingOutput) -> None:
            trt.IOutputAllocator.__init__(self)
            self._output = output

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            return self._output.reserve(size, alignment)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: int) -> int:
            return self._output.reserve(size, alignment, stream)

        def notify_shape(self, name: str, shape: Any) -> None:
            self._output.shape = tuple(shape)

    return OutputAllocator


# Both are large as floats, so that an engine that adds to its output shows too.
POISONS = (0x7B, 0xF6)


def with_poison(call: Callable[[int], Guarded], partly_written: Container[str]) -> Guarded:
    """An element that equals the poison may be a true result, so it has to equal a second poison too.

    In the `partly_written` outputs such elements become zero, unless nothing else is there.
    """
    outputs, findings = call(POISONS[0])
    suspects = {name: _poisoned(value, POISONS[0]) for name, value in outputs.items() if any(in_stretches(_any, value))}
    again = call(POISONS[1])[0] if suspects else {}
    for name, mask in suspects.items():
        if again[name].shape != mask.shape:
            continue
        unwritten = np.asarray(mask & _poisoned(again[name], POISONS[1]))
        if name in partly_written and not unwritten.all():
            outputs[name][unwritten] = 0
        elif unwritten.any():
            first = np.unravel_index(int(np.argmax(unwritten)), unwritten.shape)
            summary = f"{np.count_nonzero(unwritten)} of {unwritten.size} elements still hold the poison"
            if not unwritten.all():
                summary += "; `partly_written` allows that"
            place = f"{name}{show_shape(first)} is the first{explain.where(unwritten)}"
            findings.append(Finding("unwritten", name, summary, place))
    return outputs, findings


def _any(array: Array) -> bool:
    return bool(_poisoned(array, POISONS[0]).any())


def _poisoned(array: Array, poison: int) -> Array:
    return np.asarray(array.view(f"u{array.itemsize}") == int.from_bytes(bytes([poison]) * array.itemsize, "little"))
