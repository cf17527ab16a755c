"""An execution context, a call in flight on it, and the fast path for a loop of like calls."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from trtcheck.core import Array, InputError, Profile, ProfiledLayer, RunError, Tensors, dtypes, sizes_of
from trtcheck.core.specs import pick_profile
from trtcheck.runtimes import protocols
from trtcheck.runtimes.device.driver import Event, RawStream
from trtcheck.runtimes.device.gpu import HOST, Memory
from trtcheck.runtimes.protocols import Cache, Guarded, Inputs, Listener
from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext, convert
from trtcheck.runtimes.tensorrt.inspector import described, makers
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.runtimes.tensorrt.memory import POISONS, with_poison
from trtcheck.runtimes.tensorrt.plan import Plan
from trtcheck.runtimes.tensorrt.stopwatch import Stopwatch, time_layers

Output = Literal["numpy", "torch"]
_MOST_PINNED = 64 << 20


class PendingCall:
    """This work has been enqueued. Its inputs must not change until `wait` returns."""

    def __init__(self, binding: Binding, on_finish: Callable[[], None]) -> None:
        self._binding, self._on_finish = binding, on_finish
        binding.keep_outputs()
        self.finished = Event()
        self.finished.record(binding.stream)

    def wait(self, *, output: Output = "numpy") -> dict[str, Any]:
        """Blocks until the results are there. No later call overwrites them."""
        if output not in ("numpy", "torch"):
            raise InputError(f"output is {output!r}. Pass 'numpy' or 'torch'.")
        plan = self._binding.plan
        with plan.working():
            self.finished.synchronize()
            self._on_finish()
            results = {name: self._binding.output(name, on_host=output == "numpy") for name in plan.signature.outputs}
            if output == "numpy":
                return results
            return {name: plan.gpu.export(value, on_device=name not in plan.on_host) for name, value in results.items()}


class _FastPath:
    """Serves a loop that passes NumPy arrays of the same shapes. It binds once, and copies through pinned memory."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._staged = {}
        for name, spec in binding.plan.specs.items():
            pinned = binding.plan.gpu.pinned(binding.memory[name].size)
            self._staged[name] = pinned.view(spec.numpy).reshape(binding.native.shape(name))
        self._pinned = {name: Memory.of(array) for name, array in self._staged.items()}

    def run(self, inputs: Inputs) -> dict[str, Any]:
        binding, plan = self._binding, self._binding.plan
        with plan.working():
            for name in plan.signature.inputs:
                self._staged[name][...] = inputs[name]
                plan.gpu.copy(binding.memory[name], self._pinned[name], binding.stream)
            binding.launch(plan.cleared)
            for name in plan.signature.outputs:
                plan.gpu.copy(self._pinned[name], binding.memory[name], binding.stream)
            plan.gpu.synchronize(binding.stream)
        return {name: self._staged[name].copy() for name in plan.signature.outputs}


class Context(protocols.Context):
    """Runs an engine, one call after the other. Get one from `Engine.context`."""

    def __init__(self, plan: Plan, profile: int | Profile, *, settled: bool, cache: Cache) -> None:
        self._plan = plan
        self._in_flight: deque[PendingCall] = deque()
        self._fast_path: _FastPath | None = None
        self._last_key: object = None
        self.profile = pick_profile(plan.profiles, profile)
        with plan.working():
            self._native = NativeContext(plan, settled, cache)
            self.stream = self._last_stream = plan.gpu.new_stream()
        self.set_profile(profile)

    @property
    def is_closed(self) -> bool:
        return self._native.handle is None

    def set_profile(self, profile: int | Profile) -> None:
        """Uses another optimization profile from the next call on."""
        wanted = pick_profile(self._plan.profiles, profile)
        self._require_open()
        if wanted.index == self._native.handle.active_optimization_profile:
            return
        self._fast_path = self._last_key = None
        with self._plan.working():
            self._plan.gpu.synchronize(self._last_stream)
            if not self._native.handle.set_optimization_profile_async(wanted.index, self.stream.cuda_stream):
                raise RunError(f"TensorRT could not switch to profile {wanted.index}.")
            self._last_stream = self.stream
            self.profile = wanted

    def run(self, inputs: Inputs, *, cast: bool = False, output: Output = "numpy") -> dict[str, Any]:
        """Runs the engine and waits for its outputs. `cast` converts inputs of another dtype."""
        key = None  # Calls with equal keys can share one binding.
        if output == "numpy" and all(type(value) is np.ndarray for value in inputs.values()):
            key = [(name, value.dtype, value.shape) for name, value in inputs.items()]
        is_repeated = key and key == self._last_key
        if is_repeated and not self._fast_path and self._suits_fast_path(inputs):
            with self._bound(inputs) as binding:
                self._fast_path = _FastPath(binding)
            self._last_key = key
        if is_repeated and self._fast_path:
            return self._fast_path.run(inputs)
        outputs = self.enqueue(inputs, cast=cast).wait(output=output)
        self._last_key = key
        return outputs

    def enqueue(self, inputs: Inputs, *, stream: Any = None, cast: bool = False) -> PendingCall:
        """Starts a call on `stream`, by default the context's own.

        It runs after this context's earlier calls, and after what torch's current stream holds now.
        """
        with self._bound(inputs, stream=stream, cast=cast) as binding:
            binding.launch(self._plan.cleared)
            call = PendingCall(binding, self._forget_finished)
            self._in_flight.append(call)
            self._forget_finished()
        return call

    def guarded_run(self, inputs: Tensors) -> Guarded:
        def call(poison: int) -> Guarded:
            with self._bound(inputs, poison=poison) as binding:
                binding.launch()
                return binding.inspect()

        return with_poison(call, self._plan.partly_written)

    def capture(self, inputs: Tensors) -> Callable[[Tensors], Guarded]:
        with self._bound(inputs, poison=POISONS[0]) as binding:
            graph = binding.capture()

        def replay(values: Tensors, poison: int) -> Guarded:
            with self._plan.working():
                binding.refill(convert(self._plan, values), poison)
                graph()
                return binding.inspect()

        return lambda values: with_poison(functools.partial(replay, values), self._plan.partly_written)

    @contextmanager
    def stopwatch(self, inputs: Tensors, *, graph: bool) -> Iterator[Stopwatch]:
        with self._bound(inputs) as binding:
            yield Stopwatch(binding, graph)

    def profile_layers(self, inputs: Tensors) -> list[ProfiledLayer]:
        with self._bound(inputs) as binding:
            return described(time_layers(binding), self._plan.inspected(self._native.handle))

    def listen(self, inputs: Tensors, listener: Listener) -> dict[str, Array]:
        """The listener gets a tensor that a loop writes only once, and no empty one."""
        gpu, handle = self._plan.gpu, self._native.handle
        nodes = makers(self._plan.inspected(handle))
        seen = set(self._plan.specs)
        errors: list[Exception] = []

        def take(address: int, location: Any, kind: Any, shape: Any, name: str, stream_handle: int) -> bool:
            try:
                row = dtypes.find("tensorrt", kind.name)
                if row and all(shape) and name not in seen and not errors:
                    seen.add(name)
                    array, stream = np.empty(tuple(shape), row.numpy), RawStream(stream_handle)
                    home = HOST if location.name == "HOST" else gpu
                    gpu.synchronize(stream)
                    home.copy(Memory.of(array), Memory(address, array.nbytes), stream)
                    gpu.synchronize(stream)
                    listener(name, nodes[name], array)
            except Exception as error:
                errors.append(error)
            return True

        self._native.kept.append(callback := library().implement("IDebugListener", process_debug_tensor=take))
        handle.set_debug_listener(callback)
        handle.unfused_tensors_debug_state = True
        try:
            outputs = self.enqueue(inputs).wait()
        finally:
            handle.unfused_tensors_debug_state = False
        if errors:
            raise errors[0]
        return outputs

    def close(self) -> None:
        if self.is_closed:
            return
        self._drain()
        self._in_flight.clear()
        self._fast_path = self._last_key = None
        with self._plan.freeing():
            self._native.close()

    @contextmanager
    def _bound(
        self, inputs: Inputs, stream: Any = None, cast: bool = False, poison: int | None = None
    ) -> Iterator[Binding]:
        self._require_open()
        self._fast_path = self._last_key = None
        plan = self._plan
        with plan.working():
            tensors = convert(plan, inputs, cast=cast)
            # TensorRT has been seen to accept a shape outside the profile.
            self.profile.require(sizes_of(plan.signature, tensors))
            stream = self.stream if stream is None else plan.gpu.as_stream(stream)
            plan.gpu.order(stream, after=self._last_stream)
            plan.gpu.order(stream, after=plan.gpu.callers_stream())
            self._last_stream = stream
            binding = Binding(self._native, stream, poison)
            try:
                binding.bind(tensors)
                yield binding
            except BaseException:
                self._drain()  # Part of the work may be queued, and its buffers are about to go.
                raise

    def _suits_fast_path(self, inputs: Inputs) -> bool:
        """The answer holds only after a plain call with these shapes."""
        plan = self._plan
        is_vectorized = any(layout.spatial for layout in plan.layouts.values())
        is_cast = any(value.dtype != plan.specs[name].numpy for name, value in inputs.items())
        if self._native.growing or plan.on_host or plan.aliases or is_vectorized or is_cast:
            return False
        sizes = (math.prod(self._native.shape(name)) * spec.numpy.itemsize for name, spec in plan.specs.items())
        return all(0 < size <= _MOST_PINNED for size in sizes)

    def _drain(self) -> None:
        with self._plan.freeing():
            self._plan.gpu.synchronize(self._last_stream)

    def _require_open(self) -> None:
        if self.is_closed:
            raise RunError("The context is closed. Get a new one from Engine.context().")

    def _forget_finished(self) -> None:
        while self._in_flight and self._in_flight[0].finished.query():
            self._in_flight.popleft()
