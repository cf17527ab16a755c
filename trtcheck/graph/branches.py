"""A rewrite of a graph that tells which way its branches go.

A branch is a side of an If that goes by the data, or of a Where on floats that goes straight by the inputs. Guards
against NaN, and tests of shapes, are meant never to go the other way, and are left out. So is all within a Loop.
"""

import itertools
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from trtcheck.graph import cut
from trtcheck.graph import model as models
from trtcheck.graph.flow import COMPARISONS, Flow, unchanged
from trtcheck.graph.uses import linear_step

_LOGIC = {"Not", "And", "Or", "Xor", *COMPARISONS}


def watch_branches(model: ModelProto, flow: Flow) -> list[str]:
    """In place. Gives each branch's name, and leaves one output, which is above 0 for those that a run takes."""
    names, flags = _Watcher(flow).watch(model.graph)
    models.replace(model.graph.output, [helper.make_tensor_value_info(flags, TensorProto.FLOAT, [len(names)])])
    models.replace(model.graph.node, cut.needed(model, [flags], ())[0])
    return names


class _Watcher:
    def __init__(self, flow: Flow) -> None:
        def decides(node: NodeProto, slot: int) -> bool:
            return unchanged(node, slot) or node.op_type in _LOGIC or bool(linear_step(flow, node, slot))

        guards = flow.downstream(node.output[0] for node in flow.nodes if node.op_type in ("IsNaN", "IsInf"))
        direct = flow.downstream(set(flow.signature.inputs) - flow.shape_inputs, decides)
        self._flow, self._conditions = flow, {"If": flow.data - guards, "Where": direct - guards}
        self._numbers = itertools.count()

    def watch(self, graph: GraphProto) -> tuple[list[str], str]:
        names: list[str] = []
        flags, seen = [self._zeros(graph, 0)], set[str]()
        for node in list(graph.node):
            counts = node.op_type == "If" or (node.op_type == "Where" and self._flow.is_float(node.output[0]))
            if counts and node.input[0] in self._conditions[node.op_type] - seen:
                seen.add(node.input[0])
                where = (
                    f"the {node.op_type} {node.name!r}"
                    if node.name
                    else f"the {node.op_type} that makes {node.output[0]!r}"
                )
                names += [f"the true side of {where}", f"the false side of {where}"]
                flags += [self._any(graph, node.input[0]), self._any(graph, self._emit(graph, "Not", node.input[0]))]
            if node.op_type == "If":
                names += self._watch_within(node)
                flags.append(node.output[-1])
        return names, self._emit(graph, "Concat", *flags, axis=0)

    def _watch_within(self, node: NodeProto) -> list[str]:
        """The node gains an output: the flags of the side that ran, and zeros for those of the other."""
        first, second = models.subgraphs(node)
        (first_names, first_flags), (second_names, second_flags) = self.watch(first), self.watch(second)
        for body, parts in (
            (first, (first_flags, self._zeros(first, len(second_names)))),
            (second, (self._zeros(second, len(first_names)), second_flags)),
        ):
            joined = self._emit(body, "Concat", *parts, axis=0)
            body.output.append(helper.make_tensor_value_info(joined, TensorProto.FLOAT, None))
        node.output.append(f"~branch{next(self._numbers)}")
        return first_names + second_names

    def _any(self, graph: GraphProto, condition: str) -> str:
        row = self._emit(graph, "Flatten", self._emit(graph, "Cast", condition, to=TensorProto.FLOAT), axis=0)
        one = self._emit(graph, "Constant", value=helper.make_tensor("", TensorProto.INT64, [1], [1]))
        return self._emit(graph, "Reshape", self._emit(graph, "ReduceSum", row), one)

    def _zeros(self, graph: GraphProto, count: int) -> str:
        return self._emit(graph, "Constant", value=helper.make_tensor("", TensorProto.FLOAT, [count], [0.0] * count))

    def _emit(self, graph: GraphProto, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"~branch{next(self._numbers)}"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name
