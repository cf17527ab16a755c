"""Taking the tensors between a twin's layers while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trtcheck.core import dtypes
from trtcheck.runtimes.device.driver import RawStream
from trtcheck.runtimes.device.gpu import HOST, Memory
from trtcheck.runtimes.protocols import Listener
from trtcheck.runtimes.tensorrt.binding import NativeContext
from trtcheck.runtimes.tensorrt.inspector import makers
from trtcheck.runtimes.tensorrt.library import library


@contextmanager
def listening(native: NativeContext, listener: Listener) -> Iterator[None]:
    """The listener gets a tensor that a loop writes only once, and no empty one."""
    trt = library().trt
    gpu = native.plan.gpu
    nodes = makers(native.plan.inspected(native.handle))
    seen = set(native.plan.specs)
    errors: list[Exception] = []

    def take(address: int, location: Any, kind: Any, shape: Any, name: str, stream: RawStream) -> None:
        row = dtypes.find("tensorrt", kind.name)
        if row and all(shape) and name not in seen:
            seen.add(name)
            array = np.empty(tuple(shape), row.numpy)
            device = HOST if location == trt.TensorLocation.HOST else gpu
            gpu.synchronize(stream)
            device.copy(Memory.of(array), Memory(address, array.nbytes), stream)
            gpu.synchronize(stream)
            listener(name, nodes[name], array)

    class DebugListener(trt.IDebugListener):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.IDebugListener.__init__(self)

        def process_debug_tensor(self, addr: int, location: Any, type: Any, shape: Any, name: str, stream: int) -> bool:
            try:
                if not errors:
                    take(addr, location, type, shape, name, RawStream(stream))
            except Exception as error:  # The bindings would only print it.
                errors.append(error)
            return True

    native.kept.append(callback := DebugListener())
    native.handle.set_debug_listener(callback)
    native.handle.unfused_tensors_debug_state = True
    try:
        yield
    finally:
        native.handle.unfused_tensors_debug_state = False
    if errors:
        raise errors[0]
