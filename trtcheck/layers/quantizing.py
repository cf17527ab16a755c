"""Holding a quantized file against a float reference.

A quantizer's scale is a choice and no fault. So the reference gets the same quantizers of activations, and a floor in
which its weights are quantized. What that costs is shown, and not blamed.
"""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtcheck.core import DTYPES, Arithmetic, EnginePrecision
from trtcheck.graph import protobuf
from trtcheck.graph.arithmetic import PASSED_THROUGH
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import WEIGHTED, Flow, sources_of
from trtcheck.graph.values import Operand, array_of, attributes_of, constant_of, is_float, opset_of
from trtcheck.layers.pieces import Runnable, Standard, channel_axis, is_weight

_FP8_MAX = 448.0


def quantize_alike(standard: Standard, source: Flow, arithmetic: Arithmetic, pairs: Mapping[str, str]) -> None:
    model = protobuf.at_opset(standard.plain.model.clone(), opset_of(source.model), standard.plain.path)
    _carry_over(source, model, pairs)
    if any(node.op_type == "QuantizeLinear" for node in model.graph):
        standard.quantized = Runnable(protobuf.with_types(model), standard.plain.path)
    elif arithmetic.quantizes == "activations":  # It has operators that compute on integers.
        standard.imitated = EnginePrecision("int8", shown=Arithmetic(is_dynamic=arithmetic.is_dynamic))
    standard.coarsen = functools.partial(_coarsen, *_grid(source, arithmetic))


def _carry_over(source: Flow, model: ir.Model, pairs: Mapping[str, str]) -> None:
    """Quantizes each operand and output of the model that the source does."""
    builder = Builder(model)
    ours, theirs = (ir.convenience.create_value_mapping(graph) for graph in (model.graph, source.model.graph))

    def requantized(value: ir.Value, other: Operand) -> ir.Value:
        for link in reversed(sources_of(other, PASSED_THROUGH)):
            node = link.producer()
            if node and node.op_type == "QuantizeLinear" and link in source.data:
                value = _quantized_like(builder, value, node)
        return value

    for name, other in pairs.items():
        node, counterpart = ours[name].producer(), sources_of(theirs[other], PASSED_THROUGH)[-1].producer()
        if ours[name].is_graph_output() and is_float(ours[name]):
            builder.take_over_name(ours[name], requantized(ours[name], theirs[other]))
        if node and counterpart and node.op_type == counterpart.op_type:
            for slot, (value, operand) in enumerate(zip(node.inputs, counterpart.inputs, strict=False)):
                if value and is_float(value):
                    node.replace_input_with(slot, requantized(value, operand))
    model.graph.sort()


def _quantized_like(builder: Builder, value: ir.Value, quantizer: ir.Node) -> ir.Value:
    """The scale of the way back is the quantizer's too, so that a difference between the two shows."""
    scale, *zero = (constant_of(sources_of(operand, PASSED_THROUGH)[-1]) for operand in quantizer.inputs[1:] if operand)
    if quantizer.domain or scale is None or None in zero:
        return value
    operands = [np.asarray(scale.numpy(), np.float32), *zero]
    attributes = attributes_of(quantizer)
    layout = {name: attributes[name] for name in ("axis", "block_size") if name in attributes}
    return builder.DequantizeLinear(builder.QuantizeLinear(value, *operands, **attributes), *operands, **layout)


def _grid(source: Flow, arithmetic: Arithmetic) -> tuple[int, bool]:
    """Gives the largest code of the source's weights, or 0 for FP8, and whether each channel has its own scale."""
    if arithmetic.quantizes == "4-bit weights":
        return 7, False
    operands = (value for node in source.nodes if node.op_type in WEIGHTED for value in node.inputs[1:2])
    makers = (value.producer() for value in operands if value and value not in source.data)
    restorers = [node for node in makers if node and node.op_type == "DequantizeLinear"]
    codes, scales = ([constant_of(node.inputs[slot]) for node in restorers] for slot in (0, 1))
    by_channel = bool(scales) and all(scale is not None and scale.size > 1 for scale in scales)
    if "fp8" in arithmetic.precisions:
        return 0, by_channel
    has_7_bits = codes and all(code is not None and np.ptp(code.numpy().astype(int)) <= 128 for code in codes)
    return 63 if has_7_bits else 127, by_channel


def _coarsen(levels: int, by_channel: bool, model: ir.Model) -> None:
    """Quantizes every constant to codes up to `levels`, or with none to FP8."""
    builder = Builder(model)
    for node in list(model.graph):
        for slot, value in enumerate(node.inputs):
            if value and is_weight(value):
                weight = array_of(value)
                axes = list(range(weight.ndim))
                if by_channel and slot == 1 and node.op_type in WEIGHTED:
                    del axes[channel_axis(node)]
                step = np.abs(weight).max(tuple(axes), keepdims=True) / np.float32(levels or _FP8_MAX)
                with np.errstate(all="ignore"):
                    codes = np.round(weight / step) if levels else (weight / step).astype(DTYPES["fp8"].numpy)
                    coarse = codes.astype(np.float32) * step
                node.replace_input_with(slot, builder.constant(np.where(np.isfinite(coarse), coarse, weight)))
