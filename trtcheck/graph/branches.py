"""A rewrite of a graph that tells which way its branches go.

A branch is a side of an If that goes by the data, or of a Where on floats that goes straight by the inputs. Guards
against NaN, and tests of shapes, are meant never to go the other way, and are left out. So is all within a Loop.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import COMPARISONS, Flow, unchanged
from trtcheck.graph.inputs.uses import linear_step
from trtcheck.graph.values import FLOAT, Operand, is_float, subgraphs

_LOGIC = {"Not", "And", "Or", "Xor", *COMPARISONS}


def watch_branches(model: ir.Model) -> dict[str, str]:
    """Leaves the model with an output for each branch, which is above 0 if a run takes it. Describes each, by name."""
    flags = _Watcher(model).watch(model.graph)
    model.graph.outputs[:] = list(flags)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return {str(flag.name): branch for flag, branch in flags.items()}


class _Watcher(Builder):
    def __init__(self, model: ir.Model) -> None:
        def decides(node: ir.Node, slot: int) -> bool:
            return unchanged(node, slot) or node.op_type in _LOGIC or bool(linear_step(node, slot))

        super().__init__(model)
        flow = Flow(model)
        guards = flow.downstream(flow.results_of("IsNaN", "IsInf"))
        direct = flow.downstream(set(flow.inputs) - flow.shape_inputs, decides)
        self._conditions = {"If": flow.data - guards, "Where": direct - guards}

    def watch(self, graph: ir.Graph) -> dict[ir.Value, str]:
        seen: set[Operand] = set()
        flags = {}
        for node in list(graph):
            self.place = graph
            is_branch = node.op_type == "If" or (node.op_type == "Where" and is_float(node.outputs[0]))
            if is_branch and node.inputs[0] in self._conditions[node.op_type] and node.inputs[0] not in seen:
                seen.add(condition := node.inputs[0])
                which = repr(node.name) if node.name else f"that makes {node.outputs[0].name!r}"
                for side, taken in (("true", condition), ("false", self.Not(condition))):
                    count = self.ReduceSum(self.Cast(taken, to=FLOAT), keepdims=0)
                    flags[count] = f"the {side} side of the {node.op_type} {which}"
            for body in subgraphs(node) if node.op_type == "If" else ():
                flags |= {self._led_out(flag, node): branch for flag, branch in self.watch(body).items()}
        return flags

    def _led_out(self, flag: ir.Value, node: ir.Node) -> ir.Value:
        """Gives a new output of the If, which is the flag if its side runs, and otherwise 0."""
        for body in subgraphs(node):
            self.place = body
            body.outputs.append(self.Identity(flag if flag.graph is body else 0.0))
            body.outputs[-1].dtype = FLOAT
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self.new_name()
        return node.outputs[-1]
