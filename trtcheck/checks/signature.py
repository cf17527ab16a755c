"""signature: the engine's names, dtypes, ranks and fixed sizes agree with the ONNX."""

from collections.abc import Iterator

from trtcheck.core import DTYPES, Bounds, Profile, Signature, TensorSpec
from trtcheck.core.errors import suggest
from trtcheck.execution.describing import reference_signature
from trtcheck.harness.kinds import PlainCheck
from trtcheck.harness.run import CheckRun, Failed


class SignatureCheck(PlainCheck):
    name = "signature"
    needs_reference = gates_recording = True

    def run(self, run: CheckRun) -> None:
        assert run.target.reference
        ignored = {name for name, rule in run.target.settings.outputs.items() if rule.ignore}
        graph = run.ask(reference_signature, run.target.reference)
        if lines := list(differences(run.signature, graph, run.profile, run.target.settings.precision, ignored)):
            raise Failed("the engine and its ONNX disagree", *lines, f"Was it built from {run.target.reference}?")


def differences(
    engine: Signature, graph: Signature, profile: Profile, precision: str | None, ignored: set[str]
) -> Iterator[str]:
    for side, ours, theirs in (("input", engine.inputs, graph.inputs), ("output", engine.outputs, graph.outputs)):
        spare = [name for name in ours if name not in theirs and name not in ignored]
        for name in theirs:
            if name not in ours:
                yield f"{side} {name!r} is missing from the engine. {suggest(name, spare) if spare else ''}".rstrip()
        yield from (f"{side} {name!r} is not in the ONNX" for name in spare)
        for name, spec in ours.items():
            bounds = profile.bounds[name] if side == "input" and not spec.is_shape else None
            if name in theirs and (problem := _difference(spec, theirs[name], bounds, precision)):
                yield f"{side} {name!r} is {spec} in the engine and {theirs[name]} in the ONNX: {problem}"


def _difference(ours: TensorSpec, theirs: TensorSpec, bounds: Bounds | None, precision: str | None) -> str | None:
    if ours.dtype != theirs.dtype:
        narrowed = theirs.dtype == "float32" and ours.dtype in ("float16", "bfloat16")
        wanted = DTYPES[ours.dtype].precision
        if not narrowed:
            return "another dtype"
        if precision != wanted:
            return f'another dtype. If that is meant, set precision = "{wanted}"'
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
