"""Composite operators as the steps that they are made of, so that those can be rounded too."""

import contextlib
import functools
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import helper

from trtcheck.core import DTYPES, dtypes
from trtcheck.core.precision import HALVES
from trtcheck.graph.arithmetic import Format, Formats
from trtcheck.graph.bodies import BODIES
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import CASTS, RANDOM, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import constant_of, opset_of, result_of, spec_of, subgraphs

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


def expand(flow: Flow, formats: Formats) -> bool:
    """Replaces the half-precision composites of a widened model, and adds their steps to `formats`.

    One with no usable body stays whole. Tells whether there was any.
    """
    builder, known = Builder(flow.model), len(formats.nodes)
    for node in flow.nodes:
        own = formats.of(node).own
        if own not in HALVES or result_of(node) not in flow.floats or node.op_type in _ONE_STEP or node.domain:
            continue
        if node.op_type not in BODIES and not _has_function(node.op_type, opset_of(flow.model)):
            continue
        body, float32 = _body(node, flow, own)
        if body is None:
            continue
        steps = list(body.all_nodes())
        builder.work_beside(node)
        results = iter(builder.splice(body, [value for value in node.inputs if value]))
        builder.replace(node, [next(results) if value.name else None for value in node.outputs])
        half = Format(own, is_approximate=node.op_type in _APPROXIMATED)
        for result in map(result_of, steps):
            formats.nodes[str(result.name)] = Format("fp32") if result in float32 else half
    flow.model.graph.sort()
    return len(formats.nodes) > known


@functools.cache
def _has_function(operator: str, opset: int) -> bool:
    schema: Any = onnx.defs.has(operator, opset) and onnx.defs.get_schema(operator, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _body(node: ir.Node, flow: Flow, precision: str) -> tuple[ir.Graph | None, set[ir.Value]]:
    """Gives a graph from the node's inputs to its outputs, and those of its tensors that stay in float32."""
    opset, call = opset_of(flow.model), ir.serde.serialize_node(node)
    call.input[:] = [name and f"in{slot}" for slot, name in enumerate(call.input)]
    call.output[:] = [name and f"out{slot}" for slot, name in enumerate(call.output)]
    if node.op_type in BODIES and (steps := BODIES[node.op_type](node, opset)):
        inputs, outputs = (", ".join(filter(None, names)) for names in (call.input, call.output))
        return ir.serde.deserialize_graph(
            onnx.parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {steps} }}")
        ), set()
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    with contextlib.suppress(onnx.checker.ValidationError, onnx.defs.SchemaError, RuntimeError, KeyError):
        schema: Any = onnx.defs.get_schema(node.op_type, opset)
        later = max(opset, _FIRST_BODIES)
        is_same_later = onnx.defs.get_schema(node.op_type, later).since_version == schema.since_version
        alone = _alone(node, call, flow, later if schema.has_function and is_same_later else opset, precision)
        inlined = onnx.inliner.inline_selected_functions(alone, [("", node.op_type)], inline_schema_functions=True)
        model = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(inlined))
        if [step.op_type for step in model.graph] != [node.op_type]:
            for step in model.graph:
                _for_older_opsets(step)
                if not subgraphs(step):
                    onnx.checker.check_node(ir.serde.serialize_node(step), context)
            wide = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
            float32 = {result_of(step) for step in model.graph if result_of(step).dtype in wide}
            widen(model)
            return model.graph, float32
    return None, set()


def _alone(node: ir.Node, call: onnx.NodeProto, flow: Flow, opset: int, precision: str) -> onnx.ModelProto:
    """Gives a model of this one node with the engine's types, which decide where its body casts to float32."""
    half, inputs = dtypes.find("precision", precision), []
    assert half
    defaults = (entry.default_value for entry in onnx.defs.get_schema(node.op_type, opset).attributes.values())
    call.attribute.extend(default for default in defaults if default.name and default.name not in node.attributes)
    for value, name in zip(node.inputs, call.input, strict=True):
        if value:
            spec = spec_of(value)
            kind = half.onnx if value in flow.floats else DTYPES[spec.dtype].onnx
            inputs.append(
                helper.make_tensor_value_info(name, kind, spec.shape and [None if n < 0 else n for n in spec.shape])
            )
    outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
    graph = helper.make_graph([call], "body", inputs, outputs)
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))


def _for_older_opsets(step: ir.Node) -> None:
    if step.op_type == "CastLike" and step.inputs[1] and step.inputs[1].dtype:
        step.op_type, step.attributes["to"] = "Cast", ir.AttrInt64("to", step.inputs[1].dtype)
        step.resize_inputs(1)
    elif (tensor := constant_of(step.outputs[0])) is not None:
        step.attributes.clear()
        step.attributes.add(ir.AttrTensor("value", tensor))
