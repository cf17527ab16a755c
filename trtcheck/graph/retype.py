"""Changing the float types of some nodes, or of a graph's inputs and outputs, for a build."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.core import DTYPES, Array, Shape
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph import cut
from trtcheck.graph import model as models
from trtcheck.graph.flow import Flow, result_of

_LARGEST_MESSAGE = 1 << 30


def name_of(node: NodeProto) -> str:
    """As `keep_float32` names it."""
    return node.name or result_of(node)


def keep_in_float32(model: ModelProto, names: Collection[str], original: ModelProto | None = None) -> None:
    """Make these nodes of a half-precision graph compute in float32, in place. What passes between them stays wide.

    Their constants come from the float32 `original`, where it has the same ones.
    """
    graph, floats = model.graph, Flow(model).floats
    halves = {name: DTYPES[dtype].onnx for name, dtype in floats.items() if dtype != "float32"}
    constants, unrounded = dict(models.constants(graph)), _constants_by_node(original) if original else {}
    wide: dict[str, str] = {}  # A float32 form of a half-precision tensor.
    kept: set[str] = set()  # The results of these nodes.
    nodes: list[NodeProto] = []

    def widened(node: NodeProto, slot: int) -> str:
        name, operand = node.input[slot], f"{result_of(node)}~operand{slot}"
        if name in constants:
            value = _best_values(constants[name], unrounded.get((node.name, slot)))
            graph.initializer.append(numpy_helper.from_array(value, operand))
        elif name not in wide:
            nodes.append(_cast(name, operand, TensorProto.FLOAT))
        return wide.get(name, operand)

    for node in graph.node:
        is_cast = node.op_type == "Cast"
        if is_cast and node.output[0] in halves and floats.get(node.input[0]) == "float32":
            wide[node.output[0]] = node.input[0]
        elif is_cast and floats.get(node.output[0]) == "float32" and node.input[0] in kept:
            node.input[0] = wide[node.input[0]]
        elif name_of(node) in names and not models.subgraphs(node):
            node.name = name_of(node)
            node.input[:] = [widened(node, slot) if name in halves else name for slot, name in enumerate(node.input)]
            models.make_attributes_float32(node, models.HALF_TYPES)
            results = [name for name in node.output if name in halves]
            kept.update(results)
            wide |= {name: f"{name}~float32" for name in results}
            node.output[:] = [wide[name] if name in results else name for name in node.output]
            nodes += [node, *(_cast(wide[name], name, halves[name]) for name in results)]
            continue
        nodes.append(node)
    models.replace(graph.node, nodes)
    _prune(model)


def with_edge_types(model: ModelProto, dtypes: Mapping[str, str]) -> None:
    """Cast these inputs and outputs, in place."""
    graph = model.graph
    for is_input, values in ((True, models.real_inputs(graph)), (False, graph.output)):
        for value in (value for value in values if value.name in dtypes):
            inner, tensor = f"{value.name}~inner", value.type.tensor_type
            _rename_in_nodes(model, value.name, inner)
            own, tensor.elem_type = tensor.elem_type, DTYPES[dtypes[value.name]].onnx
            if is_input:
                graph.node.insert(0, _cast(value.name, inner, own))
            else:
                graph.node.append(_cast(inner, value.name, tensor.elem_type))
    models.replace(graph.value_info, [value for value in graph.value_info if value.name not in dtypes])


def with_input_shape(model: ModelProto, names: Collection[str], shape: Shape) -> None:
    """Give these inputs another shape of the same size, in place. Their readers still get the old one."""
    graph = model.graph
    for value in (value for value in graph.input if value.name in names):
        inner, old = f"{value.name}~rank{len(shape)}", np.array(models.spec_of(value).shape, np.int64)
        _rename_in_nodes(model, value.name, inner)
        graph.initializer.append(numpy_helper.from_array(old, f"{inner}~shape"))
        graph.node.insert(0, helper.make_node("Reshape", [value.name, f"{inner}~shape"], [inner], name=inner))
        value.CopyFrom(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    models.replace(graph.value_info, [value for value in graph.value_info if value.name not in names])


def save(model: ModelProto, path: Path) -> None:
    """With its weights beside it, if they are too large for one file."""
    is_large = sum(len(tensor.raw_data) for _, tensor in models.constants(model.graph)) > _LARGEST_MESSAGE
    (data := path.with_name(f"{path.name}_data")).unlink(missing_ok=True)  # onnx would append to it.
    onnx.save(model, path, format="protobuf", save_as_external_data=is_large, location=data.name)


def _rename_in_nodes(model: ModelProto, old: str, new: str) -> None:
    for node in (node for scope in models.graphs(model.graph) for node in scope.node):
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def _cast(source: str, target: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)


def _constants_by_node(model: ModelProto) -> dict[tuple[str, int], TensorProto]:
    constants = dict(models.constants(model.graph))
    return {
        (name_of(node), slot): constants[name]
        for node in model.graph.node
        for slot, name in enumerate(node.input)
        if name in constants and constants[name].data_type == TensorProto.FLOAT
    }


def _best_values(rounded: TensorProto, unrounded: TensorProto | None) -> Array:
    values = np.asarray(numpy_helper.to_array(rounded), np.float32)
    if unrounded is None or unrounded.dims != rounded.dims:
        return values
    exact = np.asarray(numpy_helper.to_array(unrounded), np.float32)
    # Converters clamp what float16 cannot hold, at both ends of its range.
    first, second = (np.clip(array, -FLOAT16_MAX, FLOAT16_MAX) for array in (values, exact))
    return exact if np.allclose(first, second, rtol=2**-7, atol=2e-7) else values


def _prune(model: ModelProto) -> None:
    graph = model.graph
    nodes, read = cut.needed(model, [value.name for value in graph.output], ())
    unread = {tensor.name for tensor in graph.initializer} - read
    models.replace(graph.node, nodes)
    for entries in (graph.initializer, graph.input):
        for index in reversed([index for index, entry in enumerate(entries) if entry.name in unread]):
            del entries[index]
