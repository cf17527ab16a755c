"""TensorRT's own execution context."""

from __future__ import annotations

from trtcheck.core.errors import RunError
from trtcheck.runtimes.tensorrt.memory import GrowingOutput
from trtcheck.runtimes.tensorrt.plan import Plan


class NativeContext:
    """The handle, with what has to live as long as it does: its configuration and its outputs' allocators."""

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
