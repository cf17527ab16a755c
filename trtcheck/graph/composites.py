"""Composite operators as the steps that they are made of, so that those can be rounded too."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.core import HALVES, dtypes
from trtcheck.graph import model as models
from trtcheck.graph.arithmetic import Format, Formats
from trtcheck.graph.bodies import BODIES
from trtcheck.graph.flow import CASTS, RANDOM, Flow, result_of
from trtcheck.graph.widen import widen

# ONNX has bodies for these too, but nothing in them rounds.
_ONE_STEP = {
    "Relu",
    "Clip",
    "Range",
    "ThresholdedRelu",
    "CenterCropPad",
    "DepthToSpace",
    "SpaceToDepth",
    *CASTS,
    *RANDOM,
}
_APPROXIMATED = {"Elu"}  # On TensorRT-RTX 1.6 a float16 Elu is off by up to 4 units in the last place.
_FIRST_BODIES = 18  # The opset in which most activations got theirs.


def expand(model: ModelProto, flow: Flow, formats: Formats) -> Formats:
    """Replace the half-precision composites of a widened model, in place. One with no usable body stays whole."""
    nodes, opset = dict(formats.nodes), models.opset_of(model)
    for graph in reversed(list(models.graphs(model.graph))):
        expanded: list[NodeProto] = []
        for node in graph.node:
            own = formats.of(node).own
            is_composite = own in HALVES and result_of(node) in flow.floats and node.op_type not in _ONE_STEP
            body, float32 = _body(node, flow, opset, own) if is_composite and not node.domain else (None, set())
            if body is None:
                expanded.append(node)
                continue
            names = _rename(body, node)
            for inner in models.graphs(body):
                nodes |= {
                    result_of(step): Format(own, is_approximate=node.op_type in _APPROXIMATED) for step in inner.node
                }
            nodes |= {names[name]: Format("fp32") for name in float32 if name in names}
            expanded += body.node
        models.replace(graph.node, expanded)
    return Formats(formats.default, nodes, formats.outputs)


def _body(node: NodeProto, flow: Flow, opset: int, precision: str) -> tuple[GraphProto | None, set[str]]:
    """A graph from `in0`, `in1`, ... to `out0`, ..., and those of its tensors that stay in float32."""
    if node.op_type in BODIES and (own := BODIES[node.op_type](node, opset)):
        return own, set()
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    with contextlib.suppress(onnx.checker.ValidationError, onnx.defs.SchemaError, RuntimeError, KeyError):
        version = max(opset, _FIRST_BODIES)
        schema: Any = onnx.defs.get_schema(node.op_type, opset)
        if onnx.defs.get_schema(node.op_type, version).since_version != schema.since_version:
            version = opset
        if not (schema.has_function or schema.has_context_dependent_function):
            return None, set()
        alone = _alone(node, flow, version if schema.has_function else opset, precision)
        inlined = onnx.inliner.inline_selected_functions(alone, [("", node.op_type)], inline_schema_functions=True)
        types = _types(inlined)
        if [step.op_type for step in inlined.graph.node] != [node.op_type]:
            for step in inlined.graph.node:
                _for_older_opsets(step, types)
            widen(inlined)
            for step in inlined.graph.node:
                if not models.subgraphs(step):
                    onnx.checker.check_node(step, context)
            return inlined.graph, {
                name for name, kind in types.items() if kind in (TensorProto.FLOAT, TensorProto.DOUBLE)
            }
    return None, set()


def _alone(node: NodeProto, flow: Flow, opset: int, precision: str) -> ModelProto:
    """A model of this one node with the engine's types, which decide where its body casts to float32."""
    half = dtypes.find("precision", precision)
    assert half
    call, inputs = NodeProto(), []
    call.CopyFrom(node)
    call.input[:] = [name and f"in{slot}" for slot, name in enumerate(node.input)]
    call.output[:] = [name and f"out{slot}" for slot, name in enumerate(node.output)]
    given = {entry.name for entry in node.attribute}
    defaults = (entry.default_value for entry in onnx.defs.get_schema(node.op_type, opset).attributes.values())
    call.attribute.extend(default for default in defaults if default.name and default.name not in given)
    for name, inner in zip(node.input, call.input, strict=True):
        if name:
            kind = half.onnx if name in flow.floats else dtypes.DTYPES[flow.specs[name].dtype].onnx
            shape = flow.specs[name].shape if name in flow.specs else None
            inputs.append(helper.make_tensor_value_info(inner, kind, shape and [None if n < 0 else n for n in shape]))
    outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
    graph = helper.make_graph([call], "body", inputs, outputs)
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))


def _types(model: ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}


def _for_older_opsets(step: NodeProto, types: Mapping[str, int]) -> None:
    if step.op_type == "CastLike" and types.get(step.input[1]):
        step.CopyFrom(helper.make_node("Cast", step.input[:1], step.output, to=types[step.input[1]]))
    elif step.op_type == "Constant" and any(
        entry.name.startswith(("value_float", "value_int")) for entry in step.attribute
    ):
        value = np.array(helper.get_attribute_value(step.attribute[0]))
        tensor = numpy_helper.from_array(value.astype(np.float32 if "float" in step.attribute[0].name else np.int64))
        step.CopyFrom(helper.make_node("Constant", [], step.output, value=tensor))


def _rename(body: GraphProto, node: NodeProto) -> dict[str, str]:
    """Join the body to the node's tensors, and give the rest names that no other node has."""
    names: dict[str, str] = {"": "", **{f"in{slot}": name for slot, name in enumerate(node.input)}}
    names |= {f"out{slot}": name for slot, name in enumerate(node.output) if name}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"{result_of(node)}~{name}")

    for graph in models.graphs(body):
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            value.name = renamed(value.name)
        for step in graph.node:
            step.name = ""
            step.input[:] = [renamed(name) for name in step.input]
            step.output[:] = [renamed(name) for name in step.output]
    return names
