"""The quantizers that Model Optimizer exports in the domain `trt`, and its FP4 weights.

ONNX Runtime has no FP4. FP8 holds each of its values, so it stands in.
"""

import functools
import math

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from trtcheck.graph import model as models
from trtcheck.graph.definitions.builder import Builder, Definition, attributes_of

_FLOAT, _FP8 = TensorProto.FLOAT, TensorProto.FLOAT8E4M3FN
_FP4_MAX, _FP8_MAX, _EXPONENT_BIAS = 6.0, 448.0, np.uint8(127)
_TINY = 1e-30


def is_standard(node: NodeProto) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def has_blocks(node: NodeProto) -> bool:
    """TensorRT takes them at any opset."""
    return is_standard(node) and bool(models.attribute(node, "block_size", 0))


def is_code(value: ValueInfoProto) -> bool:
    narrow = (TensorProto.UINT8, TensorProto.INT8, TensorProto.FLOAT4E2M1, TensorProto.FLOAT8E8M0)
    return value.type.tensor_type.elem_type in narrow


def retype_narrow_constants(model: ModelProto) -> None:
    """FP4 becomes FP8, and an exponent its bytes."""
    retyped = set()
    for name, tensor in models.constants(model.graph):
        if tensor.data_type == TensorProto.FLOAT4E2M1:
            tensor.CopyFrom(
                numpy_helper.from_array(
                    numpy_helper.to_array(tensor).astype(np.float32).astype(ml_dtypes.float8_e4m3fn), tensor.name
                )
            )
            tensor.doc_string = models.FOUR_BITS
            retyped.add(name)
        elif tensor.data_type == TensorProto.FLOAT8E8M0:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).view(np.uint8), tensor.name))
            retyped.add(name)
    for graph in models.graphs(model.graph) if retyped else ():
        for values in (graph.input, graph.value_info):
            models.replace(values, [value for value in values if value.name not in retyped])


def _layout(builder: Builder, node: NodeProto) -> dict[str, int]:
    """TensorRT's scales lie along the first axis by default, and it tells a block's size from their shape."""
    given = {name: value for name, value in attributes_of(node).items() if name in ("axis", "block_size")}
    data, scale = (builder.specs[name].shape or () if name in builder.specs else () for name in node.input[:2])
    if "block_size" not in given and len(data) == len(scale) > 1 and math.prod(scale) > 1:
        for axis in (axis for axis in range(len(data)) if data[axis] > scale[axis] > 0):
            given |= {"axis": axis, "block_size": data[axis] // scale[axis]}
    return {"axis": 0, **given}


def _quantize(default: int, builder: Builder, node: NodeProto) -> list[str]:
    data, scale, *zero = node.input
    if data in builder.specs:  # For the shape alone, which tells the node after it the size of a block.
        builder.specs.setdefault(node.output[0], builder.specs[data])
    kind = {} if any(zero) else {"output_dtype": models.attribute(node, "output_dtype", 0) or default}
    return [builder.QuantizeLinear(data, builder.CastLike(scale, data), *zero, **_layout(builder, node), **kind)]


def _dequantize(builder: Builder, node: NodeProto) -> list[str]:
    result = builder.DequantizeLinear(*node.input, **_layout(builder, node))
    kind = models.attribute(node, "output_dtype", 0)
    return [builder.Cast(result, to=kind) if kind else result]


class _Blocks:
    """A tensor in float32, with one axis split into blocks."""

    def __init__(self, builder: Builder, node: NodeProto, default_size: int) -> None:
        self._builder, self._shape = builder, builder.Shape(data := node.input[0])
        axis, size = models.attribute(node, "axis", -1), models.attribute(node, "block_size", default_size)
        after = [] if axis == -1 else [builder.Shape(data, start=axis + 1)]
        count = builder.Div(builder.size(data, axis), [size])
        self.values = builder.reshaped(
            builder.Cast(data, to=_FLOAT), builder.Shape(data, end=axis), count, size, *after
        )
        self._within = [axis if axis < 0 else axis + 1]
        self.peaks = builder.ReduceMax(builder.Abs(self.values), self._within, keepdims=0)

    def divided(self, scales: str) -> str:
        builder = self._builder
        scaled = builder.Div(self.values, builder.Unsqueeze(builder.Max(scales, _TINY), self._within))
        return builder.Reshape(scaled, self._shape, allowzero=1)


def _as_fp8(builder: Builder, values: str) -> str:
    return builder.QuantizeLinear(values, 1.0, output_dtype=_FP8)


def _to_fp4(builder: Builder, blocks: _Blocks, overall: str) -> list[str]:
    """Each block has a scale in FP8, which `overall` scales in turn."""
    scales = _as_fp8(builder, builder.Div(blocks.peaks, builder.Mul(overall, _FP4_MAX)))
    rest, parts = blocks.divided(builder.DequantizeLinear(scales, overall)), []
    # FP4 goes in steps of 0.5 up to 2, of 1 up to 4, and of 2 up to 6. As quantizers, the judge knows these roundings.
    for step in map(np.float32, (0.5, 1, 2)):
        part = builder.Clip(rest, -2.0, 2.0)
        rest = builder.Sub(rest, part)
        parts.append(builder.DequantizeLinear(builder.QuantizeLinear(part, step, np.int8(0)), step))
    return [_as_fp8(builder, builder.Sum(*parts)), scales]


def _fp4_dynamic_quantize(builder: Builder, node: NodeProto) -> list[str]:
    return _to_fp4(builder, _Blocks(builder, node, 16), builder.Cast(node.input[1], to=_FLOAT))


def _fp4_round_trip(builder: Builder, node: NodeProto) -> list[str]:
    """It marks a weight that the exporter's next step packs."""
    blocks = _Blocks(builder, node, 16)
    overall = builder.Max(builder.Div(builder.ReduceMax(blocks.peaks, keepdims=0), _FP4_MAX * _FP8_MAX), _TINY)
    codes, scales = _to_fp4(builder, blocks, overall)
    size = models.attribute(node, "block_size", 16)
    values = builder.DequantizeLinear(codes, builder.DequantizeLinear(scales, overall), axis=-1, block_size=size)
    return [builder.CastLike(values, node.input[0])]


def _powers_of_two(builder: Builder, exponents: str) -> str:
    return builder.Pow(2.0, builder.DequantizeLinear(exponents, np.float32(1), _EXPONENT_BIAS))


def _mxfp8_dynamic_quantize(builder: Builder, node: NodeProto) -> list[str]:
    """A block's scale is the least power of two that makes it fit, as a biased exponent."""
    blocks = _Blocks(builder, node, 32)
    needed = builder.Div(builder.Log(builder.Div(builder.Max(blocks.peaks, _TINY), _FP8_MAX)), math.log(2))
    exponents = builder.QuantizeLinear(builder.Add(needed, 0.4999), 1.0, _EXPONENT_BIAS)
    return [_as_fp8(builder, blocks.divided(_powers_of_two(builder, exponents))), exponents]


def _mxfp8_dequantize(builder: Builder, node: NodeProto) -> list[str]:
    layout = {"axis": models.attribute(node, "axis", -1), "block_size": models.attribute(node, "block_size", 32)}
    values = builder.DequantizeLinear(node.input[0], _powers_of_two(builder, node.input[1]), **layout)
    return [builder.Cast(values, to=models.attribute(node, "output_dtype", _FLOAT))]


DEFINITIONS: dict[str, Definition] = {
    "QuantizeLinear": functools.partial(_quantize, TensorProto.INT8),
    "TRT_FP8QuantizeLinear": functools.partial(_quantize, _FP8),
    "TRT_INT4QuantizeLinear": functools.partial(_quantize, TensorProto.INT4),
    **dict.fromkeys(("DequantizeLinear", "TRT_FP8DequantizeLinear", "TRT_INT4DequantizeLinear"), _dequantize),
    "TRT_FP4DynamicQuantize": _fp4_dynamic_quantize,
    "TRT_FP4QDQ": _fp4_round_trip,
    "TRT_MXFP8DynamicQuantize": _mxfp8_dynamic_quantize,
    "TRT_MXFP8DequantizeLinear": _mxfp8_dequantize,
}
