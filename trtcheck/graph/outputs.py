"""What the graph says about how each output can be judged."""

from onnx import NodeProto

from trtcheck.core import DTYPES, OutputFact, Ranking
from trtcheck.graph.flow import COMPARISONS, RESHAPES, Flow, sets_size
from trtcheck.graph.model import attribute

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
# Operators that pick among values, by the input that holds them.
SELECTIONS = {"ArgMax": 0, "ArgMin": 0, "TopK": 0, "Hardmax": 0, "NonMaxSuppression": 1}
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
_STEPS = COMPARISONS | {"Floor", "Ceil", "Round", "Sign", "NonZero", "ThresholdedRelu", "Shrink", "Mod", "Unique"}


def output_facts(flow: Flow) -> dict[str, OutputFact]:
    def after(nodes: list[NodeProto]) -> set[str]:
        # TopK's values do not jump when two of them trade places; only its indices do.
        results = (node.output[1:] if node.op_type == "TopK" else node.output for node in nodes)
        return flow.downstream(name for names in results for name in names)

    on_floats = [
        node for node in flow.nodes if any(flow.is_float(name) and name in flow.data for name in node.input[:2])
    ]
    random = after([node for node in flow.nodes if _is_random(flow, node)])
    selected = after([node for node in on_floats if node.op_type in SELECTIONS])
    stepped = after([node for node in on_floats if node.op_type in _STEPS or _casts_to_integer(flow, node)])
    quantized = after([node for node in on_floats if node.op_type in QUANTIZERS])
    resizing = [
        node
        for node in flow.nodes
        if any(sets_size(node, slot) and (name in flow.data or name in random) for slot, name in enumerate(node.input))
    ]
    sized = flow.downstream(out for node in resizing for out in node.output)
    # The size of such a tensor is itself data.
    counted = after([node for node in flow.nodes if node.op_type in ("Shape", "Size") and node.input[0] in sized])
    facts = {}
    for name, spec in flow.signature.outputs.items():
        is_wide = spec.dtype in ("float32", "float16", "bfloat16")
        facts[name] = OutputFact(
            random=name in random,
            stepped=name in stepped or name in counted or (name in quantized and not is_wide),
            selected=name in selected,
            data_dependent=name in sized and (spec.shape is None or -1 in spec.shape),
            ranking=_ranking(flow, name),
        )
    return facts


def _is_random(flow: Flow, node: NodeProto) -> bool:
    training = node.op_type == "Dropout" and len(node.input) > 2 and flow.scalar(node.input[2])
    return node.op_type in RANDOM or bool(training)


def _casts_to_integer(flow: Flow, node: NodeProto) -> bool:
    return node.op_type in ("Cast", "CastLike") and flow.is_float(node.input[0]) and not flow.is_float(node.output[0])


def _ranking(flow: Flow, output: str) -> Ranking | None:
    """The scores behind an output that holds nothing but the indices of an ArgMax, ArgMin or TopK."""
    if output not in flow.specs or flow.specs[output].dtype not in DTYPES or flow.is_float(output):
        return None
    top_level = {name for node in flow.skeleton.graph.node for name in node.output} | set(flow.signature.inputs)
    name = output
    while len(flow.writers[name]) == 1:
        node = flow.writers[name][0]
        if node.op_type in RESHAPES | {"Cast"}:
            name = node.input[0]
            continue
        is_top_k = node.op_type == "TopK" and name == node.output[1]
        if (is_top_k or node.op_type in ("ArgMax", "ArgMin")) and node.input[0] in top_level:
            return Ranking(
                node.input[0], attribute(node, "axis", -1 if is_top_k else 0), bool(attribute(node, "sorted", 1))
            )
        break
    return None


def graph_precisions(flow: Flow) -> set[str]:
    """The reduced precisions in which the graph computes."""
    inner = {spec.dtype for spec in flow.specs.values()}
    found = {DTYPES[dtype].precision or "" for dtype in inner & {"float16", "bfloat16", "fp8"}}
    operators = {node.op_type for node in flow.nodes}
    if "fp8" not in found and operators & (QUANTIZERS | {"DequantizeLinear", "MatMulInteger", "QLinearConv"}):
        found.add("int8")
    return found
