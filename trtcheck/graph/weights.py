"""A model's large weights, held once and apart from its graph. Copies of the graph then cost next to nothing."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from trtcheck.core import Array, dtypes
from trtcheck.graph import external
from trtcheck.graph import model as models
from trtcheck.graph.definitions import defined

# ONNX Runtime takes these as NumPy arrays, bfloat16 once it is widened.
_HELD_APART = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, *models.HALF_TYPES)


@dataclass
class Weight:
    array: Array
    precision: str = ""
    """The half precision that it was widened from, if any."""
    on_gpu: Any = None
    """Its copy there, once a session has needed one."""


Weights = dict[str, Weight]
"""By the name of an initializer that has a type and a shape, but no values."""


def load(path: Path, operators: Mapping[str, str] | None = None) -> tuple[ModelProto, Weights]:
    """With its local functions inlined, and with TensorRT's operators and the user's `operators` defined."""
    model, weights = held_apart(models.read(path), path)
    return defined(model, path, operators or {}), weights


def held_apart(model: ModelProto, path: Path) -> tuple[ModelProto, Weights]:
    """Takes over a model that has just been read from `path`."""
    weights = {}
    # ONNX Runtime computes this operator in another way unless its weights are constants.
    packed = {name for node in model.graph.node if node.op_type == "MatMulNBits" for name in node.input}
    with models.loading_data(model, path) as folder:
        for tensor in model.graph.initializer:
            is_large = math.prod(tensor.dims) > models.SMALL_CONSTANT
            if is_large and tensor.data_type in _HELD_APART and tensor.name not in packed:
                # A message keeps all the memory that it has ever had, so the values pass through one of their own.
                alone = TensorProto()
                alone.CopyFrom(tensor)
                if external.is_external(alone):
                    external.load(alone, folder)
                weights[tensor.name] = Weight(numpy_helper.to_array(alone))
                tensor.CopyFrom(stub(tensor.name, weights[tensor.name].array))
        return models.completed(models.copy_of(model), folder), weights


def stub(name: str, array: Array) -> TensorProto:
    row = dtypes.of(array.dtype)
    assert row
    return TensorProto(name=name, data_type=row.onnx, dims=array.shape)


def distinct_bytes(weights: Iterable[Weight]) -> int:
    """TensorRT stores equal weights once."""
    return sum({zlib.crc32(dtypes.raw_bytes(weight.array).data): weight.array.nbytes for weight in weights}.values())


def widen(weights: Weights) -> None:
    for name, weight in weights.items():
        if (row := dtypes.of(weight.array.dtype)) and row.onnx in models.HALF_TYPES:
            weights[name] = Weight(weight.array.astype(np.float32), row.precision or "")


def embed(model: ModelProto, weights: Weights) -> None:
    """Make them constants of the model, which an optimizer can fold."""
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].array.tobytes()


def as_inputs(model: ModelProto, weights: Weights) -> Weights:
    """Make those that the model has its inputs, and give them."""
    graph = model.graph
    stubs = {tensor.name: tensor for tensor in graph.initializer if tensor.name in weights}
    inputs = [value for value in graph.input if value.name not in stubs]
    inputs += [models.declared(tensor) for tensor in stubs.values()]
    models.replace(graph.input, inputs)
    models.replace(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in stubs])
    return {name: weights[name] for name in stubs}
