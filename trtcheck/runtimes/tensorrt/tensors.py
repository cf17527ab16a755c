"""Callers' arrays to torch tensors and back, for every dtype and without needless copies."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from trtcheck.core import DTYPES, Array, TensorSpec, dtypes
from trtcheck.core.errors import InputError

# torch and NumPy exchange neither bfloat16 nor fp8, so those travel as integers of their size.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch)
    return dtype


def to_torch(value: Any, spec: TensorSpec, cast: bool, gpu: Any) -> torch.Tensor:
    """`value` as a tensor of the input's dtype, still wherever it was."""
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(np.asarray(value), spec, cast)
    if isinstance(value, torch.Tensor):
        tensor = value.detach()
    elif hasattr(value, "__dlpack__"):
        tensor = from_dlpack(value)
    elif hasattr(value, "__cuda_array_interface__"):
        # torch ignores the stream on which the producer says its data becomes ready.
        if producer := value.__cuda_array_interface__.get("stream"):
            gpu.current_stream().wait_stream(gpu.as_stream(producer))
        tensor = torch.as_tensor(value)
    else:
        raise InputError(
            f"Input {spec.name!r} is a {type(value).__name__}. Pass a NumPy array, a torch tensor, "
            "or an object with __dlpack__ or __cuda_array_interface__."
        )
    wanted = torch_dtype(spec.dtype)
    if tensor.dtype != wanted and not cast:
        raise spec.wrong_dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.to(wanted)


def _from_numpy(array: Array, spec: TensorSpec, cast: bool) -> torch.Tensor:
    wanted = DTYPES[spec.dtype].numpy
    if array.dtype != wanted:
        if not cast:
            raise spec.wrong_dtype(dtypes.name_of(array))
        array = array.astype(wanted)
    if array.size == 0:
        return torch.empty(array.shape, dtype=torch_dtype(spec.dtype))
    data = dtypes.raw_bytes(array)
    if not data.flags.writeable or data.strides != (1,):  # torch takes neither.
        data = data.copy()
    return torch.from_numpy(data).view(torch_dtype(spec.dtype)).reshape(array.shape)


def to_numpy(tensor: torch.Tensor, dtype: str) -> Array:
    array: Array = tensor.view(BITS[tensor.element_size()]).cpu().numpy()
    return array.view(DTYPES[dtype].numpy)
