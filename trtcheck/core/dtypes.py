"""The one table of tensor types, with each library's name for them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Tensors: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class DType:
    name: str
    tensorrt: str
    onnx: int
    torch: str
    """NumPy has the same name for it."""
    safetensors: str
    precision: str | None = None
    """A float has the compute precision that goes by it."""

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name in ("bfloat16", "fp8"):
            import ml_dtypes  # noqa: F401  It registers both, and is slow to import. pytest's process seldom needs it.
        return np.dtype(self.torch)

    @property
    def is_float(self) -> bool:
        return self.precision is not None

    @property
    def limits(self) -> tuple[Any, Any]:
        """Gives the lowest and the highest finite value."""
        if self.is_float:
            import ml_dtypes

            largest = float(ml_dtypes.finfo(self.numpy).max)
            return -largest, largest
        if self.name == "bool":
            return 0, 1
        info = np.iinfo(self.numpy)
        return info.min, info.max


DTYPES = {
    row.name: row
    for row in (
        DType("float32", "FLOAT", 1, "float32", "F32", "fp32"),
        DType("float16", "HALF", 10, "float16", "F16", "fp16"),
        DType("bfloat16", "BF16", 16, "bfloat16", "BF16", "bf16"),
        DType("fp8", "FP8", 17, "float8_e4m3fn", "F8_E4M3", "fp8"),
        DType("int8", "INT8", 3, "int8", "I8"),
        DType("uint8", "UINT8", 2, "uint8", "U8"),
        DType("int32", "INT32", 6, "int32", "I32"),
        DType("int64", "INT64", 7, "int64", "I64"),
        DType("bool", "BOOL", 9, "bool", "BOOL"),
    )
}
SUPPORTED = ", ".join(DTYPES)
WIDE_INTEGERS = ("int32", "int64")
"""These are the types of indices, lengths and sizes."""


def find(column: str, value: object) -> DType | None:
    """Gives the row whose `column` holds `value`."""
    return next((row for row in DTYPES.values() if getattr(row, column) == value), None)


@functools.cache
def of(dtype: np.dtype[Any]) -> DType | None:
    row = find("torch", dtype.name)
    return row if row and row.numpy == dtype else None


def name_of(array: Array) -> str:
    row = of(array.dtype)
    return row.name if row else str(array.dtype)


def is_float(array: Array) -> bool:
    row = of(array.dtype)
    return row.is_float if row else array.dtype.kind == "f"


def dense(array: Any) -> Array:
    """Gives it C-contiguous. Unlike `np.ascontiguousarray`, this leaves a scalar a scalar."""
    return np.asarray(array, order="C")


def raw_bytes(array: Array) -> Array:
    return dense(array).reshape(-1).view(np.uint8)


def as_array(value: Any) -> Array:
    return from_torch(value) if hasattr(value, "detach") else np.asarray(value)


def from_torch(tensor: Any) -> Array:
    """torch and NumPy exchange neither bfloat16 nor fp8, so those travel as integers of their size."""
    import torch

    tensor = tensor.detach().cpu()
    row = find("torch", str(tensor.dtype).removeprefix("torch."))
    if not row:
        return np.asarray(tensor)
    return np.asarray(tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))).view(row.numpy)
