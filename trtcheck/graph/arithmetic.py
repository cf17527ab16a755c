"""Which of a graph's nodes an engine computes in which precision.

A typed graph says so of its own nodes. They are matched with the reference's by their order and their operators,
since a converter and a second export both change names.
"""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnx import NodeProto

from trtcheck.core import DTYPES, HALVES, Arithmetic, EnginePrecision, coarsest
from trtcheck.core.precision import Step
from trtcheck.graph.flow import CASTS, MOVES, QUANTIZERS, Flow, result_of
from trtcheck.graph.model import FOUR_BITS, attribute, subgraphs

_PASSED_THROUGH = MOVES | CASTS | {"QuantizeLinear", "DequantizeLinear"}
_INTEGER_KERNEL = re.compile("QLinear|DynamicQuantize|QGemm|QAttention|QEmbed|MatMulInteger|ConvInteger")


@dataclass(frozen=True)
class Format:
    """How one node rounds: "fp32", "tf32", "fp16" or "bf16"."""

    own: str
    operands: tuple[str, ...] = ()
    """Of those that come to it in half precision. The others are ""."""
    is_approximate: bool = False
    """Its result is off by more than its rounding."""

    def of_operand(self, slot: int) -> str:
        return (self.operands[slot] if slot < len(self.operands) else "") or self.own


@dataclass(frozen=True)
class Formats:
    default: Format
    nodes: Mapping[str, Format] = field(default_factory=dict)
    """By the name of the node's result."""
    outputs: Mapping[str, str] = field(default_factory=dict)

    def of(self, node: NodeProto) -> Format:
        return self.nodes.get(result_of(node), self.default)


def arithmetic_of(flow: Flow) -> Arithmetic:
    dtypes = {spec.dtype for spec in flow.specs.values()}
    found = {DTYPES[dtype].precision or "" for dtype in dtypes & {"float16", "bfloat16", "fp8"}}
    coded = [node for node in flow.nodes if node.op_type in {*QUANTIZERS, "DequantizeLinear", "MatMulNBits"}]
    integer_kernels = any(_INTEGER_KERNEL.match(node.op_type) for node in flow.nodes)
    if "fp8" not in found and (coded or integer_kernels):
        found.add("int8")
    on_data = integer_kernels or any(node.input[0] in flow.data and node.op_type != "MatMulNBits" for node in coded)
    is_4_bit = dtypes & {"int4", "uint4"} or any(attribute(node, "bits", 8) < 8 for node in coded)
    is_4_bit = is_4_bit or any(tensor.doc_string == FOUR_BITS for tensor in flow.constants.values())
    return Arithmetic(
        precisions=frozenset(found),
        steps=tuple(step for _, step in _steps(flow)) if found & set(HALVES) else (),
        quantized_tensors=frozenset(_quantized_tensors(flow)),
        is_dynamic=any(node.op_type.startswith("DynamicQuantize") for node in flow.nodes),
        quantizes="activations" if on_data else None if not coded else "4-bit weights" if is_4_bit else "weights",
    )


def formats_of(flow: Flow, precision: EnginePrecision) -> Formats:
    """For the reference's graph. Where nothing says more, every node has the engine's precision."""
    floats, shown, wide = precision.floats, precision.shown, Format(precision.float32)
    if floats not in HALVES:
        return Formats(Format(floats), outputs=precision.outputs)
    if not any(floats in (step.result, *step.operands) for step in shown.steps):
        kept = {result_of(node): wide for node in flow.nodes if node.name in shown.float32_nodes}
        return Formats(Format(floats), kept, precision.outputs)
    # A quantizer is no step, and what it reads has been rounded, if only by a cast.
    nodes = {
        result_of(node): Format(floats)
        for node in flow.nodes
        if node.op_type in QUANTIZERS and node.input[0] in flow.data
    }
    outputs = {}
    for (name, ours), theirs in _matched(list(_steps(flow)), shown.steps):
        if ours.key[0] != "output":
            nodes[name] = Format(theirs.result or wide.own, theirs.operands)
        elif half := theirs.result:
            outputs[name] = half
    return Formats(wide, nodes, {**outputs, **precision.outputs})


def _matched(ours: list[tuple[str, Step]], theirs: tuple[Step, ...]) -> Iterator[tuple[tuple[str, Step], Step]]:
    """A step with no counterpart gets the coarsest type of those that stand in its place or beside it."""
    keys = [step.key for _, step in ours], [step.key for step in theirs]
    for tag, start, end, first, last in difflib.SequenceMatcher(None, *keys, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(ours[start:end], theirs[first:last], strict=True)
            continue
        near = theirs[max(first - 1, 0) : last + 1]
        half = coarsest(filter(None, (kind for step in near for kind in (step.result, *step.operands))))
        yield from ((entry, Step((), half or "", ())) for entry in ours[start:end])


def _steps(flow: Flow) -> Iterator[tuple[str, Step]]:
    """Each with the name of its result. An output of the graph counts as a step too."""
    for node in _in_order(flow):
        if node.op_type in {*_PASSED_THROUGH, "Constant", "Shape", "Size"}:
            continue
        typed = [name for name in (*node.output, *node.input) if name in flow.floats]
        if typed:
            chains = [_chain(flow, name) for name in node.input]
            sizes = (math.prod(flow.constants[chain[-1]].dims) for chain in chains if chain[-1] in flow.constants)
            key = (node.op_type, *(size for size in sizes if size > 1))
            yield result_of(node), Step(key, _half(flow, typed[:1]), tuple(_half(flow, chain) for chain in chains))
    for name in sorted(flow.signature.outputs):
        yield name, Step(("output", name), _half(flow, _chain(flow, name)), ())


def _in_order(flow: Flow) -> Iterator[NodeProto]:
    """Depth first from the outputs, which does not depend on how the file happens to sort its nodes."""
    seen: set[str] = set()
    pending: list[str | NodeProto] = [*sorted(flow.signature.outputs, reverse=True)]
    while pending:
        if not isinstance(entry := pending.pop(), str):
            yield entry
        elif entry not in seen:
            seen.add(entry)
            for node in flow.writers[entry]:
                seen.update(() if subgraphs(node) else node.output)
                pending += [node, *reversed(node.input)]


def _chain(flow: Flow, name: str) -> list[str]:
    """The tensor, then what it was before each cast or move."""
    chain = [name]
    while len(writers := flow.writers[chain[-1]]) == 1 and writers[0].op_type in _PASSED_THROUGH:
        if writers[0].input[0] in chain:
            break
        chain.append(writers[0].input[0])
    return chain


def _half(flow: Flow, names: list[str]) -> str:
    precisions = {DTYPES[flow.floats[name]].precision or "" for name in names if name in flow.floats}
    return coarsest(precisions & set(HALVES)) or ""


def _quantized_tensors(flow: Flow) -> Iterator[str]:
    """A quantizer leaves the tensor's old name on one side of the pair or the other."""
    for node in flow.nodes:
        if node.op_type == "QuantizeLinear":
            yield from (node.input[0], *(reader.output[0] for reader, _ in flow.readers[node.output[0]]))
