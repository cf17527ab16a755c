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
from trtcheck.judge.precision import CONFIGURATION, Decision, Sizes, decide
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


def _flagged(target: Target) -> frozenset[str] | None:
    """Gives what the trtexec command says of the precision. Its file is needed unless `precision` is set."""
    try:
        command = trtexec.command_of(target)
    except (ConfigError, LoadError) as error:
        if target.settings.precision:
            return None
        raise ConfigError(
            f"{error} To test without the file that `build.trtexec` names, set `precision` under {target.where()}."
        ) from None
    return command.stated_precisions if command and not target.is_candidate else None


class Evidence:
    """All that tells how an engine computes, without running it."""

    def __init__(self, target: Target, runtime: Runtime, reference: ReferenceSource | None) -> None:
        from trtcheck.graph import weights
        from trtcheck.graph.arithmetic import arithmetic_of
        from trtcheck.graph.flow import Flow

        self._target, self._facts, self._reference = target, runtime.facts, reference
        own, self._outputs = runtime.arithmetic(), _halves(runtime.signature.outputs)
        edges = {*_halves(runtime.signature.inputs).values(), *self._outputs.values()}
        self._shown = {"the engine": dataclasses.replace(own, precisions=own.precisions | edges)}
        path = target.settings.build_from
        if path and Path(path).exists() and not target.is_candidate:
            self._shown["build_from"] = arithmetic_of(Flow(weights.load(Path(path), target.settings.operators)[0]))
        if reference:
            self._shown["the ONNX" if target.reference == target.onnx else "the reference"] = reference.arithmetic
        named = precisions.from_file_name(target.engine)
        self._said = {"the trtexec command": _flagged(target), "the file's name": [named] if named else None}

    def decision(self, behaviour: str) -> Decision:
        shown = {sign: arithmetic.precisions for sign, arithmetic in self._shown.items()}
        return decide(self._target.settings.precision, shown, self._said, lambda: behaviour, self._sizes)

    def precision(self, decision: Decision) -> EnginePrecision:
        shown = precisions.combined([*self._shown.values(), Arithmetic(precisions=decision.precisions)])
        if self._target.is_candidate:  # Its own types leave no doubt, and the CPU has no TF32.
            float32, source = "fp32", "from the engine"
        else:
            float32, source = precisions.DEFAULT, "assumed"
        if decision.sign:
            source = "configured" if decision.sign == CONFIGURATION else f"from {decision.sign}"
        name = precisions.coarsest(decision.precisions) or float32
        return EnginePrecision(name, source, shown, float32, self._outputs)

    def _sizes(self) -> Sizes:
        if not (self._facts and self._reference):
            return Sizes()
        return Sizes(self._facts.weight_bytes or self._facts.file_bytes, self._reference.weight_bytes())


def _halves(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    told = {name: DTYPES[spec.dtype].precision or "" for name, spec in specs.items()}
    return {name: precision for name, precision in told.items() if precision in precisions.HALVES}
