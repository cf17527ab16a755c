"""Everything the runner asks of CUDA, through torch."""

import gc
from contextlib import AbstractContextManager
from typing import Any

import torch

from trtcheck.core.errors import InputError, LoadError


class Gpu:
    def __init__(self, index: int | None = None) -> None:
        if not torch.cuda.is_available():
            cause = (
                "torch finds no CUDA device. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                if torch.version.cuda
                else f"torch {torch.__version__} is a build without CUDA. Install a CUDA build on a GPU host"
            )
            raise LoadError(f"No GPU is usable: {cause}.")
        index = torch.cuda.current_device() if index is None else index
        if not 0 <= index < torch.cuda.device_count():
            raise LoadError(f"There is no GPU {index}. Choose from 0 to {torch.cuda.device_count() - 1}.")
        self.device = torch.device("cuda", index)
        self.name: str = torch.cuda.get_device_name(index)
        self.uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"

    def current(self) -> AbstractContextManager[Any]:
        """TensorRT works on the calling thread's current device."""
        return torch.cuda.device(self.device)

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self.device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def as_stream(self, stream: Any) -> Any:
        """A torch stream for a torch stream, a CuPy stream or a raw handle."""
        if isinstance(stream, torch.cuda.Stream):
            return stream
        handle = getattr(stream, "ptr", stream)
        if not isinstance(handle, int):
            raise InputError(f"{stream!r} is no stream. Pass a torch or CuPy stream, or an integer handle.")
        if handle in (0, 1):  # Both name the legacy default stream.
            return torch.cuda.default_stream(self.device)
        return torch.cuda.ExternalStream(handle, self.device)

    def new_event(self, timing: bool = False) -> Any:
        return torch.cuda.Event(enable_timing=timing)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def enter(self, stream: Any) -> tuple[int, Any]:
        """What `current` and `on` do, for a fraction of their time. Pass the result to `leave`."""
        before = torch.cuda.current_device(), torch.cuda.current_stream(self.device.index)
        torch.cuda.set_stream(stream)
        return before

    def leave(self, before: tuple[int, Any]) -> None:
        torch.cuda.set_stream(before[1])
        if before[0] != self.device.index:
            torch.cuda.set_device(before[0])

    def hand_over(self, tensor: torch.Tensor) -> None:
        """Keep torch from recycling `tensor` while the caller's own stream may still read it."""
        if tensor.is_cuda:
            tensor.record_stream(self.current_stream())

    def delay(self, cycles: int) -> None:
        """Keep the current stream busy, so that the host can queue work ahead of the GPU."""
        torch.cuda._sleep(cycles)  # noqa: SLF001  torch has no public kernel that only waits.

    def capture(self, stream: Any, launch: Any) -> Any:
        """Record what `launch` enqueues on `stream`, as an object with `replay()`."""
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream, which a failed capture would leave switched.
        with self.on(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            launch()
        return graph

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_cache(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
