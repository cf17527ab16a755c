"""Which inputs are masks, and which of their values means padding.

The values 0 and 1 are followed through the graph. The one that lowers a Softmax's scores, or zeroes data, is padding.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtcheck.core import Array, InputFact, Mask, is_named
from trtcheck.graph.flow import CASTS, Flow, scalar, unchanged
from trtcheck.graph.inputs.uses import Input
from trtcheck.graph.values import Operand, is_bool, is_float

_ARITHMETIC: dict[str, np.ufunc] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Neg": np.negative, "Log": np.log,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Min": np.minimum, "Max": np.maximum,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not,
}  # fmt: skip
_KEEPS = {"Resize", "Pad", "Trilu", "ReduceMax", "ReduceMin", "MaxPool", "Clip"}
_JOINS = {"Add", "And", "Or", "Min", "Max", "Mul"}
# A score this much lower has no weight left. A float input has to do more, or a scaled score would pass for a mask.
_HIDES, _SURELY_HIDES = 20.0, 1000.0
ADDITIVE = Mask(keep=0, pad=-1e4)


def mask_fact(given: Input) -> InputFact | None:
    named = given.by_name and given.by_name.mask
    if given.rank < 2 and not named:
        return None
    scores, factors = _effects(given.flow, given.value)
    says_mask = is_named(given.name, "masks?")
    least = _SURELY_HIDES if given.is_float and not says_mask else _HIDES
    for at_0, at_1 in scores:
        if abs(at_0 - at_1) >= least and max(at_0, at_1) < _HIDES:
            return InputFact("masks a Softmax", "mask", mask=Mask.with_padding(int(at_1 < at_0)))
        if given.is_float and says_mask and (at_0, at_1) == (0, 1):
            return InputFact("is added to a Softmax's scores", "mask", mask=ADDITIVE)
    zeroing = {int(at_1 == 0) for at_0, at_1 in factors if (at_0 == 0) != (at_1 == 0)}
    averages = {"Mul", "ReduceSum"} <= {node.op_type for node, _ in given.flow.uses(given.value)}
    averages = averages and not given.is_float and given.spec.dtype != "uint8"
    if len(zeroing) == 1 and says_mask and not named and set(given.shape[1:-1]) - {1}:
        return InputFact("zeroes data", values=(0, 1))
    if len(zeroing) == 1 and (says_mask or averages):
        return InputFact("weights a mean" if averages else "zeroes padding", "mask", mask=Mask.with_padding(*zeroing))
    if not named and not given.is_float and (averages or _switches_a_softmax(given.flow, given.value)):
        return InputFact("weights a mean" if averages else "switches a Softmax", "mask", mask=Mask(is_sure=False))
    return None


def _effects(flow: Flow, mask: ir.Value) -> tuple[list[Array], list[Array]]:
    """Gives what the input's 0 and 1 add to the scores of each Softmax, and what they multiply data by."""
    known: dict[Operand, Array] = {mask: np.array([0.0, 1.0])}
    scores, factors = [], []
    for node in flow.nodes:
        slots = [slot for slot, tensor in enumerate(node.inputs) if tensor in known]
        if not slots:
            continue
        own = known[node.inputs[slots[0]]]
        operands = [known[tensor] if tensor in known else scalar(tensor) for tensor in node.inputs[:3]]
        meets_data = any(tensor in flow.data and tensor not in known for tensor in node.inputs)
        if node.op_type in ("Softmax", "LogSoftmax"):
            scores.append(own)
        elif node.op_type == "Attention" and 3 in slots:  # In ONNX's and in ONNX Runtime's, true takes part.
            given = known[node.inputs[3]]
            scores.append(given if is_float(node.inputs[3]) else np.where(given, 0, -np.inf))
        elif node.op_type == "Mul" and meets_data:
            factors.append(own)
        elif node.op_type == "Where" and slots == [0] and meets_data and 0 in operands[1:]:
            factors.append(np.where(own, *(float(operand is None) for operand in operands[1:])))
        elif (result := _result(node, slots[0], operands, own)) is not None:
            known.update(dict.fromkeys(node.outputs, np.asarray(result, float)))
    return scores, factors


def _result(node: ir.Node, slot: int, operands: list[Any], own: Array) -> Any:
    """An operand that is not known, such as the scores or a causal mask, counts as having no effect."""
    if node.op_type in CASTS and slot == 0 and is_bool(node.outputs[0]):
        return own != 0
    if unchanged(node, slot) or (slot == 0 and node.op_type in _KEEPS):
        return own
    if node.op_type == "Where":
        sides = (0 if operand is None else operand for operand in operands[1:])
        return own if slot else np.where(own, *sides)
    function = _ARITHMETIC.get(node.op_type)
    if function and len(operands) == function.nin and all(operand is not None for operand in operands):
        with np.errstate(all="ignore"):
            return function(*operands)
    if (node.op_type, slot) == ("Sub", 1):
        return -own
    return own if node.op_type in _JOINS else None


def _switches_a_softmax(flow: Flow, mask: ir.Value) -> bool:
    uses = flow.uses(mask)
    equals = {scalar(node.inputs[1 - slot]) for node, slot in uses if node.op_type == "Equal"}
    if not equals <= {0, 1}:  # They are labels.
        return False
    switched = flow.downstream(
        node.outputs[0]
        for node, slot in uses
        if node.op_type in ("Equal", "Not", "And")
        or (node.op_type, slot) == ("Where", 0)
        or (node.op_type == "Sub" and scalar(node.inputs[0]) == 1)
    )
    return any(node.op_type in ("Softmax", "Attention") and set(node.inputs) & switched for node in flow.nodes)
