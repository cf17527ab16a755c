"""What the graph says about the values that each input may hold. The first rule that fits an input decides."""

import dataclasses
import math
from collections.abc import Sequence

import onnx_ir as ir

from trtcheck.core import DTYPES, InputFact, TensorSpec, is_named
from trtcheck.core.facts import IMAGE_SIZES, PIXELS, STEPS, UNIT, Extent, Range, is_small
from trtcheck.graph.flow import CASTS, COMPARISONS, Flow, by_value, scalar, sets_size, unchanged, unchanged_or
from trtcheck.graph.inputs import integers
from trtcheck.graph.inputs.masks import mask_fact
from trtcheck.graph.inputs.uses import Input, Use, linear_step, uses_of
from trtcheck.graph.values import dtype_of, is_bool, is_float

_POSITIVE, _WITHIN_ONE = (0.01, 100.0), (-1.0, 1.0)
# By operator and slot, where its result is a number. An open end is cut at 100, and kept 0.01 from a pole.
_FLOAT_DOMAINS = {
    **{(name, 0): _POSITIVE for name in ("Log", "Sqrt", "Reciprocal", "ReduceLogSum")},
    ("Div", 1): _POSITIVE, ("Mod", 1): _POSITIVE, ("BatchNormalization", 4): _POSITIVE,
    ("QuantizeLinear", 1): (0.01, 1.0), ("DequantizeLinear", 1): (0.01, 1.0),
    ("Asin", 0): _WITHIN_ONE, ("Acos", 0): _WITHIN_ONE, ("Atanh", 0): (-0.99, 0.99), ("Acosh", 0): (1.0, 100.0),
    ("Bernoulli", 0): UNIT, ("Dropout", 1): (0.0, 0.9), ("NonMaxSuppression", 3): UNIT, ("NonMaxSuppression", 4): UNIT,
}  # fmt: skip
_INTEGER_DOMAINS = {("Div", 1): (1, 100), ("Mod", 1): (1, 100), ("BitShift", 1): (0, 7), ("Pow", 1): (0, 4)}
_MOST_CONSTANTS = 12
_USUAL_REACH = 2.0  # Normal values fall on both sides of a smaller threshold anyway.


def input_facts(flow: Flow) -> dict[str, InputFact]:
    facts = {}
    for value in flow.inputs:
        if value in flow.shape_inputs or dtype_of(value) not in DTYPES:
            continue
        given = Input(flow, value)
        found = (rule(given) for rule in (_FLOAT_RULES if given.is_float else _INTEGER_RULES))
        if fact := _with_constants(given, next(filter(None, found), None) or given.by_name):
            facts[given.name] = fact
    return facts


def _domain(given: Input) -> InputFact | None:
    """Gives the range that suits all the operators, or else the first."""
    ranges, operators = [], []
    for use in given.uses:
        domain: Range | None = None if given.is_float else _INTEGER_DOMAINS.get(use.place)
        if not domain and (given.is_float or is_float(use.operand)):
            domain = _FLOAT_DOMAINS.get(use.place)
        if use.place == ("Pow", 0) and is_float(use.other):
            exponent = scalar(use.other)
            domain = _POSITIVE if exponent is None or exponent < 0 or not exponent.is_integer() else None
        if domain:
            ranges.append([float(f"{end:.6g}") for end in use.range_for(*domain)])
            operators.append(use.node.op_type)
    if not ranges:
        return None
    low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
    if low > high:
        low, high = ranges[0]
    if not given.is_float and math.ceil(low) > math.floor(high):
        return None
    if not given.is_float and operators[0] in ("Div", "Mod"):
        return InputFact("is a divisor", range=(low, high))
    return InputFact(f"feeds {'an' if operators[0].startswith('A') else 'a'} {operators[0]}", range=(low, high))


def _sampled(given: Input) -> InputFact | None:
    """Finds places in an image."""
    for use in given.uses:
        if use.place == ("GridSample", 1):
            return InputFact("is a sampling grid", range=use.range_for(-1, 1), other_range=use.range_for(-1.5, 1.5))
        if use.place == ("RoiAlign", 1):
            return _regions(given, use)
    return None


def _regions(given: Input, use: Use) -> InputFact:
    """Boxes lie all over the feature map. Where its size is not known, they lie all over the image."""
    features = use.node.inputs[0]
    inputs = given.flow.signature.inputs
    cell = 1 / abs((use.node.attributes.get_float("spatial_scale") or 1.0) * use.scale)
    area: Sequence[Extent | None] = [given.extent(features, axis) for axis in (3, 2)]
    if not all(area):
        image = next((name for name, spec in inputs.items() if len(spec.shape or ()) == 4), None)
        area, cell = ([(image, 3), (image, 2)], 1 / abs(use.scale)) if image else ([32, 32], cell)
    images = given.same_axis(features, 0)
    return InputFact("goes into a RoiAlign", "boxes", range=(0.0, cell), limit=images, area=tuple(filter(None, area)))


def _suppressed(given: Input) -> InputFact | None:
    """Finds boxes, and the classes by which torchvision's batched NMS moves them apart."""
    shifts = unchanged_or("Add") if given.is_float else unchanged_or("Add", "Mul")
    if not any((node.op_type, slot) == ("NonMaxSuppression", 0) for node, slot in given.flow.uses(given.value, shifts)):
        return None
    if given.is_float and given.shape[-1:] == (4,):
        return InputFact("goes into a NonMaxSuppression", "boxes", range=UNIT, other_range=PIXELS)
    is_class = given.rank == 1 and given.shape != (2,) and not given.is_float
    return InputFact("keeps classes of boxes apart", range=(0, 2)) if is_class else None


def _timestep(given: Input) -> InputFact | None:
    """Finds one number for each row, whose sines at many frequencies embed it."""
    if given.is_bool or given.spec.shape is None or set(given.shape[1:]) - {1}:
        return None
    for use in given.uses:
        if use.node.op_type not in ("Mul", "Div", "MatMul", "Einsum") or linear_step(use.node, use.slot):
            continue
        waves = (reader.node.op_type for reader in uses_of(given.flow, use.node.outputs[0]))
        if {"Sin", "Cos"}.intersection(waves):
            if not given.is_float:
                return InputFact("is a timestep", range=(0, 999))
            return InputFact("is a timestep", range=UNIT, other_range=STEPS if abs(use.scale) < 100 else None)
    return None


def _sets_sizes(given: Input) -> bool:
    def grows(node: ir.Node, slot: int) -> bool:
        return by_value(node, slot) and node.op_type not in COMPARISONS | {"ArgMax", "ArgMin", "TopK", "NonZero"}

    unbounded = ("Range", "ConstantOfShape", "Expand", "Tile", "Resize", "Pad", "Loop")
    return any(
        sets_size(node, slot) and node.op_type in unbounded for node, slot in given.flow.uses(given.value, grows)
    )


def _image_size(given: Input) -> InputFact | None:
    """Finds a height and a width, which a result is resized or boxes are scaled to."""
    if given.is_bool or given.rank > 2 or given.shape[-1:] != (2,):
        return None
    named = given.by_name and given.by_name.range == IMAGE_SIZES
    if any(use.place == ("Resize", 3) and use.scale == 1 for use in given.uses) or (named and _sets_sizes(given)):
        return InputFact("is the size of a result", range=(32, 320), is_whole=True)
    scales = any(use.node.op_type == "Mul" and use.other in given.flow.inexact & given.flow.data for use in given.uses)
    if scales and not given.is_float:
        return InputFact("is an image's size", range=IMAGE_SIZES, is_whole=True)
    return None


def _count(given: Input) -> InputFact | None:
    if not given.is_bool and _sets_sizes(given):
        return InputFact(
            "decides the size of a result", range=(1, 8), other_range=None if is_small(given.spec) else (0, 8)
        )
    return None


def _scale(given: Input) -> InputFact | None:
    is_knob = given.spec.shape is not None and -1 not in given.shape and math.prod(given.shape) <= 8
    if is_knob and _sets_sizes(given):
        return InputFact("scales the size of a result", range=(0.1, 1.2))
    return None


def _blend(given: Input) -> InputFact | None:
    """Finds the flag in `flag * a + (1 - flag) * b`."""
    is_complemented = any(use.node.op_type == "Mul" and (use.scale, use.offset) == (-1, 1) for use in given.uses)
    if is_complemented and (is_small(given.spec) or is_named(given.name, "masks?")):
        return InputFact("blends two values", range=UNIT)
    return None


_FLOAT_RULES = (mask_fact, _domain, _sampled, _suppressed, _image_size, _scale, _timestep, _blend)
_INTEGER_RULES = (
    integers.positions, integers.offsets, integers.index, mask_fact, integers.length, _domain, _image_size,
    _suppressed, _count, _timestep, _blend,
)  # fmt: skip


def _with_constants(given: Input, fact: InputFact | None) -> InputFact | None:
    """Adds the values that make each comparison with a constant come out both ways."""
    if given.is_bool or (fact and fact.kind != "values"):
        return fact
    equal, beside = set[float](), set[float]()
    is_label = given.flow.downstream([given.value], unchanged).isdisjoint(given.flow.outputs)
    for use in given.uses:
        if is_bool(use.operand):  # After a Cast to bool it has been compared.
            continue
        constant = _compared_with(use)
        value = math.nan if constant is None else float(f"{use.source_of(constant):.12g}")
        if not math.isfinite(value):
            passes_on = unchanged(use.node, use.slot) or linear_step(use.node, use.slot)
            is_label &= bool(passes_on) or not by_value(use.node, use.slot)
        elif use.node.op_type in COMPARISONS - {"Equal"}:
            is_label, beside = False, beside | _around(given.spec, value)
        elif given.is_float or value.is_integer():
            equal.add(value)
    low, high = (fact and not is_label and fact.range) or DTYPES[given.spec.dtype].limits
    equal = {value for value in equal if low <= value <= high}
    if is_label and equal:
        # For the other side: a sample rate's half, or else 0 or the next label.
        top = max(equal)
        others = (value for value in (top // 2 if top > 1000 else 0, top + 1) if value not in equal and value <= high)
        return InputFact("is compared with constants", values=tuple(sorted({*equal, next(others, top)})))
    constants = tuple(value for value in sorted(equal | beside) if low <= value <= high)[:_MOST_CONSTANTS]
    return dataclasses.replace(fact or InputFact(""), constants=constants) if constants else fact


def _around(spec: TensorSpec, threshold: float) -> set[float]:
    if not DTYPES[spec.dtype].is_float:
        return {math.floor(threshold) + side for side in (-1, 0, 1)}
    is_rare = is_small(spec) or abs(threshold) > _USUAL_REACH
    return {float(f"{threshold + side * (abs(threshold) or 1) / 4:.4g}") for side in (-1, 1) if is_rare}


def _compared_with(use: Use) -> float | None:
    if use.node.op_type in COMPARISONS:
        return scalar(use.other)
    return 0.0 if use.node.op_type in CASTS and use.slot == 0 and is_bool(use.node.outputs[0]) else None
