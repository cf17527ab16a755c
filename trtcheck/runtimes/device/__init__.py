"""The GPU: its memory, streams and events, and what NVML says of it."""

import functools

from trtcheck.core import LoadError
from trtcheck.runtimes.device.driver import CudaError, call, cu
from trtcheck.runtimes.device.gpu import Device

_device = functools.cache(Device)


def open_gpu(index: int | None = None) -> Device:
    """Opens a GPU through CUDA's driver alone: by default the thread's current one, or else the first."""
    try:
        call(cu.cuInit, 0)
        count = call(cu.cuDeviceGetCount)
        if index is None:
            status, current = cu.cuCtxGetDevice()
            index = 0 if status else int(current)
        if 0 <= index < count:
            return _device(index)
    except ImportError as error:
        raise LoadError(
            f"Running a plan needs cuda-bindings, which cannot be imported ({error}). Run `pip install cuda-bindings`."
        ) from None
    except (CudaError, LoadError) as error:
        raise LoadError(f"No GPU is usable ({error}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.") from None
    raise LoadError(f"There is no GPU {index}. Choose from 0 to {count - 1}.")


def open_gpu_with_torch(index: int | None = None) -> Device:
    """Opens a GPU with torch's memory and streams, where a CUDA build of torch is installed."""
    plain = open_gpu(index)
    try:
        from trtcheck.runtimes.device import with_torch
    except (ImportError, OSError):
        return plain
    return with_torch.open_device(index) or plain
