"""Rewrites that make ONNX Runtime treat indices as ONNX says."""

import numpy as np
import onnx_ir as ir

from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import Flow
from trtcheck.graph.values import FLOAT, INT64, Operand, constant_of, nodes_of, opset_of

# Which input of an operator is indexed, and which holds the indices.
_SLOTS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), (0, 1)),
    "RoiAlign": (0, 2),
    "RotaryEmbedding": (1, 3),
}
_OLDEST_OPSET = 9  # Before it, Less takes no integers.


def truncate_one_hot_indices(flow: Flow) -> None:
    """ONNX casts float indices to int64 first. ONNX Runtime 1.30 does not, and sets nothing for 1.25."""
    builder = Builder(flow.model)
    for node in flow.nodes:
        if node.op_type == "OneHot" and node.inputs[0] in flow.floats:
            builder.place = node
            # They go back to floats, since it has kernels for only some mixes of types.
            node.replace_input_with(0, builder.Cast(builder.Cast(node.inputs[0], to=INT64), to=FLOAT))


def guard_indices(model: ir.Model) -> None:
    """Makes the graph refuse an index that is out of range, as the CPU provider does by itself.

    The CUDA provider reads zeros or other memory, so that a mask which is too short would pass for a valid input.
    """
    if opset_of(model) < _OLDEST_OPSET:
        return
    builder = Builder(model)
    for node in list(nodes_of(model.graph)):
        if node.op_type in _SLOTS and not node.domain:
            data, slot = _SLOTS[node.op_type]
            if slot < len(node.inputs) and node.inputs[slot] and constant_of(node.inputs[slot]) is None:
                builder.place = node
                node.replace_input_with(slot, _checked(builder, node, node.inputs[data], node.inputs[slot]))


def _checked(builder: Builder, node: ir.Node, data: Operand, given: Operand) -> ir.Value:
    """Gives the same indices, by way of a Reshape that fails if any is out of range."""
    indices = builder.Cast(given, to=INT64)
    if node.op_type.endswith("ND"):
        first = [node.attributes.get_int("batch_dims", 0)]
        sizes = builder.Slice(builder.Shape(data), first, builder.Add(first, builder.size(indices, -1)))
    else:
        sizes = builder.Gather(builder.Shape(data), node.attributes.get_int("axis", 0))
    outside = builder.Or(builder.Not(builder.Less(indices, sizes)), builder.Less(indices, builder.Neg(sizes)))
    count = builder.Cast(builder.ReduceSum(builder.Cast(outside, to=FLOAT), keepdims=0), to=INT64)
    zero = builder.ReduceSum(builder.Reshape(np.zeros(1, np.float32), builder.Add(count, [1])), keepdims=0)
    return builder.Add(indices, builder.Cast(zero, to=INT64))
