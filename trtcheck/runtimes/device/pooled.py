"""Blocks of memory that are kept for another use, since CUDA is slow to allocate and waits for the GPU to free."""

import threading
from collections import deque
from collections.abc import Callable

from trtcheck.runtimes.device.driver import CudaError, when_dropped

_SMALLEST = 1 << 14
_MOST_IDLE = 1 << 30


class Block:
    """Its memory is given back when it is dropped."""

    def __init__(self, address: int) -> None:
        self.address = address


class BlockCache:
    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], object]) -> None:
        self._allocate, self._free = allocate, free
        self._lock = threading.Lock()
        self._idle: dict[tuple[int, int], deque[int]] = {}

    def take(self, size: int, stream: int = 0) -> Block:
        """A block serves only its own stream again, where work that is still queued on it comes first."""
        step = max(1 << max(size.bit_length() - 3, 0), _SMALLEST)  # Four sizes to each doubling.
        size = max(-(-size // step), 1) * step
        with self._lock:
            idle = self._idle.setdefault((size, stream), deque())
            address = idle.pop() if idle else None
        block = Block(self._new(size) if address is None else address)
        # That may happen on any thread and at any time, so it takes no lock and calls no CUDA.
        when_dropped(block, idle.append, block.address)
        return block

    def release(self) -> None:
        with self._lock:
            for idle in self._idle.values():
                while idle:
                    self._free(idle.pop())

    def _new(self, size: int) -> int:
        with self._lock:
            idle_bytes = sum(each * len(idle) for (each, _), idle in self._idle.items())
        if idle_bytes > _MOST_IDLE:
            self.release()
        try:
            return self._allocate(size)
        except CudaError as error:
            if not error.is_out_of_memory:
                raise
        self.release()
        return self._allocate(size)
