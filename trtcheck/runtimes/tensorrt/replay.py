"""A call captured as a CUDA graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trtcheck.core.dtypes import Array
from trtcheck.core.errors import RunError
from trtcheck.runtimes.tensorrt.binding import Binding
from trtcheck.runtimes.tensorrt.context import Call, Context, convert


def capture(context: Context, binding: Binding, stream: Any) -> Any:
    if binding.growing:
        raise RunError(f"the shape of {', '.join(map(repr, binding.growing))} depends on the data.")
    binding.launch(stream)  # The first call after a change of shape does work that a graph cannot hold.
    stream.synchronize()
    try:
        return context._engine._gpu.capture(stream, lambda: binding.launch(stream))
    except RunError:
        raise RunError("TensorRT needs the host in the middle of a call.") from None


class Captured:
    def __init__(self, context: Context, inputs: Mapping[str, Any], poison: int) -> None:
        self._context = context
        with context._bound(inputs, poison=poison) as (self.binding, self._stream):
            self._graph = capture(context, self.binding, self._stream)

    def replay(self, inputs: Mapping[str, Any], poison: int) -> dict[str, Array]:
        engine = self._context._engine
        with self._context._working(), engine._gpu.on(self._stream):
            self.binding.refill(convert(engine, inputs, cast=False), poison)
            self._graph.replay()
            call = Call(self._context, self.binding, self._stream)
        return {name: value.copy() for name, value in call.wait().items()}
