"""The fast path for a loop that passes NumPy arrays of the same shapes: bound once, through pinned memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtcheck.core import DTYPES, Array
from trtcheck.runtimes.device.interface import Memory
from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext

_MOST_PINNED = 64 << 20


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
    def __init__(self, context: NativeContext, binding: Binding) -> None:
        self._plan, self._binding, signature = context.plan, binding, context.plan.signature

        def staged(name: str, dtype: str) -> tuple[str, Memory, Memory, Array]:
            host = self._plan.gpu.pinned(binding.memory[name].size)
            array = host.view(DTYPES[dtype].numpy).reshape(tuple(context.handle.get_tensor_shape(name)))
            return name, binding.memory[name], Memory.of(host), array

        self._inputs = [staged(name, spec.dtype) for name, spec in signature.inputs.items()]
        self._outputs = [staged(name, spec.dtype) for name, spec in signature.outputs.items()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        gpu, stream = self._plan.gpu, self._binding.stream
        with self._plan.working():
            for name, device, host, array in self._inputs:
                array[...] = inputs[name]
                gpu.copy(device, host, stream)
            self._binding.launch(self._plan.cleared)
            for _, device, host, _ in self._outputs:
                gpu.copy(host, device, stream)
            gpu.synchronize(stream)
        return {name: array.copy() for name, _, _, array in self._outputs}
