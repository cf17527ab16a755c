"""The host's memory, for the tensors that TensorRT wants there. It does everything at once."""

import ctypes

import numpy as np

from trtcheck.core import Array, Memory, Stream
from trtcheck.core.device import Allocator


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
