"""The GPU: its memory, streams and events, and what NVML says of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtcheck.core.errors import LoadError

if TYPE_CHECKING:
    from trtcheck.devices.gpu import Gpu


def open_gpu(index: int | None) -> Gpu:
    try:
        from trtcheck.devices import gpu
    except ImportError as error:
        raise LoadError(
            f"Running a plan needs torch, which cannot be imported ({error}). Run `pip install torch`."
        ) from None
    return gpu.Gpu(index)
