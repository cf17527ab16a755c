"""An array on the GPU, as another library would hand it over."""

import numpy as np

from trtcheck.runtimes.device.gpu import Memory
from trtcheck.runtimes.tensorrt.memory import Buffer


def assert_identical(got, wanted):
    """NumPy has `strict=True` for this only from 1.24."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(got, wanted)


class GpuArray:
    """It lies `offset` bytes past an aligned address."""

    def __init__(self, array, gpu, offset=0, **interface):
        self._gpu, self._like = gpu, array
        with gpu.current():
            self.memory = Buffer(array.nbytes + offset, gpu, gpu.callers_stream()).memory.part(offset, array.nbytes)
        self._copy(self.memory, Memory.of(array))
        self.__cuda_array_interface__ = {
            "shape": array.shape, "typestr": array.dtype.str, "data": (self.memory.address, False), "version": 3, **interface,
        }  # fmt: skip

    def read(self):
        self._copy(Memory.of(array := np.empty_like(self._like)), self.memory)
        return array

    def _copy(self, target, source):
        with self._gpu.current():
            self._gpu.copy(target, source, self._gpu.callers_stream())
            self._gpu.synchronize(self._gpu.callers_stream())
