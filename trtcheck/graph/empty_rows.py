"""A rewrite of a graph that shows what depends on an empty row of attention: a query whose every key is masked.

What such a row of a Softmax gives is up to the kernel: NaN, zeros or the mean of all values.
"""

import numpy as np
import onnx_ir as ir

from trtcheck.core.facts import MASKED
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import Flow
from trtcheck.graph.values import is_float

WEIGHT = "trtcheck.empty_row_weight"


def masked_softmaxes(flow: Flow, masks: set[str]) -> list[ir.Node]:
    """Gives those that a mask reaches. Token ids and lengths may turn into masks, too."""
    sources = {value for value in flow.inputs if value.name in masks or not is_float(value)}
    masked = flow.downstream(sources - flow.shape_inputs)
    return [node for node in flow.nodes if node.op_type == "Softmax" and node.inputs[0] in masked]


def weigh_empty_rows(model: ir.Model, masks: set[str]) -> None:
    """Makes an empty row's probabilities add up to the new input WEIGHT. Other rows stay as they are."""
    softmaxes = masked_softmaxes(Flow(model), masks)
    builder = Builder(model)
    lowest = np.float32(-MASKED)
    weight = builder.scalar_input(WEIGHT)

    def weigh(softmax: ir.Node) -> None:
        builder.place = softmax
        scores = softmax.inputs[0]
        softmax.replace_input_with(0, builder.Max(scores, lowest))
        is_seen = builder.Greater(scores, lowest)
        builder.intercept(softmax.outputs[0], lambda even: builder.Where(is_seen, even, builder.Mul(even, weight)))

    for softmax in softmaxes:
        weigh(softmax)
    model.graph.sort()
