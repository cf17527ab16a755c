"""An execution context, and a call in flight on it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal

import torch

from trtcheck.core.errors import InputError, RunError
from trtcheck.core.protocols import Closing
from trtcheck.core.specs import Profile, pick_profile, show_shape, sizes_of
from trtcheck.runtimes.tensorrt import lane
from trtcheck.runtimes.tensorrt.binding import Binding
from trtcheck.runtimes.tensorrt.memory import GrowingOutput
from trtcheck.runtimes.tensorrt.tensors import to_numpy, to_torch

if TYPE_CHECKING:
    from trtcheck.runtimes.tensorrt.engine import Engine

Output = Literal["numpy", "torch"]


def convert(engine: Engine, inputs: Mapping[str, Any], cast: bool) -> dict[str, torch.Tensor]:
    engine.signature.check_names(inputs)
    tensors = {}
    for name, spec in engine.signature.inputs.items():
        tensor = tensors[name] = to_torch(inputs[name], spec, cast, engine._gpu)
        if spec.is_shape and tuple(tensor.shape) != spec.shape:
            raise InputError(f"Input {name!r} has shape {show_shape(tensor.shape)}; the engine takes {spec}.")
    return tensors


class Call:
    """Work that was enqueued. Its inputs must not change until `wait` returns."""

    def __init__(self, context: Context, binding: Binding, stream: Any) -> None:
        self._context, self._binding = context, binding
        self._outputs = binding.outputs()
        self._finished = context._engine._gpu.new_event()
        self._finished.record(stream)

    def wait(self, *, output: Output = "numpy") -> dict[str, Any]:
        """Block until the results are there. No later call overwrites them."""
        if output not in ("numpy", "torch"):
            raise InputError(f"output is {output!r}. Pass 'numpy' or 'torch'.")
        engine = self._context._engine
        with self._context._working():
            self._finished.synchronize()
            self._context._forget_finished()
            if output == "torch":
                for tensor in self._outputs.values():
                    engine._gpu.hand_over(tensor)
                return dict(self._outputs)
            specs = engine.signature.outputs
            return {name: to_numpy(tensor, specs[name].dtype) for name, tensor in self._outputs.items()}


class Context(Closing):
    """Runs an engine, one call after the other. Get one from `Engine.context`."""

    def __init__(self, engine: Engine, profile: int | Profile, settled: bool = False) -> None:
        self._engine = engine
        self._growing: dict[str, GrowingOutput] = {}
        self._in_flight: deque[Call] = deque()
        self._lane: lane.Lane | None = None
        self._last_key: object = None
        self._profile = engine.profiles[0]
        pick_profile(engine.profiles, profile)
        with self._working():
            self._handle, self._config = engine._new_handle(settled)
            self.stream = self._last_stream = engine._gpu.new_stream()
        engine._contexts.add(self)
        self.set_profile(profile)

    @property
    def profile(self) -> Profile:
        return self._profile

    def set_profile(self, profile: int | Profile) -> None:
        """Use another optimization profile from the next call on."""
        wanted = pick_profile(self._engine.profiles, profile)
        self._require_open()
        if wanted.index == self._handle.active_optimization_profile:
            return
        self._lane = self._last_key = None
        with self._working():
            self._last_stream.synchronize()
            if not self._handle.set_optimization_profile_async(wanted.index, self.stream.cuda_stream):
                raise RunError(f"TensorRT could not switch to profile {wanted.index}.")
            self._last_stream = self.stream
            self._profile = wanted

    def run(self, inputs: Mapping[str, Any], *, cast: bool = False, output: Output = "numpy") -> dict[str, Any]:
        """Run the engine and wait for its outputs. `cast` converts inputs of another dtype."""
        key = lane.key_of(inputs) if output == "numpy" else None
        if key and key == self._last_key and not self._lane and lane.suits(self, inputs):
            with self._bound(inputs, own=True) as (binding, _):
                self._lane = lane.Lane(self, binding)
            self._last_key = key
        if self._lane and key == self._last_key:
            return self._lane.run(inputs)
        outputs = self.enqueue(inputs, cast=cast).wait(output=output)
        self._last_key = key
        return outputs

    def enqueue(self, inputs: Mapping[str, Any], *, stream: Any = None, cast: bool = False) -> Call:
        """Start a call on `stream`, by default the context's own.

        It runs after this context's earlier calls, and after what torch's current stream holds now.
        """
        return self._enqueue(inputs, stream, cast, poison=None)

    def close(self) -> None:
        if self._handle is None:
            return
        # After a CUDA fault nothing is running any more, and the caller has had its error.
        with suppress(RuntimeError):
            self._last_stream.synchronize()
        self._in_flight.clear()
        self._lane = self._last_key = None
        self._handle = None
        self._config = None
        for output in self._growing.values():
            output.close()

    def _enqueue(self, inputs: Mapping[str, Any], stream: Any, cast: bool, poison: int | None) -> Call:
        with self._bound(inputs, stream, cast, poison) as (binding, stream):
            try:
                binding.launch(stream)
                call = Call(self, binding, stream)
            except RunError:
                stream.synchronize()  # Part of the work may be queued, and its buffers are about to go.
                raise
        self._forget_finished()
        self._in_flight.append(call)
        return call

    @contextmanager
    def _bound(
        self,
        inputs: Mapping[str, Any],
        stream: Any = None,
        cast: bool = False,
        poison: int | None = None,
        own: bool = False,
    ) -> Iterator[tuple[Binding, Any]]:
        """Bind the inputs, and make their stream current."""
        self._require_open()
        self._lane = self._last_key = None
        gpu = self._engine._gpu
        with self._working():
            tensors = convert(self._engine, inputs, cast)
            # TensorRT has been seen to accept a shape outside the profile.
            self._profile.require(sizes_of(self._engine.signature, tensors))
            stream = self.stream if stream is None else gpu.as_stream(stream)
            for earlier in {self._last_stream, gpu.current_stream()} - {stream}:
                stream.wait_stream(earlier)
            self._last_stream = stream
            with gpu.on(stream):
                yield Binding(self, tensors, poison, own), stream

    @contextmanager
    def _working(self, mark: int | None = None) -> Iterator[None]:
        with self._engine._library.explained(mark):
            try:
                with self._engine._gpu.current():
                    yield
            except RuntimeError as error:  # How torch reports CUDA's errors.
                raise RunError(str(error).strip().partition("\n")[0]) from error

    def _require_open(self) -> None:
        if self._handle is None:
            raise RunError("The context is closed. Get a new one from Engine.context().")

    def _forget_finished(self) -> None:
        while self._in_flight and self._in_flight[0]._finished.query():
            self._in_flight.popleft()

    def _growing_output(self, name: str) -> GrowingOutput:
        if name not in self._growing:
            output = GrowingOutput(self._engine._library.trt, self._engine._gpu.device)
            # An address left from a call with a known shape would be offered to the allocator as its own.
            if not (
                self._handle.set_tensor_address(name, 0) and self._handle.set_output_allocator(name, output.allocator)
            ):
                raise RunError(f"TensorRT refused an allocator for {name!r}.")
            self._growing[name] = output
        return self._growing[name]
