"""A rewrite that makes a graph refuse an index that is out of range.

ONNX Runtime's CPU provider does so by itself. Its CUDA provider reads zeros or other memory, so that a mask which is
too short for the tokens would pass for a valid input.
"""

import itertools
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.graph import model as models

# Which input of an operator is indexed, and which holds the indices.
_SLOTS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), (0, 1)),
    "RoiAlign": (0, 2),
    "RotaryEmbedding": (1, 3),
}
_OLDEST_OPSET = 9  # Before it, Less takes no integers.


def guard_indices(model: ModelProto) -> None:
    """In place, for the indices that the graph is given or computes."""
    if models.opset_of(model) < _OLDEST_OPSET:
        return
    constants, numbers = dict(models.constants(model.graph)), itertools.count()
    for graph in list(models.graphs(model.graph)):
        for place, node in reversed(list(enumerate(graph.node))):
            if node.op_type in _SLOTS and node.domain in models.STANDARD_DOMAINS:
                data, slot = _SLOTS[node.op_type]
                if slot < len(node.input) and node.input[slot] and node.input[slot] not in constants:
                    guard = _Guard(f"~guard{next(numbers)}")
                    node.input[slot] = guard.checked(node, node.input[data], node.input[slot])
                    for added in reversed(guard.nodes):
                        graph.node.insert(place, added)


class _Guard:
    def __init__(self, name: str) -> None:
        self._name, self.nodes = name, list[NodeProto]()

    def checked(self, node: NodeProto, data: str, given: str) -> str:
        """The same indices, by way of a Reshape that fails if any is out of range."""
        emit, indices = self._emit, self._emit("Cast", given, to=TensorProto.INT64)
        if node.op_type.endswith("ND"):
            first = self._constant([models.attribute(node, "batch_dims", 0)])
            end = emit("Add", first, emit("Gather", emit("Shape", indices), self._constant([-1])))
            sizes = emit("Slice", emit("Shape", data), first, end)
        else:
            sizes = emit("Gather", emit("Shape", data), self._constant(models.attribute(node, "axis", 0)))
        outside = emit("Or", emit("Not", emit("Less", indices, sizes)), emit("Less", indices, emit("Neg", sizes)))
        count = emit("ReduceSum", emit("Cast", outside, to=TensorProto.FLOAT), keepdims=0)
        length = emit("Add", emit("Cast", count, to=TensorProto.INT64), self._constant([1]))
        zero = emit("ReduceSum", emit("Reshape", self._constant([0], np.float32), length), keepdims=0)
        return emit("Add", indices, emit("Cast", zero, to=TensorProto.INT64))

    def _constant(self, value: object, dtype: Any = np.int64) -> str:
        return self._emit("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._name}~{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name
