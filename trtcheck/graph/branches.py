"""A rewrite of a graph that tells which way its branches go.

A branch is a side of an If that goes by the data, or of a Where on floats that goes straight by the inputs. Guards
against NaN, and tests of shapes, are meant never to go the other way, and are left out. So is all within a Loop.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import COMPARISONS, Flow, unchanged
from trtcheck.graph.inputs.uses import linear_step
from trtcheck.graph.values import Operand, is_float, subgraphs

_LOGIC = {"Not", "And", "Or", "Xor", *COMPARISONS}


def watch_branches(model: ir.Model) -> list[str]:
    """Gives each branch's name. The model is left with one output, which is above 0 for those that a run takes."""
    names, flags = _Watcher(model).watch(model.graph)
    model.graph.outputs[:] = [flags]
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return names


class _Watcher(Builder):
    def __init__(self, model: ir.Model) -> None:
        def decides(node: ir.Node, slot: int) -> bool:
            return unchanged(node, slot) or node.op_type in _LOGIC or bool(linear_step(node, slot))

        super().__init__(model)
        flow = Flow(model)
        guards = flow.downstream(flow.results_of("IsNaN", "IsInf"))
        direct = flow.downstream(set(flow.inputs) - flow.shape_inputs, decides)
        self._conditions = {"If": flow.data - guards, "Where": direct - guards}

    def watch(self, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        seen: set[Operand] = set()
        names: list[str] = []
        flags = [self._zeros(0)]
        for node in list(graph):
            self.place = graph
            is_branch = node.op_type == "If" or (node.op_type == "Where" and is_float(node.outputs[0]))
            if is_branch and node.inputs[0] in self._conditions[node.op_type] and node.inputs[0] not in seen:
                seen.add(condition := node.inputs[0])
                which = repr(node.name) if node.name else f"that makes {node.outputs[0].name!r}"
                names += [f"the {side} side of the {node.op_type} {which}" for side in ("true", "false")]
                flags += [self._any(condition), self._any(self.Not(condition))]
            if node.op_type == "If":
                names += self._watch_within(node)
                flags.append(node.outputs[-1])
        return names, self._joined(graph, *flags)

    def _watch_within(self, node: ir.Node) -> list[str]:
        """The node gains an output: the flags of the side that ran, and zeros for those of the other."""
        first, second = subgraphs(node)
        (first_names, first_flags) = self.watch(first)
        (second_names, second_flags) = self.watch(second)
        first.outputs.append(self._joined(first, first_flags, self._zeros(len(second_names))))
        second.outputs.append(self._joined(second, self._zeros(len(first_names)), second_flags))
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self.new_name()
        return first_names + second_names

    def _joined(self, graph: ir.Graph, *flags: ir.Value) -> ir.Value:
        self.place = graph
        joined = self.Concat(*flags, axis=0)
        joined.dtype = ir.DataType.FLOAT
        return joined

    def _any(self, condition: Operand) -> ir.Value:
        row = self.Flatten(self.Cast(condition, to=ir.DataType.FLOAT), axis=0)
        return self.Reshape(self.ReduceSum(row), [1])

    def _zeros(self, count: int) -> ir.Value:
        return self.constant(np.zeros(count, np.float32))
