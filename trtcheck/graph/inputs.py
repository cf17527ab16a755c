"""What the graph says about the values that each input may hold. The first rule that fits an input decides."""

import dataclasses
import math
from collections.abc import Sequence

from onnx import NodeProto

from trtcheck.core import DTYPES, InputFact, TensorSpec, fact_from_name, is_named
from trtcheck.core.facts import IMAGE_SIZES, PIXELS, STEPS, UNIT, Extent, is_small
from trtcheck.graph import integers
from trtcheck.graph.flow import CASTS, COMPARISONS, Flow, by_value, sets_size, unchanged
from trtcheck.graph.masks import mask_fact
from trtcheck.graph.uses import Use, input_axis, linear_step, uses_of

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
    for name, spec in flow.signature.inputs.items():
        if name in flow.shape_inputs or spec.dtype not in DTYPES:
            continue
        uses = uses_of(flow, name)
        rules = _FLOAT_RULES if flow.is_float(name) else _INTEGER_RULES
        fact = next((fact for rule in rules if (fact := rule(flow, spec, uses))), None) or fact_from_name(spec)
        if fact := _with_constants(flow, spec, uses, fact):
            facts[name] = fact
    return facts


def _mask(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    return mask_fact(flow, spec)


def _domain(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """What suits all the operators, or else the first."""
    is_float, found = flow.is_float(spec.name), []
    for use in uses:
        domain = (_FLOAT_DOMAINS if is_float else _INTEGER_DOMAINS).get(use.place)
        if not domain and use.place in _FLOAT_DOMAINS and flow.is_float(use.node.input[use.slot]):
            domain = _FLOAT_DOMAINS[use.place]
        if use.place == ("Pow", 0) and flow.is_float(use.node.input[1]):
            exponent = flow.scalar(use.node.input[1])
            domain = _POSITIVE if exponent is None or exponent < 0 or not exponent.is_integer() else None
        if domain:
            found.append((sorted(float(f"{use.source_of(end):.6g}") for end in domain), use.node.op_type))
    if not found:
        return None
    shared = max(low for (low, _), _ in found), min(high for (_, high), _ in found)
    (low, high), operator = shared if shared[0] <= shared[1] else found[0][0], found[0][1]
    if not is_float and math.ceil(low) > math.floor(high):
        return None
    is_divisor = not is_float and operator in ("Div", "Mod")
    return InputFact(
        "is a divisor" if is_divisor else f"feeds {'an' if operator[0] == 'A' else 'a'} {operator}", range=(low, high)
    )


def _sampled(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """Places in an image."""
    for use in uses:
        if use.place == ("GridSample", 1):
            low, high, beyond_low, beyond_high = map(use.source_of, (-1, 1, -1.5, 1.5))
            inside, beyond = (min(low, high), max(low, high)), sorted((beyond_low, beyond_high))
            return InputFact("is a sampling grid", range=inside, other_range=(beyond[0], beyond[1]))
        if use.place == ("RoiAlign", 1):
            return _regions(flow, use)
    return None


def _regions(flow: Flow, use: Use) -> InputFact:
    """Boxes lie all over the feature map. Where its size is not known, they lie all over the image."""
    features = flow.specs.get(use.node.input[0]) or TensorSpec("", "", None)
    cell = 1 / abs(next((entry.f for entry in use.node.attribute if entry.name == "spatial_scale"), 1.0) * use.scale)
    sides = [features.shape[axis] if features.shape else -1 for axis in (3, 2)]
    area: Sequence[Extent | None] = [
        side if side > 0 else input_axis(flow, features, axis) for side, axis in zip(sides, (3, 2), strict=True)
    ]
    if not all(area):
        image = next((name for name, spec in flow.signature.inputs.items() if len(spec.shape or ()) == 4), None)
        area, cell = ([(image, 3), (image, 2)], 1 / abs(use.scale)) if image else ([32, 32], cell)
    images = input_axis(flow, features, 0)
    return InputFact("goes into a RoiAlign", "boxes", range=(0.0, cell), limit=images, area=tuple(filter(None, area)))


def _suppressed(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """Boxes, and the classes by which torchvision's batched NMS moves them apart."""

    def shifts(node: NodeProto, slot: int) -> bool:
        return unchanged(node, slot) or node.op_type in (("Add",) if flow.is_float(spec.name) else ("Add", "Mul"))

    if not any((node.op_type, slot) == ("NonMaxSuppression", 0) for node, slot in flow.uses(spec.name, shifts)):
        return None
    if flow.is_float(spec.name) and spec.shape and spec.shape[-1] == 4:
        return InputFact("goes into a NonMaxSuppression", "boxes", range=UNIT, other_range=PIXELS)
    is_class = len(spec.shape or ()) == 1 and spec.shape != (2,) and not flow.is_float(spec.name)
    return InputFact("keeps classes of boxes apart", range=(0, 2)) if is_class else None


def _timestep(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """One number for each row, whose sines at many frequencies embed it."""
    shape = spec.shape if spec.shape is not None else (-1, -1)
    if spec.dtype == "bool" or math.prod(map(abs, shape[1:])) != 1 or -1 in shape[1:]:
        return None
    for use in uses:
        if use.node.op_type not in ("Mul", "Div", "MatMul", "Einsum") or linear_step(flow, use.node, use.slot):
            continue
        waves = (reader.node.op_type for reader in uses_of(flow, use.node.output[0]))
        if {"Sin", "Cos"}.intersection(waves):
            if not flow.is_float(spec.name):
                return InputFact("is a timestep", range=(0, 999))
            return InputFact("is a timestep", range=UNIT, other_range=STEPS if abs(use.scale) < 100 else None)
    return None


def _sizes_set_by(flow: Flow, name: str) -> bool:
    def grows(node: NodeProto, slot: int) -> bool:
        return by_value(node, slot) and node.op_type not in COMPARISONS | {"ArgMax", "ArgMin", "TopK", "NonZero"}

    unbounded = ("Range", "ConstantOfShape", "Expand", "Tile", "Resize", "Pad", "Loop")
    return any(sets_size(node, slot) and node.op_type in unbounded for node, slot in flow.uses(name, grows))


def _image_size(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """A height and a width, which a result is resized or boxes are scaled to."""
    if spec.dtype == "bool" or not spec.shape or len(spec.shape) > 2 or spec.shape[-1] != 2:
        return None
    named = (fact := fact_from_name(spec)) and fact.range == IMAGE_SIZES
    if any(use.place == ("Resize", 3) and use.scale == 1 for use in uses) or (named and _sizes_set_by(flow, spec.name)):
        return InputFact("is the size of a result", range=(32, 320), is_whole=True)
    scales = any(use.node.op_type == "Mul" and use.node.input[1 - use.slot] in flow.inexact & flow.data for use in uses)
    if scales and not flow.is_float(spec.name):
        return InputFact("is an image's size", range=IMAGE_SIZES, is_whole=True)
    return None


def _count(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    if spec.dtype != "bool" and _sizes_set_by(flow, spec.name):
        return InputFact("decides the size of a result", range=(1, 8), other_range=None if is_small(spec) else (0, 8))
    return None


def _scale(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    is_knob = spec.shape is not None and -1 not in spec.shape and math.prod(spec.shape) <= 8
    if is_knob and _sizes_set_by(flow, spec.name):
        return InputFact("scales the size of a result", range=(0.1, 1.2))
    return None


def _blend(flow: Flow, spec: TensorSpec, uses: Sequence[Use]) -> InputFact | None:
    """As in `flag * a + (1 - flag) * b`."""
    is_complemented = any(use.node.op_type == "Mul" and (use.scale, use.offset) == (-1, 1) for use in uses)
    if is_complemented and (is_small(spec) or is_named(spec.name, "masks?")):
        return InputFact("blends two values", range=UNIT)
    return None


_FLOAT_RULES = (_mask, _domain, _sampled, _suppressed, _image_size, _scale, _timestep, _blend)
_INTEGER_RULES = (
    integers.positions, integers.offsets, integers.index, _mask, integers.length, _domain, _image_size,
    _suppressed, _count, _timestep, _blend,
)  # fmt: skip


def _with_constants(flow: Flow, spec: TensorSpec, uses: Sequence[Use], fact: InputFact | None) -> InputFact | None:
    """The values that make each comparison with a constant come out both ways."""
    if spec.dtype == "bool" or (fact and fact.kind != "values"):
        return fact
    equal, beside = set[float](), set[float]()
    is_label = not flow.downstream([spec.name], unchanged) & set(flow.signature.outputs)
    # After a Cast to bool it has been compared.
    for use in (use for use in uses if not flow.is_bool(use.node.input[use.slot])):
        constant = _compared_with(flow, use)
        if constant is None or not math.isfinite(value := float(f"{use.source_of(constant):.12g}")):
            passes_on = unchanged(use.node, use.slot) or linear_step(flow, use.node, use.slot)
            is_label &= bool(passes_on) or not by_value(use.node, use.slot)
        elif use.node.op_type in COMPARISONS - {"Equal"}:
            is_label, beside = False, beside | _around(spec, value)
        elif flow.is_float(spec.name) or value.is_integer():
            equal.add(value)
    low, high = (fact and not is_label and fact.range) or DTYPES[spec.dtype].limits
    if is_label and (equal := {value for value in equal if low <= value <= high}):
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


def _compared_with(flow: Flow, use: Use) -> float | None:
    if use.node.op_type in COMPARISONS:
        return flow.scalar(use.node.input[1 - use.slot])
    return 0.0 if use.node.op_type in CASTS and use.slot == 0 and flow.is_bool(use.node.output[0]) else None
