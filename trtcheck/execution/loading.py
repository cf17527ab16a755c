"""From a target to its runtime, its rules and its precision, as its configuration says.

pytest's process imports this module too, so ONNX and the runtimes are imported only where they are used.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from trtcheck.cases.infer import check_tensor_names
from trtcheck.config import trtexec
from trtcheck.config.settings import OutputRule, Target
from trtcheck.core import DTYPES, ReferenceSource, Runtime, TensorSpec
from trtcheck.core import precision as precisions
from trtcheck.core.errors import ConfigError, LoadError
from trtcheck.core.precision import Arithmetic, EnginePrecision
from trtcheck.execution.stages import LOADING
from trtcheck.judge.metrics import metric_named
from trtcheck.worker.messages import STARTING, announce


def load_runtime(target: Target, *, with_torch: bool = False) -> Runtime:
    """The libraries are imported before the stage begins, since that is not the engine's time."""
    target.require_trust()
    settings = target.settings
    runtime: Runtime
    if target.is_candidate:
        from trtcheck.runtimes.candidate import Candidate

        announce(LOADING)
        runtime = Candidate(target.engine, settings.profiles, target.where("profiles"), settings.operators)
    else:
        from trtcheck.runtimes.tensorrt.engine import Engine, EngineWithoutTorch, warm_up

        warm_up()
        announce(LOADING)
        runtime = (Engine if with_torch else EngineWithoutTorch)(
            target.engine,
            plugins=settings.plugins,
            allow_host_code=settings.allow_host_code,
            kernel_specialization=settings.kernel_specialization,
            partly_written=[name for name, rule in settings.outputs.items() if rule.partly_written],
            modified=[name for name, rule in settings.inputs.items() if rule.modified],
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


def _flagged(target: Target) -> frozenset[str]:
    """Gives the precisions of the trtexec command. Its file is needed unless `precision` is set."""
    try:
        command = trtexec.command_of(target)
    except (ConfigError, LoadError) as error:
        if target.settings.precision:
            return frozenset()
        raise ConfigError(
            f"{error} To test without the file that `build.trtexec` names, set `precision` under {target.where()}."
        ) from None
    return command.precisions if command and not target.is_candidate else frozenset()


def precision_of(target: Target, runtime: Runtime, reference: ReferenceSource | None) -> EnginePrecision:
    from trtcheck.graph import weights
    from trtcheck.graph.arithmetic import arithmetic_of
    from trtcheck.graph.flow import Flow

    def halves(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
        told = {name: DTYPES[spec.dtype].precision or "" for name, spec in specs.items()}
        return {name: precision for name, precision in told.items() if precision in precisions.HALVES}

    path, told = None if target.is_candidate else target.settings.build_from, target.settings.precision
    own, outputs = runtime.arithmetic(), halves(runtime.signature.outputs)
    edges = {*halves(runtime.signature.inputs).values(), *outputs.values()}
    named = precisions.from_file_name(target.engine)
    built_from = (
        arithmetic_of(Flow(weights.load(Path(path), target.settings.operators)[0]))
        if path and Path(path).exists()
        else Arithmetic()
    )
    signs = {
        "the engine": dataclasses.replace(own, precisions=own.precisions | edges),
        "build_from": built_from,
        "the ONNX" if target.reference == target.onnx else "the reference": reference.arithmetic
        if reference
        else Arithmetic(),
        "the trtexec command": Arithmetic(precisions=_flagged(target)),
        "the file's name": Arithmetic(precisions=frozenset([named] if named else [])),
    }
    shown = precisions.combined(signs.values())
    float32 = "fp32" if target.is_candidate else precisions.DEFAULT
    name = told or precisions.coarsest(shown.precisions) or float32
    source = next((f"from {sign}" for sign, seen in signs.items() if name in seen.precisions), None)
    source = "configured" if told else source or ("from the engine" if target.is_candidate else "assumed")
    return EnginePrecision(name, source, shown, float32, outputs)
