"""The GPU: its memory, streams and events, and what NVML says of it."""

from trtcheck.core import LoadError
from trtcheck.runtimes.device.interface import Device


def open_gpu(index: int | None = None) -> Device:
    """On CUDA's driver alone. By default the thread's current GPU, or the first."""
    try:
        from trtcheck.runtimes.device import cuda
    except ImportError as error:
        raise LoadError(
            f"Running a plan needs cuda-bindings, which cannot be imported ({error}). Run `pip install cuda-bindings`."
        ) from None
    return cuda.open_device(index)


def open_gpu_with_torch(index: int | None = None) -> Device:
    """With torch's memory and streams, where a CUDA build of it is installed."""
    plain = open_gpu(index)
    try:
        from trtcheck.runtimes.device import with_torch
    except (ImportError, OSError):
        return plain
    return with_torch.open_device(index) or plain
