"""The GPU for a program that has torch: its memory and streams are torch's, so tensors go in and out with no copy."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from trtcheck.core import DTYPES, dtypes
from trtcheck.runtimes.device.driver import Stream
from trtcheck.runtimes.device.gpu import Device, DeviceArray, Memory, Tensor


class TorchDevice(Device):
    @functools.cached_property
    def place(self) -> torch.device:
        return torch.device("cuda", self.index)

    def allocate(self, size: int, stream: Stream) -> Memory:
        with self._on(stream):
            block = torch.empty(size, dtype=torch.uint8, device=self.place)
        return Memory(block.data_ptr(), size, block)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.place)

    def callers_stream(self) -> Stream:
        return torch.cuda.current_stream(self.place)

    def adopt(self, value: Any, dtype: str | None) -> Tensor | None:
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__dlpack__"):
            return super().adopt(value, dtype)
        tensor = value.detach() if isinstance(value, torch.Tensor) else from_dlpack(value)
        if tensor.device.type != self.place.type:
            return dtypes.from_torch(tensor)
        tensor = tensor.to(self.place, _torch_dtype(dtype) if dtype else tensor.dtype).contiguous()
        name = str(tensor.dtype).removeprefix("torch.")
        row = dtypes.find("torch", name)
        memory = Memory(tensor.data_ptr(), tensor.nbytes, tensor)
        return DeviceArray(memory, row.name if row else name, tuple(tensor.shape))

    def export(self, value: Tensor, *, on_device: bool) -> Any:
        if isinstance(value, DeviceArray):
            block, dtype = value.memory.owner, value.dtype
            self._hand_over(block)
            data = block[value.memory.address - block.data_ptr() :][: value.memory.size]
        else:
            data, dtype = torch.from_numpy(dtypes.raw_bytes(value)), dtypes.name_of(value)
            data = data.to(self.place) if on_device else data
        if not data.numel():
            return data.new_empty(value.shape, dtype=_torch_dtype(dtype))
        return data.view(_torch_dtype(dtype)).reshape(value.shape)

    def release_cache(self) -> None:
        super().release_cache()
        torch.cuda.empty_cache()

    def _on(self, stream: Stream) -> Any:
        if isinstance(stream, torch.cuda.Stream):
            return torch.cuda.stream(stream)
        if stream.cuda_stream in (0, 1):  # Both name the legacy default stream.
            return torch.cuda.stream(torch.cuda.default_stream(self.place))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream, self.place))

    def _hand_over(self, block: torch.Tensor) -> None:
        """Keeps torch from recycling it while the caller's own stream may still read it."""
        block.record_stream(torch.cuda.current_stream(self.place))


_device = functools.cache(TorchDevice)


def open_device(index: int | None) -> TorchDevice | None:
    if not torch.cuda.is_available():
        return None
    return _device(torch.cuda.current_device() if index is None else index)


def _torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].torch)
