"""Handing a model to the tools that take protobuf. Its weights stay behind, so no message is ever over 2 GB."""

import contextlib
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from trtcheck.core import LoadError, Shape, Tensors, dtypes
from trtcheck.graph.values import HALF_TYPES, array_of, opset_of, real_inputs

# ONNX Runtime refuses a version after its own, even in a file that uses nothing new. All that we support know this one.
NEWEST_IR = 10
SMALL_CONSTANT = 1024
# ONNX Runtime takes these as NumPy arrays, bfloat16 once it is widened.
_FED_TYPES = (ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.UINT8, *HALF_TYPES)
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def _large_constants(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.initializers.values() if array_of(value).size > SMALL_CONSTANT]


def weights_of(model: ir.Model) -> list[ir.Value]:
    """Gives the large constants that a session can be fed, so that all sessions share one copy."""
    # ONNX Runtime computes this operator in another way unless its weights are constants.
    packed = {value for node in model.graph if node.op_type == "MatMulNBits" for value in node.inputs}
    return [value for value in _large_constants(model) if value.dtype in _FED_TYPES and value not in packed]


def weight_bytes(model: ir.Model) -> int:
    """Equal weights count once, as TensorRT stores them."""
    arrays = (array_of(value) for value in weights_of(model) if value.uses())
    return sum({zlib.crc32(dtypes.raw_bytes(array).data): array.nbytes for array in arrays}.values())


def serialized(model: ir.Model, left_out: Collection[ir.Value] | None = None) -> onnx.ModelProto:
    """The constants that are `left_out` become inputs. By default those are all the large ones."""
    graph, inputs = model.graph, dict.fromkeys(_large_constants(model) if left_out is None else left_out)
    view: Any = ir.GraphView(
        [*real_inputs(model), *inputs],
        graph.outputs,
        nodes=graph,
        initializers=[value for value in graph.initializers.values() if value not in inputs],
        opset_imports=graph.opset_imports,
        name=graph.name or "graph",
    )
    return ir.to_proto(ir.Model(view, ir_version=NEWEST_IR, functions=list(model.functions.values())))


def rewritten(model: ir.Model, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """Gives what one of onnx's tools makes of the model, with the same weights and the same declared outputs."""
    result = ir.from_proto(tool(serialized(model)))
    graph, originals = result.graph, model.graph.initializers
    for value in [value for value in graph.inputs if value.name in originals]:
        graph.inputs.remove(value)
        value.const_value = originals[str(value.name)].const_value
        graph.register_initializer(value)
    for value, declared in zip(graph.outputs, model.graph.outputs, strict=True):
        value.shape = declared.shape
    return result


def with_types(model: ir.Model) -> ir.Model:
    """Gives the model with the type and the shape of each tensor, as far as ONNX can tell them."""
    with contextlib.suppress(*_INFERENCE_ERRORS):
        return rewritten(model, onnx.shape_inference.infer_shapes)
    return model


def result_bytes(message: onnx.ModelProto, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> int:
    """Gives the size of the outputs and of the largest tensor before them, as far as these inputs tell."""
    model = onnx.ModelProto()
    model.CopyFrom(message)
    graph = model.graph
    graph.ClearField("value_info")
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    for value in graph.input:
        if value.name in shapes:
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
            )
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in shape_tensors.items())
    with contextlib.suppress(*_INFERENCE_ERRORS):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph

    def size(value: onnx.ValueInfoProto) -> int:
        tensor = value.type.tensor_type
        elements = math.prod(max(dim.dim_value, 1) for dim in tensor.shape.dim)
        return elements * (8 if tensor.elem_type == onnx.TensorProto.INT64 else 4)

    return sum(map(size, graph.output)) + max(map(size, graph.value_info), default=0)


def at_opset(model: ir.Model, opset: int, path: Path) -> ir.Model:
    """Gives the model itself if it has that opset or a later one."""
    if not 0 < opset_of(model) < opset:
        return model
    try:
        return rewritten(model, lambda message: onnx.version_converter.convert_version(message, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise LoadError(f"{path}: cannot be brought to opset {opset} ({error}). Export it at that opset.") from None
