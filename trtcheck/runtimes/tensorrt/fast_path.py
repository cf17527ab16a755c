"""The fast path for a loop that passes NumPy arrays of the same shapes: bound once, through pinned memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trtcheck.core import DTYPES, Array
from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext

_MOST_PINNED = 64 << 20
_WORTH_THREADS = 1 << 20


def key_of(inputs: Mapping[str, Any]) -> object:
    """Equal for calls that one binding can serve. None unless all inputs are NumPy arrays."""
    if any(type(value) is not np.ndarray for value in inputs.values()):
        return None
    return [(name, value.dtype, value.shape) for name, value in inputs.items()]


def suits(context: NativeContext, inputs: Mapping[str, Array]) -> bool:
    """Ask after one plain call with these shapes."""
    plan = context.plan
    if context.growing or plan.on_host or plan.aliases or any(layout.spatial for layout in plan.layouts.values()):
        return False
    specs = {**plan.signature.inputs, **plan.signature.outputs}
    sizes = (
        np.prod(tuple(context.handle.get_tensor_shape(name))) * DTYPES[spec.dtype].numpy.itemsize
        for name, spec in specs.items()
    )
    is_cast = any(value.dtype != DTYPES[specs[name].dtype].numpy for name, value in inputs.items())
    return not is_cast and all(0 < size <= _MOST_PINNED for size in sizes)


class FastPath:
    def __init__(self, context: NativeContext, binding: Binding, stream: Any) -> None:
        self._plan, self._binding, self._stream, self._gpu = context.plan, binding, stream, context.plan.gpu
        signature = context.plan.signature

        def staged(name: str, dtype: str) -> tuple[str, torch.Tensor, torch.Tensor, Array]:
            device = binding.memory[name]
            host = self._gpu.pinned(device.numel())
            shape = tuple(context.handle.get_tensor_shape(name))
            return name, device, host, host.numpy().view(DTYPES[dtype].numpy).reshape(shape)

        self._inputs = [staged(name, spec.dtype) for name, spec in signature.inputs.items()]
        self._outputs = [staged(name, spec.dtype) for name, spec in signature.outputs.items()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        stream, library = self._stream, self._plan.library
        mark, before = library.mark(), self._gpu.enter(stream)
        try:
            for name, device, host, array in self._inputs:
                value = inputs[name]
                if value.nbytes >= _WORTH_THREADS and value.flags.c_contiguous and value.flags.writeable:
                    host.copy_(torch.from_numpy(value.reshape(-1).view(np.uint8)))
                else:
                    array[...] = value
                device.copy_(host, non_blocking=True)
            self._binding.launch(stream)
            for _, device, host, _ in self._outputs:
                host.copy_(device, non_blocking=True)
            stream.synchronize()
        except Exception:
            with self._plan.working(mark):
                raise
        finally:
            self._gpu.leave(before)
        return {name: array.copy() for name, _, _, array in self._outputs}
