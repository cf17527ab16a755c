"""Tensors as safetensors bytes, for every dtype of the table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from trtcheck.core import dtypes
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import RecordError

_OTHER_TYPES = {"F64": "<f8", "I16": "<i2", "U16": "<u2", "U32": "<u4", "U64": "<u8"}


def encode(tensors: Tensors) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: dtypes.dense(value) for name, value in tensors.items()})


def decode(data: bytes, source: Path) -> dict[str, Array]:
    """Goes by way of raw bytes, since safetensors' NumPy loader has no fp8."""
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise RecordError(f"{source}: this is no whole safetensors file ({error}). Restore it.") from None
    tensors = {}
    for name, entry in sorted(entries):
        row = dtypes.find("safetensors", entry["dtype"])
        dtype = row.numpy if row else _OTHER_TYPES.get(entry["dtype"])
        if dtype is None:
            raise RecordError(f"{source}: {name!r} is {entry['dtype']}. Save it as one of {dtypes.SUPPORTED}.")
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return tensors


def join(calls: Sequence[Tensors]) -> dict[str, Array]:
    """Gives the tensors of several calls, named `<call>/<tensor>`."""
    return {f"{index}/{name}": value for index, call in enumerate(calls) for name, value in call.items()}


def is_joined(tensors: Tensors) -> bool:
    return bool(tensors) and all(re.match(r"\d{1,6}/", name) for name in tensors)


def split(tensors: Tensors, count: int = 0) -> list[dict[str, Array]]:
    calls: list[dict[str, Array]] = [{} for _ in range(count)]
    for key, value in tensors.items():
        index, _, name = key.partition("/")
        calls += [{} for _ in range(int(index) + 1 - len(calls))]
        calls[int(index)][name] = value
    return calls


def copied(tensors: Tensors) -> dict[str, Array]:
    return {name: value.copy() for name, value in tensors.items()}
