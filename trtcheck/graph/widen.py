"""Rewrites that let ONNX Runtime's Python API run a graph with narrow floats, and run it as ONNX says."""

from collections.abc import Container

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.graph import model as models

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def widen(model: ModelProto) -> None:
    """Turn every float16 and bfloat16 into float32, in place."""
    for graph in models.graphs(model.graph):
        for tensor in graph.initializer:
            _widen_tensor(tensor)
        for value in (*graph.input, *graph.value_info, *graph.output):
            for kind in (value.type, value.type.sequence_type.elem_type):
                if kind.tensor_type.elem_type in models.HALF_TYPES:
                    kind.tensor_type.elem_type = TensorProto.FLOAT
        for node in graph.node:
            widen_node(node)


def widen_node(node: NodeProto) -> None:
    """Its attributes alone."""
    for attribute in node.attribute:
        if attribute.HasField("t"):
            _widen_tensor(attribute.t)
        elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in models.HALF_TYPES:
            attribute.i = TensorProto.FLOAT


def truncate_one_hot_indices(model: ModelProto, floats: Container[str]) -> None:
    """ONNX casts float indices to int64 first. ONNX Runtime 1.30 does not, and sets nothing for 1.25."""
    for graph in models.graphs(model.graph):
        places = [
            place for place, node in enumerate(graph.node) if node.op_type == "OneHot" and node.input[0] in floats
        ]
        for place in reversed(places):
            node = graph.node[place]
            whole, indices = f"{node.output[0]}~whole", f"{node.output[0]}~indices"
            given, node.input[0] = node.input[0], indices
            # And back, since it has kernels for only some mixes of types.
            graph.node.insert(place, helper.make_node("Cast", [whole], [indices], to=TensorProto.FLOAT))
            graph.node.insert(place, helper.make_node("Cast", [given], [whole], to=TensorProto.INT64))


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in models.HALF_TYPES and not (
        tensor.raw_data or tensor.int32_data
    ):  # Its values are held apart.
        tensor.data_type = TensorProto.FLOAT
    elif tensor.data_type in models.HALF_TYPES:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def expose_as_float32(model: ModelProto) -> dict[str, str]:
    """Cast bfloat16 and fp8 at the graph's edge, in place: NumPy has no name for them that ORT knows.

    Returns the new names of the inputs and outputs that got one.
    """
    foreign = (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN)
    graph, renamed = model.graph, {}
    for is_input, values in ((True, models.real_inputs(graph)), (False, list(graph.output))):
        for value in values:
            tensor = value.type.tensor_type
            if tensor.elem_type not in foreign:
                continue
            outer = renamed[value.name] = f"{value.name}~float32"
            if is_input:
                graph.node.insert(0, helper.make_node("Cast", [outer], [value.name], to=tensor.elem_type))
            else:
                graph.node.append(helper.make_node("Cast", [value.name], [outer], to=TensorProto.FLOAT))
            value.name, tensor.elem_type = outer, TensorProto.FLOAT
    return renamed
