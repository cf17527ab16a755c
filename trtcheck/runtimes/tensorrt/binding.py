"""One call's tensors, placed in memory and made known to a TensorRT context."""

from collections.abc import Collection, Mapping

import numpy as np

from trtcheck.core import DTYPES, Array, Finding, InputError, RunError, Shape, is_equal, show_shape
from trtcheck.core.errors import DeviceMemoryError
from trtcheck.runtimes.device.driver import Graph, Stream
from trtcheck.runtimes.device.gpu import HOST, Device, DeviceArray, Memory, Tensor
from trtcheck.runtimes.protocols import Cache, Guarded, Inputs
from trtcheck.runtimes.tensorrt.layout import Layout
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.runtimes.tensorrt.memory import ALIGNMENT, Buffer, GrowingOutput
from trtcheck.runtimes.tensorrt.plan import Plan


def convert(plan: Plan, inputs: Inputs, *, cast: bool = False) -> dict[str, Tensor]:
    """Gives each input in the engine's dtype and still wherever it was, unless the host has to read it."""
    plan.signature.check_names(inputs)
    tensors = {}
    for name, spec in plan.signature.inputs.items():
        tensor = inputs[name]
        if not isinstance(tensor, np.ndarray | np.generic | DeviceArray):
            tensor = plan.gpu.adopt(tensor, spec.dtype if cast else None)
        if tensor is None:
            raise InputError(
                f"Input {name!r} is a {type(inputs[name]).__name__}. Pass a NumPy array, a torch tensor, "
                "or an object with __dlpack__ or __cuda_array_interface__."
            )
        if not isinstance(tensor, DeviceArray):
            tensor = spec.as_array(tensor, cast=cast)
        elif tensor.dtype != spec.dtype:
            raise spec.wrong_dtype(tensor.dtype)
        if spec.is_shape and tensor.shape != spec.shape:
            raise InputError(f"Input {name!r} has shape {show_shape(tensor.shape)}; the engine takes {spec}.")
        tensors[name] = _to_host(tensor, plan.gpu) if spec.is_shape or name in plan.on_host else tensor
    return tensors


def _to_host(tensor: Tensor, gpu: Device) -> Array:
    if isinstance(tensor, DeviceArray):
        return gpu.read(tensor.memory).view(DTYPES[tensor.dtype].numpy).reshape(tensor.shape)
    return tensor


class NativeContext:
    """Holds TensorRT's own context, with all that has to live as long."""

    def __init__(self, plan: Plan, settled: bool, cache: Cache) -> None:
        if plan.handle is None:
            raise RunError(f"{plan.path}: the engine is closed. Load it again.")
        self.plan = plan
        config = kernels = None
        specialization = "eager" if settled and plan.specialization != "none" else plan.specialization
        if library().is_rtx and (specialization or cache != "none"):
            config = plan.handle.create_runtime_config()
            if specialization:
                strategies = library().trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, specialization.upper())
            if cache != "none":
                kernels = plan.attach_cache(config, cache)
            self.handle = plan.handle.create_execution_context(config)
        else:
            self.handle = plan.handle.create_execution_context()
        if self.handle is None:
            raise RunError(f"{plan.path}: TensorRT could not create a context. Is the GPU's memory full?")
        # These come after the handle, so that a context that is dropped frees them after it.
        self.kept = [config, kernels]
        self.growing: dict[str, GrowingOutput] = {}
        """It has the outputs whose shape depends on the data."""

    def shape(self, name: str) -> Shape:
        return tuple(self.handle.get_tensor_shape(name))

    def close(self) -> None:
        self.handle = None
        self.kept.clear()
        for output in self.growing.values():
            output.close()


class Binding:
    """Holds on to everything that the GPU may touch until the call ends.

    With `poison`, every tensor gets a guarded buffer of its own, so that `inspect` can tell what the engine did.
    """

    def __init__(self, native: NativeContext, stream: Stream, poison: int | None) -> None:
        # The handle itself is not kept, so that closing the context frees it even while a caller holds an old call.
        self.native = native
        self.plan = native.plan
        self.gpu = native.plan.gpu
        self.stream = stream
        self._poison = poison
        self._profile = native.handle.active_optimization_profile
        self.memory: dict[str, Memory] = {}
        self._buffers: dict[str, Buffer] = {}
        self._sources: dict[str, Memory] = {}
        self._shapes: dict[str, Shape] = {}

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._bind_input(name, tensor)
        # Shape inference writes the outputs that live on the host, so they need their address first.
        for name in self.plan.signature.outputs:
            if name in self.plan.on_host:
                self._bind_output(name)
        # That each shape was accepted does not mean that they agree with each other.
        try:
            unspecified = self.native.handle.infer_shapes()
        except RuntimeError:
            raise InputError(f"The engine cannot take these inputs together: {self._given()}.") from None
        if unspecified:
            raise RunError(f"TensorRT lacks the shape or the values of {', '.join(unspecified)}.")
        for name in self.plan.signature.outputs:
            if name not in self.plan.on_host:
                self._bind_output(name)

    def launch(self, cleared: Collection[str] = ()) -> None:
        """The `cleared` outputs start out as zeros."""
        growing = self.native.growing
        for name in cleared:
            if buffer := self._buffers.get(name):
                buffer.reuse(buffer.capacity, 0, self.stream)
        for name, output in growing.items():
            output.begin(0 if name in cleared else self._poison, self.stream)
        done = self.native.handle.execute_async_v3(self.stream.cuda_stream)
        for name, output in growing.items():
            if output.error:
                raise DeviceMemoryError(f"There is no memory for the output {name!r}: {output.error}") from output.error
        if not done:
            raise RunError(f"TensorRT could not run the engine on {self._given()}.")
        for name, output in growing.items():
            self._take_grown(name, output)

    def launch_and_wait(self) -> None:
        self.launch()
        self.gpu.synchronize(self.stream)

    def capture(self) -> Graph:
        if self.native.growing:
            raise RunError(f"the shape of {', '.join(map(repr, self.native.growing))} depends on the data.")
        self.launch_and_wait()  # The first call after a change of shape does work that a graph cannot hold.
        try:
            return Graph(self.stream, self.launch)
        except (RunError, RuntimeError):
            raise RunError("TensorRT needs the host in the middle of a call.") from None

    def refill(self, tensors: Mapping[str, Tensor], poison: int) -> None:
        """Puts new values of the same shapes at the same addresses, in a binding that was made with a poison."""
        for name, buffer in self._buffers.items():
            if name in tensors:
                self._fill(name, self._packed(name, tensors[name]))
            elif buffer.home is not HOST:
                buffer.reuse(buffer.capacity, poison, self.stream)

    def keep_outputs(self) -> None:
        """Moves the results of the last launch to memory that no later binding writes to."""
        for name in (*self.native.growing, *self.plan.aliases):
            kept = Buffer(self.memory[name].size, self.gpu, self.stream).memory
            self.gpu.copy(kept, self.memory[name], self.stream)
            self.memory[name] = kept

    def output(self, name: str, *, on_host: bool) -> Tensor:
        """Gives an output of a call that has ended. NumPy undoes a vectorized layout, so that comes on the host."""
        memory = self.memory[name]
        if on_host or name in self.plan.on_host or self._layout(name).spatial:
            return self._unpacked(name, self.gpu.read(memory))
        return DeviceArray(memory.part(0, self._size(name)), self.plan.specs[name].dtype, self._shapes[name])

    def inspect(self) -> Guarded:
        """Waits for a launch with a poison. Gives its outputs, and each thing that it must not have done."""
        plan = self.plan
        snapshots = {name: buffer.snapshot(self.stream) for name, buffer in self._buffers.items()}
        self.gpu.synchronize(self.stream)
        data, faults = {}, []
        for name, buffer in self._buffers.items():
            data[name], trespass = buffer.examine(snapshots[name])
            if trespass:
                faults.append(Finding("out_of_bounds", name, f"the engine wrote {trespass}"))
        for name, source in self._sources.items():
            may_change = name in plan.modified or name in plan.aliases.values()
            if not may_change and not is_equal(source.owner, data[name]):
                changed = np.count_nonzero(source.owner != data[name])
                summary = f"{changed} of its {source.size} bytes changed; `modified` allows that"
                faults.append(Finding("input_modified", name, summary))
        outputs = {name: self._unpacked(name, data[plan.aliases.get(name, name)]) for name in plan.signature.outputs}
        return outputs, faults

    def _given(self) -> str:
        return ", ".join(f"{name} {show_shape(self._shapes[name])}" for name in self.plan.signature.inputs)

    def _layout(self, name: str) -> Layout:
        return self.plan.layouts[name, self._profile]

    def _size(self, name: str) -> int:
        return self._layout(name).size(self._shapes[name], self.plan.specs[name].numpy)

    def _packed(self, name: str, tensor: Tensor) -> Memory:
        return Memory.of(self._layout(name).pack(_to_host(tensor, self.gpu)))

    def _unpacked(self, name: str, data: Array) -> Array:
        return self._layout(name).unpack(data, self._shapes[name], self.plan.specs[name].numpy)

    def _allocate(self, name: str) -> None:
        home = HOST if name in self.plan.on_host else self.gpu
        buffer = self._buffers[name] = Buffer(self._size(name), home, self.stream, self._poison)
        self._place(name, buffer.memory)

    def _place(self, name: str, memory: Memory) -> None:
        self.memory[name] = memory
        if not self.native.handle.set_tensor_address(name, memory.address):
            raise RunError(f"TensorRT refused the address of {name!r}.")

    def _fill(self, name: str, source: Memory) -> None:
        self._sources[name] = source
        self._buffers[name].home.copy(self.memory[name], source, self.stream)

    def _bind_input(self, name: str, tensor: Tensor) -> None:
        self._shapes[name] = tensor.shape
        if not self.native.handle.set_input_shape(name, tensor.shape):
            raise InputError(f"TensorRT refused the shape {show_shape(tensor.shape)} for {name!r}.")
        if isinstance(tensor, DeviceArray) and not self._layout(name).spatial and self._poison is None:
            source = tensor.memory
            if source.size and source.address % ALIGNMENT == 0:
                self._place(name, source)
                return
        else:
            source = self._packed(name, tensor)
        self._allocate(name)
        self._fill(name, source)

    def _bind_output(self, name: str) -> None:
        native = self.native
        shape = self._shapes[name] = native.shape(name)
        if source := self.plan.aliases.get(name):
            self._place(name, self.memory[source])
        elif name in native.growing:
            return
        elif -1 in shape:
            output = GrowingOutput(self.gpu)
            # An address left from a call with a known shape would be offered to the allocator as its own.
            is_unset = native.handle.set_tensor_address(name, 0)
            if not (is_unset and native.handle.set_output_allocator(name, output.allocator)):
                raise RunError(f"TensorRT refused an allocator for {name!r}.")
            native.growing[name] = output
        else:
            self._allocate(name)

    def _take_grown(self, name: str, output: GrowingOutput) -> None:
        shape = self._shapes[name] = self.native.shape(name) if output.shape is None else output.shape
        if -1 in shape:
            raise RunError(f"TensorRT ran, but never told the shape of {name!r}.")
        buffer = self._buffers[name] = output.buffer or Buffer(0, self.gpu, self.stream, self._poison)
        needed = self._size(name)
        if needed > buffer.memory.size:
            raise RunError(
                f"TensorRT gave {name!r} the shape {show_shape(shape)}, which takes {needed} bytes, "
                f"but asked for {buffer.memory.size}."
            )
        self.memory[name] = buffer.memory.part(0, needed)
