"""Rewrites that let ONNX Runtime's Python API run a graph with narrow floats, and run it as ONNX says."""

from collections.abc import Container

from onnx import ModelProto, TensorProto, helper

from trtcheck.graph import model as models


def widen(model: ModelProto) -> None:
    """Turn every float16 and bfloat16 into float32, in place."""
    models.make_float32(model, models.HALF_TYPES)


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
