"""Where an engine's names, dtypes, ranks and fixed sizes disagree with a graph's."""

from collections.abc import Iterator

from trtcheck.config.settings import Settings
from trtcheck.core import DTYPES, Bounds, Profile, Signature, TensorSpec, suggest


def differences(
    profile: Profile, graph: Signature, settings: Settings, *, dtypes: bool = True, other: str = "the ONNX"
) -> Iterator[str]:
    engine = profile.signature
    for side, ours, theirs in (("input", engine.inputs, graph.inputs), ("output", engine.outputs, graph.outputs)):
        spare = [name for name in ours if name not in theirs and name not in settings.ignored]
        for name in theirs:
            if name not in ours:
                yield f"{side} {name!r} is missing from the engine. {suggest(name, spare) if spare else ''}".rstrip()
        for name in spare:
            yield f"{side} {name!r} is not in {other}"
        for name, spec in ours.items():
            if name not in theirs:
                continue
            bounds = profile.bounds[name] if side == "input" and not spec.is_shape else None
            wrong_dtype = dtypes and _dtype_problem(spec, theirs[name], settings.precision)
            if problem := wrong_dtype or _shape_problem(spec, theirs[name], bounds):
                yield f"{side} {name!r} is {spec} in the engine and {theirs[name]} in {other}: {problem}"


def _dtype_problem(ours: TensorSpec, theirs: TensorSpec, precision: str | None) -> str | None:
    if ours.dtype == theirs.dtype:
        return None
    if theirs.dtype != "float32" or ours.dtype not in ("float16", "bfloat16"):
        return "another dtype"
    wanted = DTYPES[ours.dtype].precision
    return None if precision == wanted else f'another dtype. If that is meant, set precision = "{wanted}"'


def _shape_problem(ours: TensorSpec, theirs: TensorSpec, bounds: Bounds | None) -> str | None:
    if ours.shape is None or theirs.shape is None:
        return None
    if len(ours.shape) != len(theirs.shape):
        return "another rank"
    for axis, (size, fixed) in enumerate(zip(ours.shape, theirs.shape, strict=True)):
        # An output size that TensorRT leaves open is no disagreement; `accuracy` sees what it comes to.
        low, high = (bounds.min[axis], bounds.max[axis]) if bounds else (size, size)
        if fixed >= 0 and high >= 0 and not low == high == fixed:
            return f"axis {axis} is {low if low == high else f'{low} to {high}'}, not {fixed}"
    return None
