"""A copy of a graph that rounds its weights and results as an engine of lower precision would.

The *plain* copy rounds once. The *probe* copy instead adds each rounding error again, multiplied by
a pseudo-random factor that its inputs GAIN and SALT control. Values that the precision holds
exactly, such as the ones and zeros of a mask, stay exact in both.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.core.precision import ROUNDOFF
from trtcheck.graph import model as models
from trtcheck.graph.flow import COMPARISONS, MOVES, SIZE_SLOTS, Flow
from trtcheck.graph.outputs import QUANTIZERS, SELECTIONS

GAIN, SALT, CEILING = "~gain", "~salt", "~ceiling"
FLOAT16_MAX = 65504.0
# Their results are as exact as their inputs.
_EXACT = MOVES | {"Concat", "Relu", "MaxPool", "Neg", "Abs", "Where", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"}
# Inputs that are settings of an operator, which no engine holds in its compute precision.
_SETTINGS = {
    **{operator: SIZE_SLOTS[operator] for operator in ("Resize", "Upsample", "Range", "OneHot")},
    "NonMaxSuppression": (2, 3, 4), "QuantizeLinear": (1, 2), "DequantizeLinear": (1, 2), "Pow": (1,),
    "Shape": (0,), "Size": (0,),
}  # fmt: skip
# The type of their result is not that of their first input.
_NOT_LIKE_INPUT = {"Shape", "Size", "Cast", "CastLike", "IsNaN", "IsInf", "If", "Loop", "Scan", "NonZero"}
_NOT_LIKE_INPUT |= QUANTIZERS | (set(SELECTIONS) - {"TopK"}) | COMPARISONS
# One scale for a whole tensor is the coarsest that engines quantize, so their error is about this floor and
# not several times it. Counting a third of it makes the tolerance twice the imitation's error.
_QUANTIZATION_SHARE = 1 / 3
# An unknown calibration may have clipped an activation: the imitation keeps this share of its peak.
_CALIBRATED = 0.8
_MULTIPLIES = ("Conv", "ConvTranspose", "MatMul", "Gemm")


@dataclass(frozen=True)
class Rounding:
    floats: str
    """fp32, tf32, fp16 or bf16."""
    quantize: str | None = None
    """int8 or fp8, to imitate an engine that is quantized although this graph is not."""
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The values that a quantized tensor can hold, where its calibration is known."""


def rounded(model: ModelProto, flow: Flow, rounding: Rounding, probe: bool) -> ModelProto:
    """Rewrite the widened `model` in place. Its outputs keep their order, not their names."""
    _Rewriter(flow, rounding, probe).rewrite(model.graph)
    return model


def calibrated_ranges(flow: Flow) -> dict[str, tuple[float, float]]:
    """The range of each tensor that a Q/DQ graph quantizes with one scale."""
    ranges = {}
    codes = {"int8": (-128, 127), "uint8": (0, 255), "fp8": (-448, 448)}
    for node in flow.nodes:
        spec = flow.specs.get(node.output[0]) if node.op_type == "QuantizeLinear" else None
        if spec and spec.dtype in codes and (scale := flow.scalar(node.input[1])):
            zero = (flow.scalar(node.input[2]) if len(node.input) > 2 else 0) or 0
            low, high = codes[spec.dtype]
            # A quantizer leaves the tensor's old name on one side of the pair or the other.
            for name in (node.input[0], *(reader.output[0] for reader, _ in flow.readers[node.output[0]])):
                ranges[name] = ((low - zero) * scale, (high - zero) * scale)
    return ranges


class _Rewriter:
    def __init__(self, flow: Flow, rounding: Rounding, probe: bool) -> None:
        self._flow, self._rounding, self._probe = flow, rounding, probe
        self._numbers = itertools.count()
        self._constants: dict[float, TensorProto] = {}
        self._nodes: list[NodeProto] = []
        self._floats = self._float_tensors()
        # Sizes and indices that are worked out in floats from shapes have to stay exact.
        sinks = [name for node in flow.nodes for slot, name in enumerate(node.input) if self._is_structural(node, slot)]
        self._structural = flow.upstream(name for name in sinks if name not in flow.data)

    def rewrite(self, graph: GraphProto) -> None:
        self._rewrite(graph, {})
        graph.initializer.extend(self._constants.values())
        if self._probe:
            graph.input.extend(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in (GAIN, SALT, CEILING)
            )

    def _float_tensors(self) -> set[str]:
        specs = self._flow.specs
        floats = {name for name, spec in specs.items() if spec.dtype in ("float32", "float16", "bfloat16")}
        # ONNX infers no types at or after an operator of another domain.
        for node in self._flow.nodes:
            unknown = node.output and node.output[0] not in specs
            if (
                unknown
                and node.op_type not in _NOT_LIKE_INPUT
                and "Sequence" not in node.op_type
                and floats & set(node.input[:1])
            ):
                floats.add(node.output[0])
        return floats

    def _is_structural(self, node: NodeProto, slot: int) -> bool:
        if node.op_type == "Cast":
            return node.output[0] not in self._floats
        return slot in SIZE_SLOTS.get(node.op_type, ())

    def _rewrite(self, graph: GraphProto, outer: Mapping[str, str]) -> None:
        enclosing, self._nodes = self._nodes, []
        ready = dict(outer)
        for node in graph.node:
            self._rewrite_node(node, ready)
        for value in graph.output:
            if value.name in self._floats:
                value.name = self._emit("Identity", self._uncalibrated(value.name, self._operand(value.name, ready)))
        del graph.node[:]
        graph.node.extend(self._nodes)
        self._nodes = enclosing

    def _rewrite_node(self, original: NodeProto, ready: dict[str, str]) -> None:
        """`ready` has the rounded tensors that this scope can read, by their old names."""
        node = NodeProto()
        node.CopyFrom(original)
        exact = node.op_type == "Constant" or bool(self._structural & set(node.output))
        # Rounding the rows that were looked up is the same as rounding the whole table.
        looks_up = node.op_type == "Gather" and node.input[0] in self._flow.constants
        for slot, name in enumerate(original.input):
            if name in self._floats and not (exact or looks_up or slot in _SETTINGS.get(node.op_type, ())):
                node.input[slot] = self._prepare(original, slot, self._operand(name, ready))
        for body in models.subgraphs(node):
            self._rewrite(body, ready)
        self._nodes.append(node)
        for name in node.output:
            if not exact and not looks_up and name in self._floats:
                is_exact = node.op_type in _EXACT or models.subgraphs(node)
                ready[name] = self._stored(name, bool(is_exact))

    def _operand(self, name: str, ready: dict[str, str]) -> str:
        """Inputs and weights are rounded when first needed, results as they are made."""
        if name not in ready:
            ready[name] = self._stored(name)
        return ready[name]

    def _stored(self, name: str, is_exact: bool = False) -> str:
        """The tensor as the engine holds it."""
        if self._rounding.quantize and name in self._rounding.ranges:
            return self._quantize(name, self._rounding.ranges[name])
        return name if is_exact else self._round(name, saturate=name not in self._flow.data)

    def _uncalibrated(self, name: str, value: str) -> str:
        """Quantize a tensor whose calibration is not known. An activation's may have left out its peaks."""
        if not self._rounding.quantize or name in self._rounding.ranges:
            return value
        return self._quantize(value, None, may_clip=name in self._flow.data and not self._rounding.ranges)

    def _prepare(self, node: NodeProto, slot: int, value: str) -> str:
        """What the precision does to an operand because of the operator that reads it."""
        if self._rounding.quantize and node.op_type in _MULTIPLIES and slot < 2:
            return self._uncalibrated(node.input[slot], value)
        deciding = SELECTIONS.get(node.op_type, 0 if node.op_type in QUANTIZERS else None)
        if self._probe and slot == deciding and node.input[slot] in self._flow.data:
            return self._shake(value)
        return value

    def _round(self, value: str, saturate: bool) -> str:
        if self._rounding.floats == "fp16":
            if saturate:  # A mask's -3.4e38 would otherwise become -inf, and then NaN.
                value = self._clamp(value, self._constant(-FLOAT16_MAX), self._constant(FLOAT16_MAX))
            coarse = self._emit("Cast", self._emit("Cast", value, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
            if self._probe and not saturate:
                fits = self._emit("Less", self._emit("Abs", coarse), CEILING)
                coarse = self._emit("Where", fits, coarse, self._emit("Mul", coarse, self._constant(np.inf)))
        else:
            coarse = self._keep_bits(value, ROUNDOFF[self._rounding.floats])
        return self._dither(value, coarse)

    def _keep_bits(self, value: str, roundoff: float) -> str:
        # Veltkamp's splitting. It overflows near the top of the range, where the value is kept as it is.
        scaled = self._emit("Mul", value, self._constant(roundoff * 2**24 + 1))
        high = self._emit("Sub", scaled, self._emit("Sub", scaled, value))
        return self._emit("Where", self._emit("IsNaN", high), value, high)

    def _dither(self, value: str, coarse: str) -> str:
        if not self._probe:
            return coarse
        error = self._emit("Sub", coarse, value)
        share = self._emit("Div", error, self._emit("Add", self._emit("Abs", value), self._constant(1e-30)))
        # Equal values get equal factors, so errors add up here wherever they do in an engine.
        phase = self._emit("Mul", share, self._emit("Mul", SALT, self._constant(1 / ROUNDOFF[self._rounding.floats])))
        shaken = self._emit("Add", value, self._emit("Mul", error, self._noise(phase)))
        return self._emit("Where", self._emit("IsNaN", shaken), coarse, shaken)

    def _noise(self, phase: str) -> str:
        """Factors with the root mean square GAIN."""
        offset = self._emit("Mul", SALT, self._constant(next(self._numbers) % 97 + 1.0))
        return self._emit(
            "Mul", self._emit("Sin", self._emit("Add", phase, offset)), self._emit("Mul", GAIN, self._constant(2**0.5))
        )

    def _shake(self, value: str) -> str:
        """Noise by position, to break exact ties: engines may break them either way."""
        count = self._emit("Cast", self._emit("Size", value), to=TensorProto.FLOAT)
        positions = self._emit("Range", self._constant(0.0), count, self._constant(1.0))
        noise = self._noise(self._emit("Mul", self._emit("Reshape", positions, self._emit("Shape", value)), SALT))
        unit = self._emit("Mul", self._emit("Abs", value), self._constant(ROUNDOFF[self._rounding.floats] / 2))
        shaken = self._emit("Add", value, self._emit("Mul", self._emit("Add", unit, self._constant(1e-30)), noise))
        return self._emit("Where", self._emit("IsNaN", shaken), value, shaken)

    def _quantize(self, value: str, limits: tuple[float, float] | None, may_clip: bool = False) -> str:
        if limits:
            # A known clipping is part of the value and not of the noise: a probe must not multiply it.
            kept = value = self._clamp(value, *map(self._constant, limits))
            reach = self._constant((limits[1] - limits[0]) / 2)
        else:
            peak = self._emit("ReduceMax", self._emit("Abs", value), keepdims=0)
            reach = self._emit("Add", peak, self._constant(1e-30))
            top = self._emit("Mul", reach, self._constant(_CALIBRATED if may_clip else 1.0))
            kept = self._clamp(value, self._emit("Neg", top), top)
        if self._rounding.quantize == "fp8":
            coarse = self._keep_bits(kept, 2.0**-4)
        else:
            step = self._emit("Div", reach, self._constant(127.0))
            coarse = self._emit("Mul", self._emit("Round", self._emit("Div", kept, step)), step)
        error = self._emit("Mul", self._emit("Sub", coarse, value), self._constant(_QUANTIZATION_SHARE))
        return self._dither(value, self._emit("Add", value, error))

    def _clamp(self, value: str, low: str, high: str) -> str:
        return self._emit("Min", self._emit("Max", value, low), high)

    def _constant(self, value: float) -> str:
        if value not in self._constants:
            self._constants[value] = numpy_helper.from_array(np.array(value, np.float32), f"~{next(self._numbers)}")
        return self._constants[value].name

    def _emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"~{next(self._numbers)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name
