"""A model from protobuf, and to the tools that take it. Its weights stay behind, so no message is ever over 2 GB."""

import contextlib
import copy
import graphlib
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from trtcheck.core import LoadError, Shape, Tensors, dtypes
from trtcheck.graph.values import (
    FLOAT,
    HALF_TYPES,
    array_of,
    every_graph,
    graphs_of,
    nodes_of,
    opset_of,
    outputs_of,
    real_inputs,
)

# ONNX Runtime refuses a version after its own, even in a file that uses nothing new. All that we support know this one.
NEWEST_IR = 10
SMALL_CONSTANT = 1024
# ONNX Runtime takes these as NumPy arrays, bfloat16 once it is widened.
_FED_TYPES = (FLOAT, ir.DataType.INT8, ir.DataType.UINT8, *HALF_TYPES)
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Gives them in the order of `graphs_of`."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def deserialized(message: onnx.ModelProto) -> ir.Model:
    """Gives the model, after rewriting what ONNX Runtime takes but onnx-ir drops or refuses."""
    for graph in _graphs(message.graph):
        for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            for field in ("name", "doc_string"):
                if isinstance(text := getattr(entry, field), bytes):  # It is not UTF-8.
                    setattr(entry, field, text.decode(errors="backslashreplace"))
        # An output's declaration would replace that of the input which it hands on.
        inputs = {value.name: value for value in graph.input}
        for output in graph.output:
            output.CopyFrom(inputs.get(output.name, output))
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return ir.from_proto(message)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim > 1 else places] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _large_constants(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.initializers.values() if array_of(value).size > SMALL_CONSTANT]


def weights_of(model: ir.Model) -> list[ir.Value]:
    """Gives the large constants that a session can be fed, so that all sessions share one copy."""
    # ONNX Runtime computes this operator in another way unless its weights are constants.
    packed = {value for node in model.graph if node.op_type == "MatMulNBits" for value in node.inputs}
    return [value for value in _large_constants(model) if value.dtype in _FED_TYPES and value not in packed]


def weight_bytes(model: ir.Model) -> int:
    """Counts equal weights once, as TensorRT stores them."""
    arrays = (array_of(value) for value in weights_of(model) if value.uses())
    return sum({zlib.crc32(dtypes.raw_bytes(array).data): array.nbytes for array in arrays}.values())


def serialized(model: ir.Model, left_out: Collection[ir.Value] | None = None) -> onnx.ModelProto:
    """Gives the model with the `left_out` constants as inputs. By default those are all the large ones."""
    graph = model.graph
    inputs = dict.fromkeys(_large_constants(model) if left_out is None else left_out)
    view: Any = ir.GraphView(
        [*real_inputs(model), *inputs],
        graph.outputs,
        nodes=graph,
        initializers=[value for value in graph.initializers.values() if value not in inputs],
        opset_imports=graph.opset_imports,
        name=graph.name or "graph",
    )
    return ir.to_proto(ir.Model(view, ir_version=NEWEST_IR, functions=list(model.functions.values())))


def _rewritten(model: ir.Model, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """Gives what one of onnx's tools makes of the model, with the same weights and the same declared outputs."""
    result = ir.from_proto(tool(serialized(model)))
    graph = result.graph
    originals = model.graph.initializers
    for value in [value for value in graph.inputs if value.name in originals]:
        graph.inputs.remove(value)
        value.const_value = originals[str(value.name)].const_value
        graph.register_initializer(value)
    for value, declared in zip(graph.outputs, model.graph.outputs, strict=True):
        value.shape = declared.shape
    return result


def inlined(model: ir.Model) -> ir.Model:
    """Gives the model with the steps of its local functions in place of their calls."""
    # The inliner of onnx 1.19 crashes at a function that calls itself.
    calls = {name: map(ir.Node.op_identifier, nodes_of(function)) for name, function in model.functions.items()}
    graphlib.TopologicalSorter(calls).prepare()
    # It also ignores the defaults of a function's attributes.
    for node in (node for graph in every_graph(model) for node in graph):
        if function := model.functions.get(node.op_identifier()):
            defaults = (default for default in function.attributes.values() if default.value is not None)
            node.attributes.update(
                {default.name: default for default in defaults if default.name not in node.attributes}
            )
    return _rewritten(model, onnx.inliner.inline_local_functions)


def with_types(model: ir.Model) -> ir.Model:
    """Adds the type and the shape of each tensor, as far as ONNX can tell them. Outputs keep their declared shapes."""
    message = serialized(model)
    declared = {value: value.shape for value in model.graph.outputs}
    with contextlib.suppress(*_INFERENCE_ERRORS):
        message = onnx.shape_inference.infer_shapes(message)
        for graph, inferred in zip(graphs_of(model.graph), _graphs(message.graph), strict=True):
            values = {value.name: value for value in (*graph.inputs, *outputs_of(graph))}
            for info in (*inferred.input, *inferred.value_info, *inferred.output):
                if info.name in values:
                    ir.serde.deserialize_value_info_proto(info, values[info.name])
    for value, shape in declared.items():
        value.shape = shape
    return model


def result_bytes(message: onnx.ModelProto, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> tuple[int, int]:
    """Gives the size of the outputs with the largest tensor before them, and of all tensors, as far as it can tell."""
    model = copy.deepcopy(message)
    outputs = {value.name for value in model.graph.output}
    model.graph.ClearField("output")
    for graph in _graphs(model.graph):
        graph.ClearField("value_info")
    for value in model.graph.input:
        if value.name in shapes:
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
            )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in shape_tensors.items())
    with contextlib.suppress(*_INFERENCE_ERRORS):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    sizes = {}
    for graph in _graphs(model.graph):
        for value in (*graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            elements = math.prod(max(dim.dim_value, 1) for dim in tensor.shape.dim)
            sizes[value.name] = elements * (8 if tensor.elem_type == onnx.TensorProto.INT64 else 4)
    total = sum(sizes.values())
    return sum(sizes.pop(name, 0) for name in outputs) + max(sizes.values(), default=0), total


def at_opset(model: ir.Model, opset: int, path: Path) -> ir.Model:
    """Gives the model itself if it has that opset or a later one."""
    if not 0 < opset_of(model) < opset:
        return model
    try:
        return _rewritten(model, lambda message: onnx.version_converter.convert_version(message, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise LoadError(f"{path}: cannot be brought to opset {opset} ({error}). Export it at that opset.") from None
