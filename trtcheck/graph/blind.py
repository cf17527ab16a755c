"""A rewrite of a graph that shows what depends on a blind query: one whose every key is masked.

What such a row of a Softmax gives is up to the kernel: NaN, zeros or the mean of all values.
"""

from onnx import ModelProto, NodeProto, TensorProto, helper

from trtcheck.core.facts import MASKED
from trtcheck.graph import model as models
from trtcheck.graph.flow import Flow

WEIGHT = "~blind"


def masked_softmaxes(flow: Flow, masks: set[str]) -> set[str]:
    """Their results. Token ids and lengths may turn into masks, too."""
    integers = {name for name in flow.signature.inputs if not flow.is_float(name)} - flow.shape_inputs
    masked = flow.downstream(masks | integers)
    return {node.output[0] for node in flow.nodes if node.op_type == "Softmax" and node.input[0] in masked}


def weigh_blind_queries(model: ModelProto, softmaxes: set[str]) -> None:
    """In place. A blind row's probabilities add up to the new input WEIGHT, and other rows stay as they are."""
    model.graph.input.append(helper.make_tensor_value_info(WEIGHT, TensorProto.FLOAT, []))
    for graph in reversed(list(models.graphs(model.graph))):
        steps = (_weighed(node) if softmaxes.intersection(node.output) else [node] for node in graph.node)
        models.replace(graph.node, [step for nodes in steps for step in nodes])


def _weighed(softmax: NodeProto) -> list[NodeProto]:
    scores, result = softmax.input[0], softmax.output[0]
    floor, floored, even, is_seen, weighed = (f"{result}{WEIGHT}{number}" for number in range(5))
    softmax.input[0], softmax.output[0] = floored, even
    return [
        helper.make_node("Constant", [], [floor], value=helper.make_tensor("", TensorProto.FLOAT, [], [-MASKED])),
        helper.make_node("Max", [scores, floor], [floored]),
        softmax,
        helper.make_node("Greater", [scores, floor], [is_seen]),
        helper.make_node("Mul", [even, WEIGHT], [weighed]),
        helper.make_node("Where", [is_seen, even, weighed], [result]),
    ]
