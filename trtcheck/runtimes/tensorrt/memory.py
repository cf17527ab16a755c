"""Buffers for a call's tensors, and the allocator for outputs whose size depends on the data."""

import functools
from typing import Any

import torch

from trtcheck.core import Shape

ALIGNMENT = 256
GUARD = 4096


class Buffer:
    """Aligned bytes that are never at address zero: TensorRT reads that as unset, even when empty.

    With a `poison` byte, the buffer starts out full of it, and so does a guard zone on each side.
    """

    def __init__(self, size: int, device: torch.device, poison: int | None = None, alignment: int = ALIGNMENT) -> None:
        guard = 0 if poison is None else GUARD
        self.capacity = size
        self._block = torch.empty(size + alignment + 2 * guard, dtype=torch.uint8, device=device)
        self._start = guard + -(self._block.data_ptr() + guard) % alignment
        self.address = self._block.data_ptr() + self._start
        self.reuse(size, poison)

    def reuse(self, size: int, poison: int | None) -> None:
        self.bytes = self._block[self._start : self._start + size]
        self.poison = poison
        if poison is not None:
            self._block.fill_(poison)

    def guards(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._block[: self._start], self._block[self._start + self.bytes.numel() :]

    def trespass(self) -> str | None:
        """Where the guard zones were written to, if they were."""
        before, after = self.guards()
        if self.poison is None or not (torch.cat([before, after]) != self.poison).any():
            return None
        if len(hits := (after != self.poison).nonzero()):
            return f"up to {int(hits[-1]) + 1} bytes past its end"
        return f"up to {len(before) - int((before != self.poison).nonzero()[0])} bytes before its start"


class GrowingOutput:
    """The memory of one data-dependent output. It is reused from call to call and only grows."""

    def __init__(self, trt: Any, device: torch.device) -> None:
        self._device = device
        self.buffer: Buffer | None = None
        self.allocator = _allocator_class(trt)(self)
        self.begin(None)

    def begin(self, poison: int | None) -> None:
        self._poison = poison
        self.shape: Shape | None = None
        self.error: Exception | None = None

    def reserve(self, size: int, alignment: int) -> int:
        # TensorRT would print an exception and drop it, so it is kept for the caller.
        try:
            old = self.buffer
            if old and size <= old.capacity and old.address % max(alignment, 1) == 0:
                old.reuse(size, self._poison)
                return old.address
            self.buffer = Buffer(size, self._device, self._poison, max(alignment, ALIGNMENT))
            return self.buffer.address
        except Exception as error:
            self.error = error
            return 0

    def close(self) -> None:
        self.buffer = self.allocator = None


@functools.cache
def _allocator_class(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, output: GrowingOutput) -> None:
            trt.IOutputAllocator.__init__(self)
            self._output = output

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            return self._output.reserve(size, alignment)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            return self._output.reserve(size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self._output.shape = tuple(shape)

    return Allocator
