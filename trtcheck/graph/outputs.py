"""What the graph says about how each output can be judged."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from trtcheck.core import DTYPES, OutputFact, Ranking
from trtcheck.core.facts import SURELY_FILL
from trtcheck.graph.flow import CASTS, COMPARISONS, MOVES, QUANTIZERS, RANDOM, RESHAPES, SELECTIONS, Flow, sets_size
from trtcheck.graph.model import COUNTED_BY, PYTHON, attribute, mark_of
from trtcheck.graph.weights import Weights

_STEPS = COMPARISONS | {"Floor", "Ceil", "Round", "Sign", "NonZero", "ThresholdedRelu", "Shrink", "Mod", "Unique"}
# A huge value in one of their operands comes out huge, and leaves the other elements alone.
_CARRIERS = {"Where", "Add", "Sub", "Sum", "Mul", "Div", "Neg", "Min", "Max", "Concat", "Pad", "Trilu", "LogSoftmax"}
_CARRIERS |= {"ScatterND", "ScatterElements", "Clip", "TopK", "ReduceMax", "ReduceMin", *MOVES, *CASTS}
_MASKING, _HUGE = -100, 1e4
_EXACT_IN_ANY_FLOAT = 256


def output_facts(flow: Flow, constants: Mapping[str, TensorProto], weights: Weights) -> dict[str, OutputFact]:
    """`constants` and `weights` have the values that the flow's large constants lack."""

    def after(nodes: list[NodeProto]) -> set[str]:
        # TopK's values do not jump when two of them trade places; only its indices do.
        results = (node.output[1:] if node.op_type == "TopK" else node.output for node in nodes)
        return flow.downstream(name for names in results for name in names)

    # A label that comes as a float equals its constant exactly, or not at all.
    given = flow.downstream(flow.signature.inputs, lambda node, slot: slot == 0 and node.op_type in MOVES)
    on_floats = [
        node
        for node in flow.nodes
        if not (node.op_type == "Equal" and _is_label(flow, node, given))
        and flow.inexact.intersection(node.input[:2])
        and any(flow.is_float(name) and name in flow.data for name in node.input[:2])
    ]
    drawing = [node for node in flow.nodes if _is_random(flow, node)]
    random = after(drawing)
    tossed = after([node for node in drawing if not node.op_type.startswith("Random")])
    # A Python function that gives indices or counts makes choices.
    choosing = (
        node
        for node in on_floats
        if node.domain == PYTHON and any(name in flow.specs and not flow.is_float(name) for name in node.output)
    )
    selected = after([*choosing, *(node for node in on_floats if node.op_type in SELECTIONS)])
    deciding = [*on_floats, *(node for node in flow.nodes if random.intersection(node.input))]
    stepped = after([node for node in deciding if node.op_type in _STEPS or _casts_to_integer(flow, node)])
    quantized = after([node for node in on_floats if node.op_type in QUANTIZERS])
    resizing = [
        node
        for node in flow.nodes
        if any(sets_size(node, slot) and (name in flow.data or name in random) for slot, name in enumerate(node.input))
    ]
    resized = [out for node in resizing for out in node.output]
    sized, varying = flow.downstream(resized), flow.downstream(resized, functools.partial(_hands_on_size, flow))
    # The size of such a tensor is itself data.
    counted = after([node for node in flow.nodes if node.op_type in ("Shape", "Size") and node.input[0] in sized])
    tops = [(flow.downstream(node.output), _top_k(flow, node)) for node in on_floats if node.op_type == "TopK"]
    powers = [node for node in flow.nodes if node.op_type == "Pow" and not flow.is_float(node.input[0])]
    stepped |= after([node for node in powers if flow.is_float(node.input[1])])
    converted = after([*powers, *(node for node in on_floats if _casts_to_integer(flow, node))])
    huge, facts = functools.cache(functools.partial(_huge, flow, constants, weights)), {}
    for name, spec in flow.signature.outputs.items():
        facts[name] = OutputFact(
            random=name in random,
            stepped=name in stepped | counted | tossed or (name in quantized and name not in flow.floats),
            selected=name in selected,
            data_dependent=name in varying and (spec.shape is None or -1 in spec.shape),
            ranking=_ranking(flow, name),
            top_counts=frozenset(count for results, count in tops if name in results),
            fills=_fills(flow, name, huge),
            converted=name in converted,
            is_constant=name not in flow.data and name not in random,
            counted_by=_counter(flow, name),
        )
    return facts


def _counter(flow: Flow, output: str) -> str | None:
    def is_copy(node: NodeProto, slot: int) -> bool:
        return slot == 0 and node.op_type in CASTS | {"Identity"}

    marks = (mark_of(node, COUNTED_BY) for name in flow.upstream([output], is_copy) for node in flow.writers[name])
    counts = flow.downstream(filter(None, marks), lambda node, slot: slot == 0 and node.op_type in CASTS | RESHAPES)
    return min(counts & flow.signature.outputs.keys(), default=None)


def _hands_on_size(flow: Flow, node: NodeProto, slot: int) -> bool:
    """Rows that were picked may be scattered back, as a mixture of experts does, or summed up, as a bag's are."""
    if node.op_type.startswith("Reduce"):
        given = [flow.scalar(name) for name in node.input[1:]]
        return [0] not in (given, *(list(entry.ints) for entry in node.attribute))
    return not slot or not node.op_type.startswith("Scatter")


def _is_label(flow: Flow, node: NodeProto, given: set[str]) -> bool:
    constants = (flow.scalar(node.input[1 - slot]) for slot in (0, 1) if node.input[slot] in given)
    return any(value is not None and value.is_integer() and abs(value) <= _EXACT_IN_ANY_FLOAT for value in constants)


def _top_k(flow: Flow, node: NodeProto) -> int | None:
    count = flow.scalar(node.input[1]) if len(node.input) > 1 else attribute(node, "k", 0)
    return int(count) if count else None


def _fills(flow: Flow, output: str, huge: Callable[[str], list[float]]) -> tuple[float, ...]:
    """Half of each huge constant that can reach the output, as a mask's -1e9 does."""
    sources = flow.upstream([output], lambda node, _: node.op_type in _CARRIERS) & set(flow.floats)
    return tuple(sorted({min(size / 2, SURELY_FILL) for name in sources for size in huge(name)}))


def _huge(flow: Flow, constants: Mapping[str, TensorProto], weights: Weights, name: str) -> list[float]:
    """The least and the largest of a constant's huge values."""
    made = (entry.t for node in flow.writers[name] if node.op_type == "ConstantOfShape" for entry in node.attribute)
    if (tensor := constants.get(name) or next(made, None)) is None:
        return []
    values = np.asarray(weights[name].array if name in weights else numpy_helper.to_array(tensor), np.float32)
    huge = np.abs(values[(values <= _MASKING) | (values >= _HUGE)])
    return [float(huge.min()), float(huge.max())] if huge.size else []


def _is_random(flow: Flow, node: NodeProto) -> bool:
    training = node.op_type == "Dropout" and len(node.input) > 2 and flow.scalar(node.input[2])
    return node.op_type in RANDOM or bool(training)


def _casts_to_integer(flow: Flow, node: NodeProto) -> bool:
    return node.op_type in CASTS and flow.is_float(node.input[0]) and not flow.is_float(node.output[0])


def _ranking(flow: Flow, output: str) -> Ranking | None:
    """The scores behind an output that holds nothing but the indices of an ArgMax, ArgMin or TopK."""
    if output not in flow.specs or flow.specs[output].dtype not in DTYPES:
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
