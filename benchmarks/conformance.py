"""ONNX's own conformance models, with their settings baked in, as float32 and as float16."""

import contextlib
import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

# Inputs that a real model holds as constants, although they have the type of its data.
_SETTINGS = {
    "min",
    "max",
    "constant_value",
    "W",
    "R",
    "P",
    "w",
    "scale",
    "Scale",
    "bias",
    "slope",
    "input_mean",
    "input_var",
}
_SETTINGS |= {"size", "start", "limit", "delta", "weight", "window", "cos_cache", "sin_cache"}
_WITH_BIAS = ("Conv", "Deform", "RNN", "GRU", "LSTM", "Batch", "Instance", "Layer")
_EDGE_TYPES = {1, 2, 3, 6, 7, 9, 10, 11}  # Those that an engine takes, and double.
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_WIDELY_KNOWN_OPSET = 22


def models():
    """Each distinct one by name. A model that spells out another one's function body is left out."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    found = {}
    for case in cases:
        edges = [value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output)]
        if "_expanded" in case.name or case.model.graph.node[0].domain or not set(edges) <= _EDGE_TYPES:
            continue
        baked = _baked(case.model, case.data_sets[0][0])
        for name, kind in (("fp32", TensorProto.FLOAT), ("fp16", TensorProto.FLOAT16)):
            if baked.graph.input and (model := _retyped(baked, kind)):
                found.setdefault(model.SerializeToString(), (f"{case.name.removeprefix('test_')}-{name}", model))
    return dict(found.values())


def _formal(node, opset, name):
    """The schema, and the parameter that this tensor is passed as."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    return schema, schema.inputs[min(list(node.input).index(name), len(schema.inputs) - 1)]


def _baked(original, values):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph, opset = model.graph, model.opset_import[0].version
    graph.name, model.ir_version, node = "operator", min(model.ir_version, 10), graph.node[-1]
    if node.op_type == "LayerNormalization":  # Its statistics are for training, and TensorRT gives none.
        del node.output[1:], graph.output[1:]
    for value, array in zip(list(graph.input), values, strict=True):
        if value.name not in node.input:
            continue
        schema, formal = _formal(node, opset, value.name)
        is_data = formal.type_str in (schema.inputs[0].type_str, schema.outputs[0].type_str) or node.op_type == "Pow"
        is_weight = formal.name in _SETTINGS or (formal.name == "B" and node.op_type.startswith(_WITH_BIAS))
        if is_weight or not is_data or node.op_type == "ConstantOfShape":
            graph.input.remove(value)
            array = numpy_helper.to_array(array) if isinstance(array, TensorProto) else np.asarray(array)
            graph.initializer.append(numpy_helper.from_array(array, value.name))
    return model


def _retyped(baked, kind):
    """None if the operator takes no such type. Most of the later opsets only add types, so an earlier one is tried."""
    model = onnx.ModelProto()
    model.CopyFrom(baked)
    graph, opset = model.graph, model.opset_import[0].version
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _FLOATS:
            value.type.tensor_type.elem_type = kind
    for tensor in graph.initializer:
        if tensor.data_type in _FLOATS and _formal(graph.node[-1], opset, tensor.name)[1].type_str != "tensor(float)":
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for model.opset_import[0].version in range(min(opset, _WIDELY_KNOWN_OPSET), opset + 1):
        with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(model, full_check=True)
            return model
    return None
