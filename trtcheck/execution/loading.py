"""From a target to its runtime, its rules and its precision, as its configuration says.

pytest's process imports this module too, so ONNX and the runtimes are imported only where they are used.
"""

import dataclasses
from pathlib import Path

from trtcheck.cases.infer import check_tensor_names
from trtcheck.compare.metrics import metric_named
from trtcheck.config.settings import OutputRule, Target
from trtcheck.core import DTYPES, ReferenceSource, Runtime
from trtcheck.core import precision as precisions
from trtcheck.core.errors import ConfigError
from trtcheck.core.precision import EnginePrecision
from trtcheck.execution.stages import LOADING
from trtcheck.worker.messages import STARTING, announce


def load_runtime(target: Target) -> Runtime:
    """The libraries are imported before the stage begins, since that is not the engine's time."""
    settings = target.settings
    runtime: Runtime
    if target.is_candidate:
        from trtcheck.runtimes.candidate import Candidate

        announce(LOADING)
        runtime = Candidate(target.engine, settings.profiles, target.where("profiles"))
    else:
        from trtcheck.runtimes.tensorrt.engine import Engine, warm_up

        warm_up()
        announce(LOADING)
        runtime = Engine(
            target.engine,
            plugins=settings.plugins,
            allow_host_code=settings.allow_host_code,
            kernel_specialization=settings.kernel_specialization,
        )
    announce(STARTING)
    check_tensor_names(target, runtime.signature)
    return runtime


def output_rules(target: Target, runtime: Runtime) -> dict[str, OutputRule]:
    """NaN and infinity on the way in may come out anywhere."""
    rules = {name: target.settings.outputs.get(name, OutputRule()) for name in runtime.signature.outputs}
    for name, rule in rules.items():
        try:
            metric_named(rule.compare)
        except ConfigError as error:
            raise ConfigError(f"{target.where('outputs', name, 'compare')}: {error}") from None
    if any(rule.non_finite for rule in target.settings.inputs.values()):
        return {name: dataclasses.replace(rule, non_finite=True) for name, rule in rules.items()}
    return rules


def precision_of(target: Target, runtime: Runtime, reference: ReferenceSource | None) -> EnginePrecision:
    from trtcheck.graph import model as models
    from trtcheck.graph.flow import Flow
    from trtcheck.graph.outputs import graph_precisions
    from trtcheck.graph.rounding import calibrated_ranges

    path = None if target.is_candidate else target.settings.build_from
    source = Flow(models.load(Path(path))) if path and Path(path).exists() else None
    edges = (*runtime.signature.inputs.values(), *runtime.signature.outputs.values())
    halves = {DTYPES[spec.dtype].precision or "" for spec in edges if spec.dtype in ("float16", "bfloat16")}
    signs = {
        "the engine": runtime.precisions() | halves,
        "build_from": graph_precisions(source) if source else set(),
        "the ONNX": set(reference.precisions if reference else ()),
        "the file's name": set(filter(None, [precisions.from_file_name(target.engine.stem)])),
    }
    seen = frozenset[str]().union(*signs.values())
    name = target.settings.precision or precisions.coarsest(seen) or precisions.DEFAULT
    told_by = next((f"from {sign}" for sign, shown in signs.items() if name in shown), "assumed")
    ranges = calibrated_ranges(source) if source else runtime.calibrated_ranges()
    return EnginePrecision(name, "configured" if target.settings.precision else told_by, seen, ranges)
