"""The demo's models, written in ONNX's text syntax with random weights."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto, numpy_helper

from trtcheck.core import Array
from trtcheck.graph.retype import cast_edges, retype
from trtcheck.graph.values import is_float, names_of


def make_model(graph: str, opset: int = 17, **constants: Any) -> ModelProto:
    """`graph` starts at its list of inputs. Python floats become float32 and Python ints int64."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {graph}')
    for name, value in constants.items():
        array = np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array, name)
        )
    return model


def weights(seed: int, *shape: int, fan_in: int | None = None) -> Array:
    """Gives weights that keep activations near 1. RandomState's stream is frozen, so they never change."""
    if not fan_in and len(shape) < 2:
        fan_in = 16
    elif not fan_in:
        fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    return (np.random.RandomState(seed).standard_normal(shape) * math.sqrt(2 / fan_in)).astype(np.float32)


def in_float16(message: ModelProto) -> ModelProto:
    """Gives a copy that computes in float16, with float32 inputs and outputs."""
    model = ir.from_proto(message)
    edges = names_of(filter(is_float, (*model.graph.inputs, *model.graph.outputs)))
    retype(model, [ir.DataType.FLOAT], "float16")
    cast_edges(model, dict.fromkeys(edges, "float32"))
    return ir.to_proto(model)


def classifier(damage: float = 0.0) -> ModelProto:
    """Gives a small convolutional network. `damage` is added to the filter of one channel."""
    second = weights(2, 16, 8, 3, 3)
    second[5] += damage
    return make_model(
        """(float[batch,3,height,width] image) => (float[batch,10] logits) {
            a = Conv <pads = [1,1,1,1]> (image, first)
            b = Relu(a)
            c = Conv <pads = [1,1,1,1], strides = [2,2]> (b, second)
            d = Relu(c)
            e = GlobalAveragePool(d)
            f = Flatten(e)
            logits = Gemm(f, head, bias)
        }""",
        first=weights(1, 8, 3, 3, 3),
        second=second,
        head=weights(3, 16, 10),
        bias=weights(4, 10),
    )


def encoder() -> ModelProto:
    """Gives one layer of attention over tokens, with a mask."""
    return make_model(
        """(int64[batch,sequence] input_ids, int64[batch,sequence] attention_mask)
            => (float[batch,sequence,16] hidden) {
            x = Gather(embedding, input_ids)
            q = MatMul(x, query)
            k = MatMul(x, key)
            kt = Transpose <perm = [0,2,1]> (k)
            scores = MatMul(q, kt)
            seen = Cast <to = 1> (attention_mask)
            unseen = Sub(one, seen)
            penalty = Mul(unseen, lowest)
            row = Unsqueeze(penalty, middle)
            masked = Add(scores, row)
            attention = Softmax <axis = -1> (masked)
            mixed = MatMul(attention, x)
            summed = Add(mixed, x)
            hidden = LayerNormalization(summed, scale, shift)
        }""",
        embedding=weights(5, 100, 16, fan_in=2),
        query=weights(6, 16, 16, fan_in=128),
        key=weights(7, 16, 16, fan_in=32),
        scale=1 + weights(8, 16),
        shift=weights(9, 16),
        one=1.0,
        lowest=-1e4,
        middle=[1],
    )


def detector() -> ModelProto:
    """Gives a model that finds as many boxes as there are scores over a threshold, and sometimes none."""
    return make_model(
        """(float[anchors,8] features) => (float[found,4] boxes) {
            logits = ReduceMean <axes = [1], keepdims = 0> (features)
            over = Greater(logits, threshold)
            votes = Cast <to = 7> (over)
            count = ReduceSum <keepdims = 1> (votes)
            every = MatMul(features, regression)
            boxes = Slice(every, zero, count, zero)
        }""",
        regression=weights(10, 8, 4),
        threshold=0.3,
        zero=[0],
    )
