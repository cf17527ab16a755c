"""Composite operators as the steps that they are made of, so that those can be rounded too."""

import contextlib
import functools

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import helper

from trtcheck.core import HALVES, dtypes
from trtcheck.graph.arithmetic import Format, Formats
from trtcheck.graph.bodies import BODIES
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import CASTS, RANDOM, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import constant_of, nodes_of, opset_of, result_of, schema_of, spec_of, subgraphs

# ONNX has bodies for these too, but nothing in them rounds.
_ONE_STEP = (
    {"Relu", "Clip", "Range", "ThresholdedRelu", "CenterCropPad", "DepthToSpace", "SpaceToDepth"} | CASTS | RANDOM
)
_IS_WIDE = "is_wide"
_APPROXIMATED = {"Elu"}  # On TensorRT-RTX 1.6 a float16 Elu is off by up to 4 units in the last place.
_FIRST_BODIES = 18  # The opset in which most activations got theirs.


def expand(flow: Flow, formats: Formats) -> bool:
    """Replaces the half-precision composites of a widened model, and adds their steps to `formats`.

    One with no usable body stays whole. Tells whether there was any.
    """
    # All are looked up first, since the flow does not know the value that replaces a node's result.
    bodies = {node: body for node in flow.nodes if (body := _body(node, flow, formats.of(node).own))}
    builder = Builder(flow.model)
    for node, body in bodies.items():
        half = Format(formats.of(node).own, is_approximate=node.op_type in _APPROXIMATED)
        graph = body.clone()
        steps = list(nodes_of(graph))
        assert node.graph is not None
        builder.place = node.graph
        results = iter(builder.splice(graph, [value for value in node.inputs if value]))
        builder.replace(node, [next(results) if value.name else None for value in node.outputs])
        for step in steps:
            formats.nodes[str(result_of(step).name)] = Format("fp32") if step.meta.get(_IS_WIDE) else half
    if bodies:
        flow.model.graph.sort()
    return bool(bodies)


def _body(node: ir.Node, flow: Flow, precision: str) -> ir.Graph | None:
    if precision not in HALVES or result_of(node) not in flow.floats or node.op_type in _ONE_STEP or node.domain:
        return None
    opset = opset_of(flow.model)
    if node.op_type in BODIES and (text := BODIES[node.op_type](node, opset)):
        return _our_body(_alone(node, flow, "fp32"), text, opset)
    schema = schema_of(node.op_type, opset)
    if schema and (schema.has_function or schema.has_context_dependent_function):
        return _onnx_body(_alone(node, flow, precision), opset)
    return None


def _alone(node: ir.Node, flow: Flow, precision: str) -> bytes:
    """Gives a graph of this one node, from `in0`, ... to `out0`, ..., whose floats have that precision.

    It is serialized and has none of the model's names, so that the like nodes of all layers share one body.
    """
    floats = dtypes.find("precision", precision)
    assert floats
    inputs = [f"in{slot}" if value else "" for slot, value in enumerate(node.inputs)]
    outputs = [f"out{slot}" if value.name else "" for slot, value in enumerate(node.outputs)]
    call = onnx.NodeProto(op_type=node.op_type, attribute=ir.to_proto(node).attribute, input=inputs, output=outputs)
    graph = onnx.GraphProto(name="body", node=[call], output=[{"name": name} for name in outputs if name])
    for name, value in zip(inputs, node.inputs, strict=True):
        if value:
            kind = floats.onnx if value in flow.floats else value.dtype or 0
            shape = spec_of(value).shape
            graph.input.append(
                helper.make_tensor_value_info(name, kind, shape and [None if n < 0 else n for n in shape])
            )
    return bytes(graph.SerializeToString())


def _typed(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))


@functools.lru_cache
def _our_body(alone: bytes, text: str, opset: int) -> ir.Graph:
    graph = onnx.GraphProto.FromString(alone)
    steps = onnx.parser.parse_graph(f"body () => () {{ {text} }}")
    graph.ClearField("node")
    graph.node.extend(steps.node)
    return ir.from_proto(_typed(graph, opset)).graph


@functools.lru_cache
def _onnx_body(alone: bytes, opset: int) -> ir.Graph | None:
    """Gives it widened. The types of the inputs decide where it casts to float32, and those steps are marked."""
    graph = onnx.GraphProto.FromString(alone)
    (call,) = graph.node
    given = {attribute.name for attribute in call.attribute}
    if not all(value.type.tensor_type.elem_type for value in graph.input):
        return None
    schema = schema_of(call.op_type, opset)
    later = max(opset, _FIRST_BODIES)
    defaults = (entry.default_value for entry in schema.attributes.values())
    call.attribute.extend(default for default in defaults if default.name and default.name not in given)
    is_same_later = schema.has_function and schema_of(call.op_type, later).since_version == schema.since_version
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": opset}
    with contextlib.suppress(onnx.checker.ValidationError, onnx.defs.SchemaError, RuntimeError):
        typed = _typed(graph, later if is_same_later else opset)
        inlined = onnx.inliner.inline_selected_functions(typed, [("", call.op_type)], inline_schema_functions=True)
        model = ir.from_proto(onnx.shape_inference.infer_shapes(inlined))
        if [step.op_type for step in model.graph] != [call.op_type]:
            for step in model.graph:
                _for_older_opsets(step)
                step.meta[_IS_WIDE] = result_of(step).dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
                if not subgraphs(step):
                    onnx.checker.check_node(ir.to_proto(step), context)
            widen(model)
            return model.graph
    return None


def _for_older_opsets(step: ir.Node) -> None:
    if step.op_type == "CastLike" and step.inputs[1] and step.inputs[1].dtype:
        step.op_type = "Cast"
        step.attributes["to"] = ir.AttrInt64("to", step.inputs[1].dtype)
        step.resize_inputs(1)
    elif (tensor := constant_of(step.outputs[0])) is not None:
        step.attributes.clear()
        step.attributes.add(ir.AttrTensor("value", tensor))
