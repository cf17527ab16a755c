"""From a target to its runtime and its reference, set up as its configuration says."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from trtcheck.cases.infer import check_tensor_names, infer_space
from trtcheck.cases.space import Space
from trtcheck.config.settings import OutputRule, Target
from trtcheck.core import precision as precisions
from trtcheck.core.dtypes import DTYPES
from trtcheck.core.errors import LoadError
from trtcheck.core.protocols import Runtime
from trtcheck.core.specs import Profile
from trtcheck.graph import model as models
from trtcheck.graph.flow import Flow
from trtcheck.graph.outputs import graph_precisions
from trtcheck.graph.rounding import calibrated_ranges

if TYPE_CHECKING:
    from trtcheck.references.onnx import Reference


def load_runtime(target: Target, about_to_load: Callable[[], None] = lambda: None) -> Runtime:
    """`about_to_load` is called once the libraries are imported, which is not the engine's time."""
    settings = target.settings
    runtime: Runtime
    if target.is_candidate:
        from trtcheck.runtimes.candidate import Candidate

        about_to_load()
        runtime = Candidate(target.engine, settings.profiles, target.where("profiles"))
    else:
        from trtcheck.runtimes.tensorrt.engine import Engine, warm_up

        warm_up()
        about_to_load()
        runtime = Engine(
            target.engine,
            plugins=settings.plugins,
            allow_host_code=settings.allow_host_code,
            kernel_specialization=settings.kernel_specialization,
        )
    check_tensor_names(target, runtime.signature)
    return runtime


def output_rules(target: Target, runtime: Runtime) -> dict[str, OutputRule]:
    """NaN and infinity on the way in may come out anywhere."""
    rules = {name: target.settings.outputs.get(name, OutputRule()) for name in runtime.signature.outputs}
    if any(rule.non_finite for rule in target.settings.inputs.values()):
        return {name: dataclasses.replace(rule, non_finite=True) for name, rule in rules.items()}
    return rules


def _source_graph(target: Target, runtime: Runtime) -> Flow | None:
    """The graph that the engine was made from, where that is not the reference."""
    if target.is_candidate:
        return None
    source = target.settings.build_from
    return _flow_of(Path(source), Path(source).stat().st_mtime_ns) if source and Path(source).exists() else None


@functools.lru_cache(maxsize=1)
def _flow_of(path: Path, modified: int) -> Flow:
    return Flow(models.load(path))


def _evidence(target: Target, runtime: Runtime, reference: Reference | None) -> dict[str, set[str]]:
    edges = (*runtime.signature.inputs.values(), *runtime.signature.outputs.values())
    halves = {DTYPES[spec.dtype].precision or "" for spec in edges if spec.dtype in ("float16", "bfloat16")}
    return {
        "the engine": runtime.precisions() | halves,
        "build_from": graph_precisions(source) if (source := _source_graph(target, runtime)) else set(),
        "the ONNX": reference._own_precisions if reference else set(),
        "the file's name": set(filter(None, [precisions.from_file_name(target.engine.stem)])),
    }


def precision_of(target: Target, runtime: Runtime, reference: Reference | None) -> tuple[str, str]:
    """The engine's compute precision, and what tells it."""
    if target.settings.precision:
        return target.settings.precision, "configured"
    evidence = _evidence(target, runtime, reference)
    found = precisions.coarsest(set().union(*evidence.values()))
    if not found:
        return precisions.DEFAULT, "assumed"
    return found, next(f"from {source}" for source, seen in evidence.items() if found in seen)


def load_reference(target: Target, runtime: Runtime) -> Reference:
    from trtcheck.references.onnx import Reference

    assert target.onnx
    reference = Reference(target.onnx, device=target.settings.reference_device)
    reference._expect(
        precision_of(target, runtime, reference)[0],
        frozenset().union(*_evidence(target, runtime, reference).values()),
        calibrated_ranges(source) if (source := _source_graph(target, runtime)) else runtime.calibrated_ranges(),
        output_rules(target, runtime),
    )
    return reference


def space_of(target: Target | None, profile: Profile, reference: Reference | None) -> Space:
    if not reference:
        return infer_space(profile, target=target, gentle=True)
    if set(reference.signature.inputs) != set(profile.bounds):
        raise LoadError(
            f"{reference.path} takes {', '.join(reference.signature.inputs)}, but the engine takes "
            f"{', '.join(profile.bounds)}. Name the ONNX file that the engine was built from."
        )
    # Beyond its calibration a quantized engine clips, which a float graph cannot foretell.
    gentle = bool(reference._rounding.quantize)
    return infer_space(profile, reference.signature, reference._input_facts, target, gentle)
