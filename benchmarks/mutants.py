"""Mechanical changes to an ONNX model, and their size, measured with ONNX Runtime and NumPy alone."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
PRODUCTS = ["Conv", "MatMul", "Gemm"]


def _constants(model):
    inline = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    return {**{tensor.name: tensor for tensor in model.graph.initializer}, **inline}


def _insert(model, before, *nodes):
    place = list(model.graph.node).index(before)
    for node in reversed(nodes):
        model.graph.node.insert(place, node)


def _pick(rng, options):
    return options[rng.integers(len(options))] if options else None


def _weight(model, rng):
    """One tensor is scaled, gets noise or loses a row. The strength is 1% to 100%."""
    tensors = [
        tensor for tensor in _constants(model).values() if tensor.data_type in _FLOATS and np.prod(tensor.dims) > 8
    ]
    tensor, how, strength = _pick(rng, tensors), _pick(rng, ["scaled", "noisy", "row lost"]), 10 ** rng.uniform(-2, 0)
    old = numpy_helper.to_array(tensor)
    new = old.astype(np.float32)
    if how == "scaled":
        new *= 1 + strength
    elif how == "noisy":
        new += strength * new.std() * rng.standard_normal(new.shape)
    else:
        new[rng.integers(len(new))] = 0
    tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))
    return f"{tensor.name} {how}"


def _residual(model, rng):
    """One side of a sum of two results is left out, or counts a tenth less."""
    constants, types = _constants(model), _types(model)
    sums = [node for node in model.graph.node if node.op_type == "Add" and not set(node.input) & set(constants)]
    if not (node := _pick(rng, [node for node in sums if types.get(node.output[0]) in _FLOATS])):
        return None
    slot, factor = int(rng.integers(2)), _pick(rng, [0.0, 0.9])
    model.graph.initializer.append(helper.make_tensor("mutant_factor", types[node.output[0]], [], [factor]))
    _insert(model, node, helper.make_node("Mul", [node.input[slot], "mutant_factor"], ["mutant"]))
    node.input[slot] = "mutant"
    return f"operand {slot} of {node.output[0]} times {factor}"


def _mask(model, rng):
    if "attention_mask" not in [value.name for value in model.graph.input]:
        return None
    for node in model.graph.node:
        node.input[:] = ["mutant" if name == "attention_mask" else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.array(1), "mutant_one"))
    model.graph.node.insert(0, helper.make_node("Max", ["attention_mask", "mutant_one"], ["mutant"]))
    return "ignored"


def _index(model, rng):
    """A table is read one row off, or two channels trade places."""
    constants = _constants(model)
    tables = [node.input[0] for node in model.graph.node if node.op_type == "Gather"]
    tables = [name for name in tables if name in constants and constants[name].data_type in _FLOATS]
    kernels = [name for name, tensor in constants.items() if tensor.data_type in _FLOATS and len(tensor.dims) > 1]
    name = _pick(rng, tables or kernels)
    old = numpy_helper.to_array(constants[name])
    axis, order = int(np.argmax(np.array(old.shape) > 1)), np.arange(max(next((n for n in old.shape if n > 1), 1), 1))
    order = np.roll(order, 1) if tables else np.concatenate([order[1::-1], order[2:]])
    constants[name].CopyFrom(numpy_helper.from_array(old.take(order, axis), constants[name].name))
    return f"{name} {'one row off' if tables else 'with two rows swapped'}"


_ATTRIBUTES = {
    "epsilon": lambda value: 1e-2 if value < 1e-3 else value * 10,
    "pads": lambda value: [value[0] + 1, *value[1 : len(value) // 2], value[len(value) // 2] - 1, *value[len(value) // 2 + 1 :]],
    "alpha": lambda value: value * 1.2,
    "linear_before_reset": lambda value: 1 - value,
    "coordinate_transformation_mode": lambda value: "asymmetric" if value == b"half_pixel" else "half_pixel",
    "axis": lambda value: -2,
}  # fmt: skip


def _attribute(model, rng):
    entries = [
        (node, entry)
        for node in model.graph.node
        for entry in node.attribute
        if entry.name in _ATTRIBUTES and (entry.name != "axis" or node.op_type == "Softmax")
        if entry.name != "pads" or all(entry.ints)
    ]
    if not entries:
        return None
    node, entry = _pick(rng, entries)
    entry.CopyFrom(helper.make_attribute(entry.name, _ATTRIBUTES[entry.name](helper.get_attribute_value(entry))))
    return f"{entry.name} of {node.output[0]}"


def _types(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}


KINDS = {"weight": _weight, "residual": _residual, "mask": _mask, "index": _index, "attribute": _attribute}


def mutate(model, kind, seed):
    """A changed copy and what was changed, or None if the model has nothing of that kind."""
    mutant = onnx.ModelProto()
    mutant.CopyFrom(model)
    what = KINDS[kind](mutant, np.random.default_rng(seed))
    return (mutant, what) if what else None


def with_half_products(model, half=onnx.TensorProto.FLOAT16):
    """An honest conversion, in place: each product is of this type, and all else stays float32."""
    for node in [node for node in model.graph.node if node.op_type in PRODUCTS]:
        product = onnx.NodeProto.FromString(node.SerializeToString())
        (result,), product.input[:] = node.output, [f"{node.output[0]}_{slot}" for slot in range(len(node.input))]
        product.output[0] = f"{result}_half"
        casts = (helper.make_node("Cast", [a], [b], to=half) for a, b in zip(node.input, product.input, strict=True))
        _insert(model, node, *casts, product)
        node.CopyFrom(helper.make_node("Cast", product.output, [result], to=_FLOATS[0]))
    del model.graph.value_info[:]
    return model


def outputs_of(model, inputs):
    """None if it does not run. The CPU provider computes most of a float16 graph in float32."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return session.run(None, inputs)
    except Exception:  # ONNX Runtime's exceptions have no common base.
        return None


def size_of(changed, original, *, in_any_order):
    """The largest relative L2 change of a float output. A detector's values are sorted, since ties reorder its rows."""
    sizes = [0.0]
    for got, wanted in zip(changed, original, strict=True):
        if wanted.dtype.kind == "f":
            got, wanted = (np.sort(array, 1) if in_any_order else array for array in (got, wanted))
            error = np.linalg.norm(got.astype(float) - wanted.astype(float)) / np.linalg.norm(wanted.astype(float))
            sizes.append(float(np.nan_to_num(error, nan=np.inf)))
    return max(sizes)
