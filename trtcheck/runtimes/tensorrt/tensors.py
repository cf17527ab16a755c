"""Callers' arrays as the runner takes them, with no needless copy, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtcheck.core import DTYPES, Array, Device, DeviceArray, Memory, TensorSpec, dtypes, show_shape
from trtcheck.core.errors import InputError
from trtcheck.runtimes.tensorrt.plan import Plan

Tensor = Array | DeviceArray


def convert(plan: Plan, inputs: Mapping[str, Any], *, cast: bool) -> dict[str, Tensor]:
    """Each in the input's dtype and still wherever it was, unless the host has to read it."""
    plan.signature.check_names(inputs)
    tensors = {}
    for name, spec in plan.signature.inputs.items():
        tensor = _adopted(inputs[name], spec, cast, plan.gpu)
        if spec.is_shape and tensor.shape != spec.shape:
            raise InputError(f"Input {name!r} has shape {show_shape(tensor.shape)}; the engine takes {spec}.")
        tensors[name] = to_host(tensor, plan.gpu) if spec.is_shape or name in plan.on_host else tensor
    return tensors


def _adopted(value: Any, spec: TensorSpec, cast: bool, gpu: Device) -> Tensor:
    is_ours = isinstance(value, np.ndarray | np.generic | DeviceArray)
    tensor = value if is_ours else gpu.adopt(value, spec.dtype if cast else None)
    if tensor is None:
        raise InputError(
            f"Input {spec.name!r} is a {type(value).__name__}. Pass a NumPy array, a torch tensor, "
            "or an object with __dlpack__ or __cuda_array_interface__."
        )
    if isinstance(tensor, DeviceArray):
        if tensor.dtype != spec.dtype:
            raise spec.wrong_dtype(tensor.dtype)
        return tensor
    if tensor.dtype != DTYPES[spec.dtype].numpy and not cast:
        raise spec.wrong_dtype(dtypes.name_of(np.asarray(tensor)))
    return np.asarray(tensor, DTYPES[spec.dtype].numpy)


def to_host(tensor: Tensor, gpu: Device) -> Array:
    if not isinstance(tensor, DeviceArray):
        return tensor
    array, stream = np.empty(tensor.shape, DTYPES[tensor.dtype].numpy), gpu.callers_stream()
    gpu.copy(Memory.of(array), tensor.memory, stream)
    gpu.synchronize(stream)
    return array
