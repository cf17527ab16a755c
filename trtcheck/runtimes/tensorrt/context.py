"""An execution context, and a call in flight on it."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from trtcheck.core import InputError, Profile, ProfiledLayer, RunError, Tensors, sizes_of
from trtcheck.core.specs import pick_profile
from trtcheck.runtimes import protocols
from trtcheck.runtimes.protocols import Cache, Guarded
from trtcheck.runtimes.tensorrt import fast_path
from trtcheck.runtimes.tensorrt.binding import Binding, NativeContext, convert
from trtcheck.runtimes.tensorrt.inspector import described
from trtcheck.runtimes.tensorrt.memory import POISONS, with_poison
from trtcheck.runtimes.tensorrt.plan import Plan
from trtcheck.runtimes.tensorrt.stopwatch import Stopwatch, time_layers

Output = Literal["numpy", "torch"]


class PendingCall:
    """Work that was enqueued. Its inputs must not change until `wait` returns."""

    def __init__(self, plan: Plan, binding: Binding, on_finish: Callable[[], None]) -> None:
        self._plan, self._binding, self._on_finish = plan, binding, on_finish
        binding.keep_outputs()
        self.finished = plan.gpu.new_event()
        self.finished.record(binding.stream)

    def wait(self, *, output: Output = "numpy") -> dict[str, Any]:
        """Block until the results are there. No later call overwrites them."""
        if output not in ("numpy", "torch"):
            raise InputError(f"output is {output!r}. Pass 'numpy' or 'torch'.")
        plan = self._plan
        with plan.working():
            self.finished.synchronize()
            self._on_finish()
            results = {name: self._binding.output(name, on_host=output == "numpy") for name in plan.signature.outputs}
            if output == "numpy":
                return results
            return {name: plan.gpu.export(value, on_device=name not in plan.on_host) for name, value in results.items()}


class Context(protocols.Context):
    """Runs an engine, one call after the other. Get one from `Engine.context`."""

    def __init__(self, plan: Plan, profile: int | Profile, *, settled: bool, cache: Cache) -> None:
        self._plan = plan
        self._in_flight: deque[PendingCall] = deque()
        self._fast_path: fast_path.FastPath | None = None
        self._last_key: object = None
        self._profile = plan.profiles[0]
        pick_profile(plan.profiles, profile)
        with plan.working():
            self._native = NativeContext(plan, settled=settled, cache=cache)
            self.stream = self._last_stream = plan.gpu.new_stream()
        self.set_profile(profile)

    @property
    def profile(self) -> Profile:
        return self._profile

    @property
    def is_closed(self) -> bool:
        return self._native.handle is None

    def set_profile(self, profile: int | Profile) -> None:
        """Use another optimization profile from the next call on."""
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
            self._profile = wanted

    def run(self, inputs: Mapping[str, Any], *, cast: bool = False, output: Output = "numpy") -> dict[str, Any]:
        """Run the engine and wait for its outputs. `cast` converts inputs of another dtype."""
        key = fast_path.key_of(inputs) if output == "numpy" else None
        if key and key == self._last_key and not self._fast_path and fast_path.suits(self._native, inputs):
            with self._bound(inputs, own=True) as binding:
                self._fast_path = fast_path.FastPath(self._native, binding)
            self._last_key = key
        if self._fast_path and key == self._last_key:
            return self._fast_path.run(inputs)
        outputs = self.enqueue(inputs, cast=cast).wait(output=output)
        self._last_key = key
        return outputs

    def enqueue(self, inputs: Mapping[str, Any], *, stream: Any = None, cast: bool = False) -> PendingCall:
        """Start a call on `stream`, by default the context's own.

        It runs after this context's earlier calls, and after what torch's current stream holds now.
        """
        with self._bound(inputs, stream=stream, cast=cast) as binding:
            binding.launch(self._plan.cleared)
            call = PendingCall(self._plan, binding, self._forget_finished)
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
                binding.refill(convert(self._plan, values, cast=False), poison)
                graph()
                return binding.inspect()

        return lambda values: with_poison(functools.partial(replay, values), self._plan.partly_written)

    @contextmanager
    def stopwatch(self, inputs: Tensors, *, graph: bool) -> Iterator[Stopwatch]:
        gpu = self._plan.gpu
        with self._bound(inputs) as binding:
            if graph:
                yield Stopwatch(gpu, binding.stream, binding.capture(), "graph")
            else:
                binding.launch()
                gpu.synchronize(binding.stream)
                yield Stopwatch(gpu, binding.stream, binding.launch, "blocking" if binding.growing else "queued")

    def profile_layers(self, inputs: Tensors) -> list[ProfiledLayer]:
        with self._bound(inputs) as binding:
            times = time_layers(self._native, binding)
            return described(times, self._plan.inspected(self._native.handle))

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
        self,
        inputs: Mapping[str, Any],
        *,
        stream: Any = None,
        cast: bool = False,
        poison: int | None = None,
        own: bool = False,
    ) -> Iterator[Binding]:
        self._require_open()
        self._fast_path = self._last_key = None
        gpu = self._plan.gpu
        with self._plan.working():
            tensors = convert(self._plan, inputs, cast=cast)
            # TensorRT has been seen to accept a shape outside the profile.
            self._profile.require(sizes_of(self._plan.signature, tensors))
            stream = self.stream if stream is None else gpu.as_stream(stream)
            gpu.order(stream, after=self._last_stream)
            gpu.order(stream, after=gpu.callers_stream())
            self._last_stream, binding = stream, Binding(self._native, stream, poison=poison, own=own)
            try:
                binding.bind(tensors)
                yield binding
            except BaseException:
                self._drain()  # Part of the work may be queued, and its buffers are about to go.
                raise

    def _drain(self) -> None:
        with self._plan.freeing():
            self._plan.gpu.synchronize(self._last_stream)

    def _require_open(self) -> None:
        if self.is_closed:
            raise RunError("The context is closed. Get a new one from Engine.context().")

    def _forget_finished(self) -> None:
        while self._in_flight and self._in_flight[0].finished.query():
            self._in_flight.popleft()
