"""TensorRT's vectorized memory layouts, to and from row-major order."""

import math
from dataclasses import dataclass

import numpy as np

from trtcheck.core import DTYPES, Array, Shape, dtypes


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

    def _elements(self, shape: Shape) -> int:
        if not self.spatial:
            return math.prod(shape)
        outer, channels, inner = self._split(shape)
        return outer * self._padded(channels) * inner

    def size(self, shape: Shape, dtype: str) -> int:
        return self._elements(shape) * DTYPES[dtype].numpy.itemsize

    def pack(self, array: Array) -> Array:
        """The array's bytes as the engine reads them. TensorRT wants the padding to be zero."""
        if self.spatial and array.size:
            outer, channels, inner = self._split(array.shape)
            padded = np.zeros((outer, self._padded(channels), inner), array.dtype)
            padded[:, :channels] = array.reshape(outer, channels, inner)
            group = padded.shape[1] if self.channels_last else self.vector
            array = padded.reshape(outer, -1, group, inner).swapaxes(2, 3)
        return dtypes.raw_bytes(array)

    def unpack(self, data: Array, shape: Shape, dtype: str) -> Array:
        """The array that the engine wrote at the start of these bytes; a view when the layout is linear."""
        array = data[: self.size(shape, dtype)].view(DTYPES[dtype].numpy)
        if self.spatial and array.size:
            outer, channels, inner = self._split(shape)
            group = self._padded(channels) if self.channels_last else self.vector
            array = array.reshape(outer, -1, inner, group).swapaxes(2, 3).reshape(outer, -1, inner)
            array = dtypes.dense(array[:, :channels])
        return array.reshape(shape)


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
