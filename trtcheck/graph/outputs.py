"""What the graph says about how each output can be judged."""

import functools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtcheck.core import DTYPES, OutputFact, Ranking
from trtcheck.core.facts import SURELY_FILL
from trtcheck.graph.flow import (
    CASTS,
    COMPARISONS,
    MOVES,
    QUANTIZERS,
    RANDOM,
    RESHAPES,
    SELECTIONS,
    Flow,
    fill_of,
    scalar,
    sets_size,
    sources_of,
)
from trtcheck.graph.values import COUNTED_BY, PYTHON, dtype_of, is_float, names_of, outputs_of, spec_of

_STEPS = COMPARISONS | {"Floor", "Ceil", "Round", "Sign", "NonZero", "ThresholdedRelu", "Shrink", "Mod", "Unique"}
# A huge value in one of their operands comes out huge, and leaves the other elements alone.
_CARRIERS = {"Where", "Add", "Sub", "Sum", "Mul", "Div", "Neg", "Min", "Max", "Concat", "Pad", "Trilu", "LogSoftmax"}
_CARRIERS |= {"ScatterND", "ScatterElements", "Clip", "TopK", "ReduceMax", "ReduceMin", *MOVES, *CASTS}
_MASKING = -100
_HUGE = 1e4
_EXACT_IN_ANY_FLOAT = 256


def output_facts(flow: Flow) -> dict[str, OutputFact]:
    def after(nodes: Iterable[ir.Node]) -> set[ir.Value]:
        # TopK's values do not jump when two of them trade places; only its indices do.
        results = (node.outputs[1:] if node.op_type == "TopK" else node.outputs for node in nodes)
        return flow.downstream(value for values in results for value in values)

    # A label that comes as a float equals its constant exactly, or not at all.
    given = flow.downstream(flow.inputs, lambda node, slot: slot == 0 and node.op_type in MOVES)
    on_floats = [
        node
        for node in flow.nodes
        if not (node.op_type == "Equal" and _is_label(node, given))
        and flow.inexact.intersection(node.inputs[:2])
        and any(is_float(value) and value in flow.data for value in node.inputs[:2])
    ]
    drawing = list(filter(_is_random, flow.nodes))
    random = after(drawing)
    tossed = after(node for node in drawing if not node.op_type.startswith("Random"))
    selected = after(filter(_chooses, on_floats))
    deciding = [*on_floats, *(node for node in flow.nodes if random.intersection(node.inputs))]
    stepped = after(node for node in deciding if node.op_type in _STEPS or _casts_to_integer(node)) | tossed
    quantized = after(node for node in on_floats if node.op_type in QUANTIZERS)
    readers = (use for value in flow.data | random for use in value.uses())
    resized = outputs_of(node for node, slot in readers if sets_size(node, slot))
    sized, varying = flow.downstream(resized), flow.downstream(resized, _hands_on_size)
    # The size of such a tensor is itself data.
    stepped |= after(node for node in flow.nodes if node.op_type in ("Shape", "Size") and node.inputs[0] in sized)
    tops = [(flow.downstream(node.outputs), _top_k(node)) for node in on_floats if node.op_type == "TopK"]
    powers = [node for node in flow.nodes if node.op_type == "Pow" and not is_float(node.inputs[0])]
    stepped |= after(node for node in powers if is_float(node.inputs[1]))
    converted = after([*powers, *filter(_casts_to_integer, on_floats)])
    huge = functools.cache(_huge)
    facts = {}
    for value in flow.outputs:
        spec = spec_of(value)
        carried = flow.upstream([value], lambda node, _: node.op_type in _CARRIERS).intersection(flow.floats)
        facts[spec.name] = OutputFact(
            random=value in random,
            stepped=value in stepped or (value in quantized and value not in flow.floats),
            selected=value in selected,
            data_dependent=value in varying and (spec.shape is None or -1 in spec.shape),
            ranking=_ranking(value),
            top_counts=frozenset(count for results, count in tops if value in results),
            fills=tuple(sorted({min(size / 2, SURELY_FILL) for source in carried for size in huge(source)})),
            converted=value in converted,
            is_constant=value not in flow.data and value not in random,
            counted_by=_counter(flow, value),
        )
    return facts


def _chooses(node: ir.Node) -> bool:
    """A Python function that gives indices or counts makes choices too."""
    gives_integers = node.domain == PYTHON and any(value.type and not is_float(value) for value in node.outputs)
    return gives_integers or node.op_type in SELECTIONS


def _counter(flow: Flow, output: ir.Value) -> str | None:
    """Gives the output that says how many of this one's rows are valid."""
    maker = sources_of(output, CASTS | {"Identity"})[-1].producer()
    count = maker.metadata_props.get(COUNTED_BY) if maker else None
    counters = (value for value in flow.outputs if count in names_of(sources_of(value, CASTS | RESHAPES)))
    return min(names_of(counters), default=None) if count else None


def _hands_on_size(node: ir.Node, slot: int) -> bool:
    """Rows that were picked may be scattered back, as a mixture of experts does, or summed up, as a bag's are."""
    if node.op_type.startswith("Reduce"):
        return [*map(scalar, node.inputs[1:]), *node.attributes.get_ints("axes", [])] != [0]
    return not slot or not node.op_type.startswith("Scatter")


def _is_label(node: ir.Node, given: set[ir.Value]) -> bool:
    constants = (scalar(node.inputs[1 - slot]) for slot in (0, 1) if node.inputs[slot] in given)
    return any(value is not None and value.is_integer() and abs(value) <= _EXACT_IN_ANY_FLOAT for value in constants)


def _top_k(node: ir.Node) -> int | None:
    count = scalar(node.inputs[1]) if node.inputs[1:] else node.attributes.get_int("k")
    return int(count) if count else None


def _huge(value: ir.Value) -> list[float]:
    """Gives the least and the largest of a constant's huge values, such as a mask's -1e9."""
    if (tensor := fill_of(value)) is None:
        return []
    values = np.asarray(tensor.numpy(), np.float32)
    huge = np.abs(values[(values <= _MASKING) | (values >= _HUGE)])
    return [float(huge.min()), float(huge.max())] if huge.size else []


def _is_random(node: ir.Node) -> bool:
    return node.op_type in RANDOM or (node.op_type == "Dropout" and any(map(scalar, node.inputs[2:])))


def _casts_to_integer(node: ir.Node) -> bool:
    return node.op_type in CASTS and is_float(node.inputs[0]) and not is_float(node.outputs[0])


def _ranking(output: ir.Value) -> Ranking | None:
    """Gives the scores behind an output that holds nothing but the indices of an ArgMax, ArgMin or TopK."""
    indices = sources_of(output, RESHAPES | {"Cast"})[-1]
    node = indices.producer()
    if not node or dtype_of(output) not in DTYPES:
        return None
    is_top_k = node.op_type == "TopK" and indices is node.outputs[1]
    if not (is_top_k or node.op_type in ("ArgMax", "ArgMin")):
        return None
    axis = node.attributes.get_int("axis", -1 if is_top_k else 0)
    is_sorted = node.attributes.get_int("sorted", 1)
    return Ranking(spec_of(node.inputs[0]).name, axis, bool(is_sorted))
