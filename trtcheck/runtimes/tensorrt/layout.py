"""TensorRT's vectorized memory layouts, to and from row-major order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtcheck.core import Array, Shape, dtypes


@dataclass(frozen=True)
class Layout:
    spatial: int = 0
    """This many axes follow the channel axis. It is 0 for the linear layout."""
    vector: int = 1
    channels_last: bool = False

    def size(self, shape: Shape, dtype: np.dtype[Any]) -> int:
        return math.prod(self._padded(shape)) * dtype.itemsize

    def pack(self, array: Array) -> Array:
        """Gives the array's bytes as the engine reads them. TensorRT wants the padding to be zero."""
        if self.spatial and array.size:
            padded = np.zeros(self._padded(array.shape), array.dtype)
            padded[tuple(map(slice, array.shape))] = array
            channels, places = self._tile(padded.shape)
            array = padded.reshape(-1, channels, places).swapaxes(1, 2)
        return dtypes.raw_bytes(array)

    def unpack(self, data: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Gives the array that the engine wrote at the start of these bytes, as a view if the layout is linear."""
        array = data[: self.size(shape, dtype)].view(dtype)
        if self.spatial and array.size:
            padded = self._padded(shape)
            channels, places = self._tile(padded)
            array = array.reshape(-1, places, channels).swapaxes(1, 2).reshape(padded)
            array = dtypes.dense(array[tuple(map(slice, shape))])
        return array.reshape(shape)

    def _padded(self, shape: Shape) -> Shape:
        """Rounds the channels up to whole vectors."""
        axis = len(shape) - self.spatial - 1
        return tuple(size + -size % self.vector if index == axis else size for index, size in enumerate(shape))

    def _tile(self, padded: Shape) -> tuple[int, int]:
        """Gives how many channels lie side by side at each place, and how many places there are."""
        channels, *places = padded[-self.spatial - 1 :]
        return channels if self.channels_last else self.vector, math.prod(places)


# The keys are the names of TensorFormat. The DLA formats pad rows by a rule of the device, and are refused.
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
