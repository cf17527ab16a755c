"""Which of a graph's nodes an engine computes in which precision.

A typed graph says so of its own nodes. They are matched with the reference's by their order and their operators,
since a converter and a second export both change names.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from trtcheck.core import DTYPES, HALVES, Arithmetic, EnginePrecision, coarsest
from trtcheck.core.precision import Step
from trtcheck.graph.flow import CASTS, MOVES, QUANTIZERS, Flow, sources_of
from trtcheck.graph.values import (
    FORMER_TYPE,
    Operand,
    constant_of,
    dtype_of,
    names_of,
    result_of,
    subgraphs,
    tensors_of,
)

PASSED_THROUGH = MOVES | CASTS | {"QuantizeLinear", "DequantizeLinear"}
_INTEGER_KERNEL = re.compile("QLinear|DynamicQuantize|QGemm|QAttention|QEmbed|MatMulInteger|ConvInteger")


@dataclass(frozen=True)
class Format:
    """How one node rounds: "fp32", "tf32", "fp16" or "bf16"."""

    own: str
    operands: tuple[str, ...] = ()
    """Each that comes to it in half precision has that, and the others have ""."""
    is_approximate: bool = False
    """Its result is off by more than its rounding."""

    def of_operand(self, slot: int) -> str:
        return (self.operands[slot] if slot < len(self.operands) else "") or self.own


@dataclass(frozen=True)
class Formats:
    default: Format
    nodes: dict[str, Format] = field(default_factory=dict)
    """They go by the name of the node's result."""
    outputs: Mapping[str, str] = field(default_factory=dict)

    def of(self, node: ir.Node) -> Format:
        return self.nodes.get(str(result_of(node).name), self.default)


def arithmetic_of(flow: Flow) -> Arithmetic:
    dtypes = {dtype_of(value) for node in flow.nodes for value in (*node.inputs, *node.outputs)}
    found = {DTYPES[dtype].precision or "" for dtype in dtypes & {"float16", "bfloat16", "fp8"}}
    coded = [node for node in flow.nodes if node.op_type in {*QUANTIZERS, "DequantizeLinear", "MatMulNBits"}]
    integer_kernels = any(_INTEGER_KERNEL.match(node.op_type) for node in flow.nodes)
    if "fp8" not in found and (coded or integer_kernels):
        found.add("int8")
    dtypes |= {tensor.metadata_props.get(FORMER_TYPE, "").lower() for tensor in tensors_of(flow.model)}
    quantizes: Literal["activations", "weights", "4-bit weights"] | None = None
    if integer_kernels or any(node.inputs[0] in flow.data and node.op_type != "MatMulNBits" for node in coded):
        quantizes = "activations"
    elif coded:
        is_4_bit = dtypes & {"int4", "uint4", "float4e2m1"} or any(
            node.attributes.get_int("bits", 8) < 8 for node in coded
        )
        quantizes = "4-bit weights" if is_4_bit else "weights"
    # A quantizer leaves the tensor's old name on one side of the pair or the other.
    quantizers = [node for node in coded if node.op_type == "QuantizeLinear"]
    restored = (reader.outputs[0] for node in quantizers for reader in node.outputs[0].consumers())
    return Arithmetic(
        precisions=frozenset(found),
        steps=tuple(step for _, step in steps_of(flow)) if found & set(HALVES) else (),
        quantized_tensors=frozenset(names_of((*(node.inputs[0] for node in quantizers), *restored))),
        is_dynamic=any(node.op_type.startswith("DynamicQuantize") for node in flow.nodes),
        quantizes=quantizes,
    )


def formats_of(flow: Flow, precision: EnginePrecision) -> Formats:
    """Gives those of the reference's graph. Where nothing says more, every node has the engine's precision."""
    floats = precision.floats
    shown = precision.shown
    wide = Format(precision.float32)
    if floats not in HALVES:
        return Formats(Format(floats), outputs=precision.outputs)
    if not any(floats in (step.result, *step.operands) for step in shown.steps):
        kept = {str(result_of(node).name): wide for node in flow.nodes if node.name in shown.float32_nodes}
        return Formats(Format(floats), kept, precision.outputs)
    # A quantizer is no step, and what it reads has been rounded, if only by a cast.
    nodes = dict.fromkeys(names_of(flow.data.intersection(flow.results_of(*QUANTIZERS))), Format(floats))
    outputs = {}
    for (name, ours), theirs in _matched(list(steps_of(flow)), shown.steps):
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


def steps_of(flow: Flow) -> Iterator[tuple[str, Step]]:
    """Gives each with the name of its result. An output of the graph counts as a step too."""
    outputs = sorted(flow.outputs, key=lambda value: str(value.name))
    for node in _in_order(flow, outputs):
        typed = [value for value in (*node.outputs, *node.inputs) if value in flow.floats]
        if typed and node.op_type not in {*PASSED_THROUGH, "Constant", "Shape", "Size"}:
            chains = [sources_of(value, PASSED_THROUGH) for value in node.inputs]
            constants = (constant_of(chain[-1]) for chain in chains if chain)
            key = (node.op_type, *(tensor.size for tensor in constants if tensor is not None and tensor.size > 1))
            operands = tuple(_half(flow, chain) for chain in chains)
            yield str(result_of(node).name), Step(key, _half(flow, typed[:1]), operands)
    for value in outputs:
        yield str(value.name), Step(("output", value.name), _half(flow, sources_of(value, PASSED_THROUGH)), ())


def _in_order(flow: Flow, outputs: list[ir.Value]) -> Iterator[ir.Node]:
    """Goes depth first from the outputs, which does not depend on how the file happens to sort its nodes."""
    seen: set[Operand] = {None}
    pending: list[Operand | ir.Node] = [*reversed(outputs)]
    while pending:
        entry = pending.pop()
        if isinstance(entry, ir.Node):
            yield entry
        elif entry and entry not in seen:
            seen.add(entry)
            if node := entry.producer():
                seen.update(() if subgraphs(node) else node.outputs)
                pending += [node, *reversed(node.inputs)]
            pending += flow.crosses_from.get(entry, ())


def _half(flow: Flow, values: Sequence[Operand]) -> str:
    precisions = {DTYPES[flow.floats[value]].precision or "" for value in values if value in flow.floats}
    return coarsest(precisions & set(HALVES)) or ""
