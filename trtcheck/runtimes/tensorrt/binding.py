"""One call's tensors, placed in memory and made known to a TensorRT context."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from trtcheck.core import DTYPES, Array, Finding, InputError, RunError, Shape, TensorSpec, dtypes, show_shape
from trtcheck.core.arrays import is_equal
from trtcheck.core.errors import DeviceMemoryError
from trtcheck.runtimes.device.interface import HOST, Device, DeviceArray, Memory, Stream
from trtcheck.runtimes.protocols import Cache, Guarded
from trtcheck.runtimes.tensorrt.layout import Layout
from trtcheck.runtimes.tensorrt.memory import ALIGNMENT, Buffer, GrowingOutput
from trtcheck.runtimes.tensorrt.plan import Plan

Tensor = Array | DeviceArray


def convert(plan: Plan, inputs: Mapping[str, Any], *, cast: bool) -> dict[str, Tensor]:
    """Each in the input's dtype and still wherever it was, unless the host has to read it."""
    plan.signature.check_names(inputs)
    tensors = {}
    for name, spec in plan.signature.inputs.items():
        tensor = _adopted(inputs[name], spec, cast, plan.gpu)
        if spec.is_shape and tensor.shape != spec.shape:
            raise InputError(f"Input {name!r} has shape {show_shape(tensor.shape)}; the engine takes {spec}.")
        tensors[name] = to_host(tensor, plan.gpu) if spec.is_shape or name in plan.on_host else tensor
    return tensors


def _adopted(value: Any, spec: TensorSpec, cast: bool, gpu: Device) -> Tensor:
    is_ours = isinstance(value, np.ndarray | np.generic | DeviceArray)
    tensor = value if is_ours else gpu.adopt(value, spec.dtype if cast else None)
    if tensor is None:
        raise InputError(
            f"Input {spec.name!r} is a {type(value).__name__}. Pass a NumPy array, a torch tensor, "
            "or an object with __dlpack__ or __cuda_array_interface__."
        )
    if isinstance(tensor, DeviceArray):
        if tensor.dtype != spec.dtype:
            raise spec.wrong_dtype(tensor.dtype)
        return tensor
    if tensor.dtype != DTYPES[spec.dtype].numpy and not cast:
        raise spec.wrong_dtype(dtypes.name_of(np.asarray(tensor)))
    return np.asarray(tensor, DTYPES[spec.dtype].numpy)


def to_host(tensor: Tensor, gpu: Device) -> Array:
    if not isinstance(tensor, DeviceArray):
        return tensor
    array, stream = np.empty(tensor.shape, DTYPES[tensor.dtype].numpy), gpu.callers_stream()
    gpu.copy(Memory.of(array), tensor.memory, stream)
    gpu.synchronize(stream)
    return array


class NativeContext:
    """TensorRT's own context, with what has to live as long: its configuration and its outputs' allocators."""

    def __init__(self, plan: Plan, *, settled: bool, cache: Cache) -> None:
        self.plan = plan
        self.handle, self._kept = plan.create_context(settled=settled, cache=cache)
        self.growing: dict[str, GrowingOutput] = {}

    def set_profiler(self, profiler: object) -> None:
        self.handle.profiler, self._kept = profiler, (self._kept, profiler)

    def growing_output(self, name: str) -> GrowingOutput:
        if name not in self.growing:
            output = GrowingOutput(self.plan.library.trt, self.plan.gpu)
            # An address left from a call with a known shape would be offered to the allocator as its own.
            if not (
                self.handle.set_tensor_address(name, 0) and self.handle.set_output_allocator(name, output.allocator)
            ):
                raise RunError(f"TensorRT refused an allocator for {name!r}.")
            self.growing[name] = output
        return self.growing[name]

    def close(self) -> None:
        self.handle = None
        self._kept = None
        for output in self.growing.values():
            output.close()


class Binding:
    """Holds on to everything that the GPU may touch until the call ends.

    With `poison`, every tensor gets a guarded buffer of its own, so that `inspect` can tell what the engine did to
    them. With `own`, a plain one.
    """

    def __init__(self, context: NativeContext, stream: Stream, *, poison: int | None, own: bool) -> None:
        self._context, self._plan, self._gpu, self.stream = context, context.plan, context.plan.gpu, stream
        self._profile = context.handle.active_optimization_profile
        self._poison, self._own = poison, own or poison is not None
        self.memory: dict[str, Memory] = {}
        self.growing: dict[str, GrowingOutput] = {}
        self._buffers: dict[str, Buffer] = {}
        self._sources: dict[str, Memory] = {}
        self._shapes: dict[str, Shape] = {}

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._bind_input(name, tensor)
        outputs = self._plan.signature.outputs
        # Shape inference writes the outputs that live on the host, so they need their address first.
        on_host = [name for name in outputs if name in self._plan.on_host]
        for name in on_host:
            self._bind_output(name)
        self._infer_shapes()
        for name in outputs:
            if name not in on_host:
                self._bind_output(name)

    def launch(self, cleared: Collection[str] = ()) -> None:
        """The `cleared` outputs start out as zeros."""
        for name in cleared:
            if buffer := self._buffers.get(name):
                buffer.reuse(buffer.capacity, 0, self.stream)
        for name, output in self.growing.items():
            output.begin(0 if name in cleared else self._poison, self.stream)
        done = self._handle.execute_async_v3(self.stream.cuda_stream)
        for name, output in self.growing.items():
            if output.error:
                raise DeviceMemoryError(f"There is no memory for the output {name!r}: {output.error}") from output.error
        if not done:
            raise RunError(f"TensorRT could not run the engine on {self._given()}.")
        for name in self.growing:
            self._take_grown(name)

    def capture(self) -> Callable[[], None]:
        """The launch as a CUDA graph."""
        if self.growing:
            raise RunError(f"the shape of {', '.join(map(repr, self.growing))} depends on the data.")
        self.launch()  # The first call after a change of shape does work that a graph cannot hold.
        self._gpu.synchronize(self.stream)
        try:
            return self._gpu.capture(self.stream, self.launch)
        except (RunError, RuntimeError):
            raise RunError("TensorRT needs the host in the middle of a call.") from None

    def refill(self, tensors: Mapping[str, Tensor], poison: int) -> None:
        """Put new values of the same shapes at the same addresses, in a binding that was made with a poison."""
        for name, buffer in self._buffers.items():
            if name in tensors:
                self._fill(name, self._packed(name, tensors[name]))
            elif name not in self._plan.on_host:
                buffer.reuse(buffer.capacity, poison, self.stream)

    def keep_outputs(self) -> None:
        """Move the results of the last launch to memory that no later binding writes to."""
        for name in (*self.growing, *self._plan.aliases):
            kept = Buffer(self.memory[name].size, self._gpu, self.stream).memory
            self._gpu.copy(kept, self.memory[name], self.stream)
            self.memory[name] = kept

    def output(self, name: str, *, on_host: bool) -> Tensor:
        """Of a call that has ended. NumPy undoes a vectorized layout, so such an output is on the host anyway."""
        memory, layout, dtype = self.memory[name], self._layout(name), self._plan.signature.outputs[name].dtype
        if not (on_host or layout.spatial or name in self._plan.on_host):
            shape = self._shapes[name]
            return DeviceArray(memory.part(0, layout.size(shape, dtype)), dtype, shape)
        return self._unpacked(name, to_host(DeviceArray(memory, "uint8", (memory.size,)), self._gpu))

    def inspect(self) -> Guarded:
        """Wait for a launch with a poison. Gives its outputs, and each thing that it must not have done."""
        seen = {name: buffer.snapshot(self.stream) for name, buffer in self._buffers.items() if buffer.home is not HOST}
        self._gpu.synchronize(self.stream)
        seen |= {name: buffer.snapshot(self.stream) for name, buffer in self._buffers.items() if buffer.home is HOST}
        faults = [
            Finding("out_of_bounds", name, f"the engine wrote {place}")
            for name, snapshot in seen.items()
            if (place := snapshot.trespass())
        ]
        for name, source in self._sources.items():
            if name not in self._plan.modified and not is_equal(source.owner, seen[name].data):
                changed = np.count_nonzero(source.owner != seen[name].data)
                summary = f"{changed} of its {source.size} bytes changed; `modified` allows that"
                faults.append(Finding("input_modified", name, summary))
        outputs = self._plan.signature.outputs
        return {name: self._unpacked(name, seen[self._plan.aliases.get(name, name)].data) for name in outputs}, faults

    @property
    def _handle(self) -> Any:
        # Not kept, so that closing the context frees it even while a caller holds an old call.
        return self._context.handle

    def _layout(self, name: str) -> Layout:
        return self._plan.layouts[name, self._profile]

    def _given(self) -> str:
        return ", ".join(f"{name} {show_shape(self._shapes[name])}" for name in self._plan.signature.inputs)

    def _packed(self, name: str, tensor: Tensor) -> Memory:
        layout = self._layout(name)
        if isinstance(tensor, DeviceArray) and not layout.spatial and self._poison is None:
            return tensor.memory
        return Memory.of(layout.pack(to_host(tensor, self._gpu)))

    def _unpacked(self, name: str, data: Array) -> Array:
        return self._layout(name).unpack(data, self._shapes[name], self._plan.signature.outputs[name].dtype)

    def _allocate(self, name: str, size: int) -> None:
        home = HOST if name in self._plan.on_host else self._gpu
        self._buffers[name] = Buffer(size, home, self.stream, self._poison)
        self._place(name, self._buffers[name].memory)

    def _place(self, name: str, memory: Memory) -> None:
        self.memory[name] = memory
        if not self._handle.set_tensor_address(name, memory.address):
            raise RunError(f"TensorRT refused the address of {name!r}.")

    def _fill(self, name: str, source: Memory) -> None:
        self._sources[name] = source
        self._buffers[name].home.copy(self.memory[name], source, self.stream)

    def _bind_input(self, name: str, tensor: Tensor) -> None:
        self._shapes[name] = tensor.shape
        if not self._handle.set_input_shape(name, tensor.shape):
            raise InputError(f"TensorRT refused the shape {show_shape(tensor.shape)} for {name!r}.")
        source = self._packed(name, tensor)
        is_on_device = isinstance(tensor, DeviceArray) and source is tensor.memory
        if is_on_device and not self._own and source.size and source.address % ALIGNMENT == 0:
            self._sources[name] = source
            self._place(name, source)
        else:
            self._allocate(name, source.size)
            self._fill(name, source)

    def _infer_shapes(self) -> None:
        # That each shape was accepted does not mean that they agree with each other.
        try:
            unspecified = self._handle.infer_shapes()
        except RuntimeError:
            raise InputError(f"The engine cannot take these inputs together: {self._given()}.") from None
        if unspecified:
            raise RunError(f"TensorRT lacks the shape or the values of {', '.join(unspecified)}.")

    def _bind_output(self, name: str) -> None:
        shape = self._shapes[name] = tuple(self._handle.get_tensor_shape(name))
        if source := self._plan.aliases.get(name):
            self._place(name, self.memory[source])
        elif -1 in shape or name in self._context.growing:
            self.growing[name] = self._context.growing_output(name)
        else:
            self._allocate(name, self._layout(name).size(shape, self._plan.signature.outputs[name].dtype))

    def _take_grown(self, name: str) -> None:
        output = self.growing[name]
        shape = self._shapes[name] = (
            tuple(self._handle.get_tensor_shape(name)) if output.shape is None else output.shape
        )
        if -1 in shape:
            raise RunError(f"TensorRT ran, but never told the shape of {name!r}.")
        buffer = self._buffers[name] = output.buffer or Buffer(0, self._gpu, self.stream, self._poison)
        needed = self._layout(name).size(shape, self._plan.signature.outputs[name].dtype)
        if needed > buffer.memory.size:
            raise RunError(
                f"TensorRT gave {name!r} the shape {show_shape(shape)}, which takes {needed} bytes, "
                f"but asked for {buffer.memory.size}."
            )
        self.memory[name] = buffer.memory.part(0, needed)
