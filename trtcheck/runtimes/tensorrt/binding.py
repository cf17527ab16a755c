"""One call's tensors, placed in memory and made known to a TensorRT context."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcheck.core import Finding, Shape, show_shape
from trtcheck.core.errors import DeviceMemoryError, InputError, RunError
from trtcheck.runtimes.tensorrt.layout import Layout
from trtcheck.runtimes.tensorrt.memory import ALIGNMENT, Buffer, GrowingOutput
from trtcheck.runtimes.tensorrt.plan import Plan
from trtcheck.runtimes.tensorrt.tensors import torch_dtype

_HOST = torch.device("cpu")


class NativeContext:
    """TensorRT's own context, with what has to live as long: its configuration and its outputs' allocators."""

    def __init__(self, plan: Plan, settled: bool) -> None:
        self.plan = plan
        self.handle, self._config = plan.create_context(settled)
        self.growing: dict[str, GrowingOutput] = {}

    def growing_output(self, name: str) -> GrowingOutput:
        if name not in self.growing:
            output = GrowingOutput(self.plan.library.trt, self.plan.gpu.device)
            # An address left from a call with a known shape would be offered to the allocator as its own.
            if not (
                self.handle.set_tensor_address(name, 0) and self.handle.set_output_allocator(name, output.allocator)
            ):
                raise RunError(f"TensorRT refused an allocator for {name!r}.")
            self.growing[name] = output
        return self.growing[name]

    def close(self) -> None:
        self.handle = None
        self._config = None
        for output in self.growing.values():
            output.close()


class Binding:
    """Holds on to everything that the GPU may touch until the call ends.

    Build and use it with the call's stream current. With `poison`, every tensor gets a guarded
    buffer of its own, so that `memory_faults` can tell what the engine did to them. With `own`, a plain one.
    """

    def __init__(
        self, context: NativeContext, tensors: Mapping[str, torch.Tensor], *, poison: int | None, own: bool
    ) -> None:
        self._context, self._plan = context, context.plan
        self._profile = context.handle.active_optimization_profile
        self._poison, self._own = poison, own or poison is not None
        self._sources = tensors
        self.memory: dict[str, torch.Tensor] = {}
        self._buffers: dict[str, Buffer] = {}
        self._originals: dict[str, torch.Tensor] = {}
        self._shapes: dict[str, Shape] = {}
        self.growing: dict[str, GrowingOutput] = {}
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

    def launch(self, stream: Any) -> None:
        for output in self.growing.values():
            output.begin(self._poison)
        done = self._handle.execute_async_v3(stream.cuda_stream)
        for name, output in self.growing.items():
            if output.error:
                raise DeviceMemoryError(f"There is no memory for the output {name!r}: {output.error}") from output.error
        if not done:
            raise RunError(f"TensorRT could not run the engine on {self._given()}.")

    def capture(self, stream: Any) -> Any:
        """The launch as a CUDA graph, which has `replay()`."""
        if self.growing:
            raise RunError(f"the shape of {', '.join(map(repr, self.growing))} depends on the data.")
        self.launch(stream)  # The first call after a change of shape does work that a graph cannot hold.
        stream.synchronize()
        try:
            return self._plan.gpu.capture(stream, lambda: self.launch(stream))
        except RunError:
            raise RunError("TensorRT needs the host in the middle of a call.") from None

    def refill(self, tensors: Mapping[str, torch.Tensor], poison: int) -> None:
        """Put new values of the same shapes at the same addresses, in a binding that was made with a poison."""
        for name, buffer in self._buffers.items():
            if name in tensors:
                self._fill(name, buffer, self._layout(name).pack(tensors[name].to(buffer.bytes.device)))
            elif name not in self._plan.on_host:
                buffer.reuse(buffer.capacity, poison)

    def outputs(self) -> dict[str, torch.Tensor]:
        """The results of the last launch, in memory that no later binding writes to."""
        results = {}
        for name, spec in self._plan.signature.outputs.items():
            layout, dtype = self._layout(name), torch_dtype(spec.dtype)
            memory, shape = self._grown(name) if name in self.growing else (self.memory[name], self._shapes[name])
            needed = layout.elements(shape) * dtype.itemsize
            if needed > memory.numel():
                raise RunError(
                    f"TensorRT gave {name!r} the shape {show_shape(shape)}, which takes {needed} bytes, "
                    f"but asked for {memory.numel()}."
                )
            is_reused = name in self.growing or name in self._plan.aliases
            results[name] = layout.unpack(memory[:needed].clone() if is_reused else memory, shape, dtype)
        return results

    def memory_faults(self) -> list[Finding]:
        """Each thing that the finished call must not have done."""
        grown = {name: output.buffer for name, output in self.growing.items() if output.buffer}
        buffers = {**self._buffers, **grown}
        kept = {name: data for name, data in self._originals.items() if name not in self._plan.aliases.values()}
        if self._is_clean(buffers, kept):
            return []
        faults = [
            Finding("out_of_bounds", name, f"the engine wrote {place}")
            for name, buffer in buffers.items()
            if (place := buffer.trespass())
        ]
        for name, original in kept.items():
            if not torch.equal(original, self.memory[name]):
                changed = int((original != self.memory[name]).sum())
                faults.append(Finding("input_modified", name, f"{changed} of its {original.numel()} bytes changed"))
        return faults

    def _is_clean(self, buffers: Mapping[str, Buffer], inputs: Mapping[str, torch.Tensor]) -> bool:
        """The usual answer, for one wait on the GPU. False only means that each buffer needs a look."""
        if self._plan.on_host or len({buffer.poison for buffer in buffers.values()}) != 1:
            return False
        poison = next(iter(buffers.values())).poison
        assert poison is not None
        flags = [(torch.cat([zone for buffer in buffers.values() for zone in buffer.guards()]) != poison).any()]
        flags += [(original != self.memory[name]).any() for name, original in inputs.items()]
        return not torch.stack(flags).any()

    @property
    def _handle(self) -> Any:
        # Not kept, so that closing the context frees it even while a caller holds an old call.
        return self._context.handle

    def _layout(self, name: str) -> Layout:
        return self._plan.layouts[name, self._profile]

    def _device(self, name: str) -> torch.device:
        return _HOST if name in self._plan.on_host else self._plan.gpu.device

    def _given(self) -> str:
        return ", ".join(f"{name} {show_shape(tensor.shape)}" for name, tensor in self._sources.items())

    def _allocate(self, name: str, size: int) -> Buffer:
        buffer = self._buffers[name] = Buffer(size, self._device(name), self._poison)
        self._place(name, buffer.bytes, buffer.address)
        return buffer

    def _place(self, name: str, memory: torch.Tensor, address: int) -> None:
        self.memory[name] = memory
        if not self._handle.set_tensor_address(name, address):
            raise RunError(f"TensorRT refused the address of {name!r}.")

    def _fill(self, name: str, buffer: Buffer, data: torch.Tensor) -> None:
        buffer.bytes.copy_(data)
        if self._poison is not None:
            self._originals[name] = buffer.bytes.clone()

    def _bind_input(self, name: str, tensor: torch.Tensor) -> None:
        if not self._handle.set_input_shape(name, tuple(tensor.shape)):
            raise InputError(f"TensorRT refused the shape {show_shape(tensor.shape)} for {name!r}.")
        layout, device = self._layout(name), self._device(name)
        data = layout.pack(tensor.to(device) if layout.spatial else tensor)
        in_place = (
            not self._own
            and data.device == device
            and name not in self._plan.on_host
            and data.numel() > 0
            and data.data_ptr() % ALIGNMENT == 0
        )
        if in_place:
            self._place(name, data, data.data_ptr())
        else:
            self._fill(name, self._allocate(name, data.numel()), data)

    def _infer_shapes(self) -> None:
        # That each shape was accepted does not mean that they agree with each other.
        try:
            unspecified = self._handle.infer_shapes()
        except RuntimeError:
            raise InputError(f"The engine cannot take these inputs together: {self._given()}.") from None
        if unspecified:
            raise RunError(f"TensorRT lacks the shape or the values of {', '.join(unspecified)}.")

    def _bind_output(self, name: str) -> None:
        shape = tuple(self._handle.get_tensor_shape(name))
        if source := self._plan.aliases.get(name):
            self._shapes[name] = shape
            self._place(name, self.memory[source], self._handle.get_tensor_address(source))
        elif -1 in shape or name in self._context.growing:
            self.growing[name] = self._context.growing_output(name)
        else:
            self._shapes[name] = shape
            itemsize = torch_dtype(self._plan.signature.outputs[name].dtype).itemsize
            self._allocate(name, self._layout(name).elements(shape) * itemsize)

    def _grown(self, name: str) -> tuple[torch.Tensor, Shape]:
        output = self.growing[name]
        shape = tuple(self._handle.get_tensor_shape(name)) if output.shape is None else output.shape
        if -1 in shape:
            raise RunError(f"TensorRT ran, but never told the shape of {name!r}.")
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device(name))
        return output.buffer.bytes if output.buffer else nothing, shape
