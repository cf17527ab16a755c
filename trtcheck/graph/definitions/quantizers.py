"""The quantizers that Model Optimizer exports in the domain `trt`, and its FP4 weights.

ONNX Runtime has no FP4. FP8 holds each of its values, so it stands in.
"""

import functools
import math

import numpy as np
import onnx_ir as ir

from trtcheck.graph.builder import Builder, Definition
from trtcheck.graph.flow import sources_of
from trtcheck.graph.values import (
    FLOAT,
    FORMER_TYPE,
    Operand,
    attributes_of,
    change_tensors,
    forget_types,
    nodes_of,
    outputs_of,
    spec_of,
)

_FP8 = ir.DataType.FLOAT8E4M3FN
_FP4_MAX, FP8_MAX, _EXPONENT_BIAS = 6.0, 448.0, np.uint8(127)
_TINY = 1e-30


def is_standard(node: ir.Node) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def has_blocks(node: ir.Node) -> bool:
    """Tells whether it quantizes by blocks, which TensorRT takes at any opset."""
    return is_standard(node) and bool(node.attributes.get_int("block_size", 0))


def forget_code_types(model: ir.Model) -> None:
    """Drops the types of quantized tensors, which an exporter has to make up."""
    made_up = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E8M0)
    forget_types(value for value in outputs_of(nodes_of(model.graph)) if value.dtype in made_up)


def retype_narrow_constants(model: ir.Model) -> None:
    """FP4 becomes FP8, and an exponent its bytes."""

    def retyped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.FLOAT4E2M1:
            values = tensor.numpy().astype(np.float32).astype(_FP8.numpy())
            return ir.Tensor(values, metadata_props={FORMER_TYPE: tensor.dtype.name})
        return ir.Tensor(tensor.numpy().view(np.uint8)) if tensor.dtype == ir.DataType.FLOAT8E8M0 else tensor

    change_tensors(model, retyped)
    forget_types(outputs_of(node for node in nodes_of(model.graph) if node.op_type == "Constant"))


def _layout(node: ir.Node) -> dict[str, int]:
    """TensorRT's scales lie along the first axis by default, and it tells a block's size from their shape."""
    given = {name: value for name, value in attributes_of(node).items() if name in ("axis", "block_size")}
    shapes = (spec_of(value).shape for value in sources_of(node.inputs[0], {"Identity", "QuantizeLinear"}))
    data = next(filter(None, shapes), ())
    scale = spec_of(node.inputs[1]).shape or ()
    if "block_size" not in given and len(data) == len(scale) > 1 and math.prod(scale) > 1:
        for axis in range(len(data)):
            if data[axis] > scale[axis] > 0:
                given |= {"axis": axis, "block_size": data[axis] // scale[axis]}
    return {"axis": 0, **given}


def _quantize(default: int, builder: Builder, node: ir.Node) -> list[ir.Value]:
    data, scale, *zero = node.inputs
    kind = {} if any(zero) else {"output_dtype": node.attributes.get_int("output_dtype", 0) or default}
    return [builder.QuantizeLinear(data, builder.CastLike(scale, data), *zero, **_layout(node), **kind)]


def _dequantize(builder: Builder, node: ir.Node) -> list[ir.Value]:
    result = builder.DequantizeLinear(*node.inputs, **_layout(node))
    kind = node.attributes.get_int("output_dtype", 0)
    return [builder.Cast(result, to=kind) if kind else result]


class _Blocks:
    """A tensor in float32, with one axis split into blocks."""

    def __init__(self, builder: Builder, node: ir.Node, default_size: int) -> None:
        data = node.inputs[0]
        self._builder = builder
        self._shape = builder.Shape(data)
        axis = node.attributes.get_int("axis", -1)
        size = node.attributes.get_int("block_size", default_size)
        after = [] if axis == -1 else [builder.Shape(data, start=axis + 1)]
        count = builder.Div(builder.size(data, axis), [size])
        self.values = builder.reshaped(builder.Cast(data, to=FLOAT), builder.Shape(data, end=axis), count, size, *after)
        self._within = [axis if axis < 0 else axis + 1]
        self.peaks = builder.ReduceMax(builder.Abs(self.values), self._within, keepdims=0)

    def divided(self, scales: ir.Value) -> ir.Value:
        builder = self._builder
        scaled = builder.Div(self.values, builder.Unsqueeze(builder.Max(scales, _TINY), self._within))
        return builder.Reshape(scaled, self._shape, allowzero=1)


def _as_fp8(builder: Builder, values: ir.Value) -> ir.Value:
    return builder.QuantizeLinear(values, 1.0, output_dtype=_FP8)


def _to_fp4(builder: Builder, blocks: _Blocks, overall: ir.Value) -> list[ir.Value]:
    """Each block has a scale in FP8, which `overall` scales in turn."""
    scales = _as_fp8(builder, builder.Div(blocks.peaks, builder.Mul(overall, _FP4_MAX)))
    rest = blocks.divided(builder.DequantizeLinear(scales, overall))
    parts = []
    # FP4 goes in steps of 0.5 up to 2, of 1 up to 4, and of 2 up to 6. As quantizers, the judge knows these roundings.
    for step in map(np.float32, (0.5, 1, 2)):
        part = builder.Clip(rest, -2.0, 2.0)
        rest = builder.Sub(rest, part)
        parts.append(builder.DequantizeLinear(builder.QuantizeLinear(part, step, np.int8(0)), step))
    return [_as_fp8(builder, builder.Sum(*parts)), scales]


def _fp4_dynamic_quantize(builder: Builder, node: ir.Node) -> list[ir.Value]:
    return _to_fp4(builder, _Blocks(builder, node, 16), builder.Cast(node.inputs[1], to=FLOAT))


def _fp4_round_trip(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """It marks a weight that the exporter's next step packs."""
    blocks = _Blocks(builder, node, 16)
    overall = builder.Max(builder.Div(builder.ReduceMax(blocks.peaks, keepdims=0), _FP4_MAX * FP8_MAX), _TINY)
    codes, scales = _to_fp4(builder, blocks, overall)
    size = node.attributes.get_int("block_size", 16)
    values = builder.DequantizeLinear(codes, builder.DequantizeLinear(scales, overall), axis=-1, block_size=size)
    return [builder.CastLike(values, node.inputs[0])]


def _powers_of_two(builder: Builder, exponents: Operand) -> ir.Value:
    return builder.Pow(2.0, builder.DequantizeLinear(exponents, np.float32(1), _EXPONENT_BIAS))


def _mxfp8_dynamic_quantize(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """A block's scale is the least power of two that makes it fit, as a biased exponent."""
    blocks = _Blocks(builder, node, 32)
    needed = builder.Div(builder.Log(builder.Div(builder.Max(blocks.peaks, _TINY), FP8_MAX)), math.log(2))
    exponents = builder.QuantizeLinear(builder.Add(needed, 0.4999), 1.0, _EXPONENT_BIAS)
    return [_as_fp8(builder, blocks.divided(_powers_of_two(builder, exponents))), exponents]


def _mxfp8_dequantize(builder: Builder, node: ir.Node) -> list[ir.Value]:
    layout = {"axis": node.attributes.get_int("axis", -1), "block_size": node.attributes.get_int("block_size", 32)}
    values = builder.DequantizeLinear(node.inputs[0], _powers_of_two(builder, node.inputs[1]), **layout)
    return [builder.Cast(values, to=node.attributes.get_int("output_dtype", FLOAT))]


DEFINITIONS: dict[str, Definition] = {
    "QuantizeLinear": functools.partial(_quantize, ir.DataType.INT8),
    "TRT_FP8QuantizeLinear": functools.partial(_quantize, _FP8),
    "TRT_INT4QuantizeLinear": functools.partial(_quantize, ir.DataType.INT4),
    **dict.fromkeys(("DequantizeLinear", "TRT_FP8DequantizeLinear", "TRT_INT4DequantizeLinear"), _dequantize),
    "TRT_FP4DynamicQuantize": _fp4_dynamic_quantize,
    "TRT_FP4QDQ": _fp4_round_trip,
    "TRT_MXFP8DynamicQuantize": _mxfp8_dynamic_quantize,
    "TRT_MXFP8DequantizeLinear": _mxfp8_dequantize,
}
