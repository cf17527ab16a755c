"""Holding a quantized file against a float reference.

A quantizer's scale is a choice and no fault. So the reference is quantized as the file is, and what that costs is shown
and not blamed. A weight that cannot be found in the file is quantized only in the floor.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtcheck.core import DTYPES, Arithmetic, Array, EnginePrecision
from trtcheck.graph import protobuf
from trtcheck.graph.arithmetic import PASSED_THROUGH
from trtcheck.graph.builder import Builder
from trtcheck.graph.definitions.quantizers import FP8_MAX
from trtcheck.graph.flow import WEIGHTED, Flow, sources_of
from trtcheck.graph.retype import widen
from trtcheck.graph.values import array_of, attributes_of, constant_of, dtype_of, is_float, names_of, opset_of
from trtcheck.layers.pieces import SETTLED, Runnable, Standard, channel_axis, distance, is_unsettled

_FP8_LEVELS = 14  # Its largest step is this share of its range.
_DEAD = 0.02  # A channel that is nearly zero gets a larger scale than its own, so that its bias fits.
_OTHER_WEIGHT = 0.25  # A weight that is further off has had a norm or a scale folded into it, or fails anyway.


class Quantization:
    def __init__(self, source: Flow, arithmetic: Arithmetic, standard: Standard) -> None:
        self._source = source
        self._arithmetic = arithmetic
        self._standard = standard
        widen(wide := source.model.clone())
        self._wide = Runnable(wide, standard.plain.path)
        operands = (value for node in source.nodes if node.op_type in WEIGHTED for value in node.inputs[1:2])
        makers = (value.producer() for value in operands if value and value not in source.data)
        restorers = [node for node in makers if node and node.op_type == "DequantizeLinear"]
        codes, scales = ([constant_of(node.inputs[slot]) for node in restorers] for slot in (0, 1))
        self._by_channel = bool(scales) and all(scale is not None and scale.size > 1 for scale in scales)
        self._is_fp8 = "fp8" in arithmetic.precisions
        self._levels = _FP8_LEVELS if self._is_fp8 else 127
        """This is the largest code of a weight."""
        if arithmetic.quantizes == "4-bit weights":
            self._levels, self._by_channel = 7, False
        elif codes and all(code is not None and np.ptp(code.numpy().astype(int)) <= 128 for code in codes):
            self._levels = min(self._levels, 63)

    def carry_over(self, pairs: Mapping[str, str]) -> None:
        """Quantizes each operand and output of the standard that the source does."""
        standard = self._standard
        model = protobuf.at_opset(standard.plain.model.clone(), opset_of(self._source.model), standard.plain.path)
        builder = Builder(model)
        ours, theirs = map(ir.convenience.create_value_mapping, (model.graph, self._source.model.graph))
        for name, other in pairs.items():
            node, counterpart = ours[name].producer(), sources_of(theirs[other], PASSED_THROUGH)[-1].producer()
            if ours[name].is_graph_output() and is_float(ours[name]):
                builder.take_over_name(ours[name], self._activation(builder, ours[name], theirs[other]))
            if node and counterpart and node.op_type == counterpart.op_type:
                self._operands(builder, node, counterpart)
        model.graph.sort()
        standard.quantized = Runnable(protobuf.with_types(model), standard.plain.path)
        standard.coarsen = self._coarsen
        standard.quantization = "fp8" if self._is_fp8 else "int8"
        has_quantizers = any(node.op_type == "QuantizeLinear" for node in model.graph)
        if self._arithmetic.quantizes == "activations" and not has_quantizers:  # Its operators compute on integers.
            standard.imitated = EnginePrecision("int8", shown=Arithmetic(is_dynamic=self._arithmetic.is_dynamic))

    def _operands(self, builder: Builder, node: ir.Node, counterpart: ir.Node) -> None:
        for slot, (value, other) in enumerate(zip(node.inputs, counterpart.inputs, strict=False)):
            if not (value and other and is_float(value)):
                continue
            if other in self._source.data:
                node.replace_input_with(slot, self._activation(builder, value, other))
            elif constant_of(value) is not None and (weight := self._weight(node, slot, other)) is not None:
                node.replace_input_with(slot, builder.constant(ir.Tensor(weight, metadata_props={SETTLED: ""})))

    def _activation(self, builder: Builder, value: ir.Value, other: ir.Value) -> ir.Value:
        """The scale of the way back is the quantizer's too, so that a difference between the two shows."""
        for link in reversed(sources_of(other, PASSED_THROUGH)):
            node = link.producer()
            if not node or node.op_identifier()[:2] != ("", "QuantizeLinear"):
                continue
            scale, *zero = (constant_of(sources_of(own, PASSED_THROUGH)[-1]) for own in node.inputs[1:] if own)
            if scale is not None and None not in zero:
                operands = [np.asarray(scale.numpy(), np.float32), *zero]
                attributes = attributes_of(node)
                layout = {name: attributes[name] for name in ("axis", "block_size") if name in attributes}
                value = builder.DequantizeLinear(
                    builder.QuantizeLinear(value, *operands, **attributes), *operands, **layout
                )
        return value

    def _weight(self, node: ir.Node, slot: int, other: ir.Value) -> Array | None:
        """Gives the source's weight if it is a rounding of ours, ours if it is a little wrong, and else None."""
        chain = sources_of(other, PASSED_THROUGH)
        operand = node.inputs[slot]
        if not operand or constant_of(chain[-1]) is None:
            return None
        own = array_of(operand)
        makers = (link.producer() for link in chain)
        if not (restorer := next((maker for maker in makers if maker and maker.op_type == "DequantizeLinear"), None)):
            return own
        theirs, scale = self._wide.run(names_of([other, restorer.inputs[1]]), {}).values()
        # A bias has the scale of the sum that it is added to, whatever its own size.
        step = scale if dtype_of(restorer.inputs[0]) == "int32" else self._peaks(node, slot, own) / self._levels
        if theirs.shape == own.shape and (np.abs(theirs - own) <= np.maximum(step, 1e-3 * np.abs(own))).all():
            return theirs
        return own if distance(theirs, own) <= _OTHER_WEIGHT else None

    def _peaks(self, node: ir.Node, slot: int, weight: Array) -> Array:
        axes = list(range(weight.ndim))
        if self._by_channel and slot == 1 and node.op_type in WEIGHTED:
            del axes[channel_axis(node)]
        peaks = np.abs(weight).max(tuple(axes), keepdims=True)
        return np.asarray(np.maximum(peaks, _DEAD * peaks.max()))

    def _coarsen(self, model: ir.Model) -> None:
        builder = Builder(model)
        for node in list(model.graph):
            for slot, value in enumerate(node.inputs):
                if value and is_unsettled(value):
                    weight = array_of(value)
                    step = self._peaks(node, slot, weight) / np.float32(FP8_MAX if self._is_fp8 else self._levels)
                    with np.errstate(all="ignore"):
                        codes = (weight / step).astype(DTYPES["fp8"].numpy) if self._is_fp8 else np.round(weight / step)
                        coarse = codes.astype(np.float32) * step
                    node.replace_input_with(slot, builder.constant(np.where(np.isfinite(coarse), coarse, weight)))
