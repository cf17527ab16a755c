"""TensorRT's vectorized memory layouts, to and from row-major order."""

import math
from dataclasses import dataclass

import torch

from trtcheck.core import Shape
from trtcheck.runtimes.tensorrt.tensors import BITS


@dataclass(frozen=True)
class Layout:
    spatial: int = 0
    """How many axes follow the channel axis. 0 is the linear layout."""
    vector: int = 1
    channels_last: bool = False

    def _split(self, shape: Shape) -> tuple[int, int, int]:
        """The sizes before, of and after the channel axis."""
        axis = len(shape) - self.spatial - 1
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def _padded(self, channels: int) -> int:
        return -(-channels // self.vector) * self.vector

    def elements(self, shape: Shape) -> int:
        if not self.spatial:
            return math.prod(shape)
        outer, channels, inner = self._split(shape)
        return outer * self._padded(channels) * inner

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's bytes as the engine reads them. TensorRT wants the padding to be zero."""
        data = tensor.view(BITS[tensor.element_size()])
        if self.spatial:
            outer, channels, inner = self._split(tuple(tensor.shape))
            padded = data.new_zeros(outer, self._padded(channels), inner)
            padded[:, :channels] = data.reshape(outer, channels, inner)
            group = padded.shape[1] if self.channels_last else self.vector
            data = padded.reshape(outer, padded.shape[1] // max(group, 1), group, inner).transpose(2, 3)
        flat = data.contiguous().reshape(-1)
        # A tensor of one element counts as contiguous whatever its stride, but cannot be viewed as bytes.
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8)

    def unpack(self, memory: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """The tensor that the engine wrote at the start of `memory`; a view when the layout is linear."""
        if 0 in shape:
            return memory.new_empty(shape, dtype=dtype)
        data = memory[: self.elements(shape) * dtype.itemsize].view(BITS[dtype.itemsize])
        if self.spatial:
            outer, channels, inner = self._split(shape)
            group = self._padded(channels) if self.channels_last else self.vector
            data = data.reshape(outer, -1, inner, group).transpose(2, 3).reshape(outer, -1, inner)
            data = data[:, :channels].contiguous()
        return data.reshape(shape).view(dtype)


# By the name of the TensorFormat. The DLA formats pad rows by a rule of the device, and are refused.
LAYOUTS = {
    "LINEAR": Layout(),
    "CHW2": Layout(2, 2),
    "CHW4": Layout(2, 4),
    "CHW16": Layout(2, 16),
    "CHW32": Layout(2, 32),
    "CDHW32": Layout(3, 32),
    "HWC": Layout(2, 1, channels_last=True),
    "HWC8": Layout(2, 8, channels_last=True),
    "HWC16": Layout(2, 16, channels_last=True),
    "DHWC": Layout(3, 1, channels_last=True),
    "DHWC8": Layout(3, 8, channels_last=True),
}
