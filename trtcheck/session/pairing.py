"""An engine, its reference and its precision, and the evidence that decides them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trtcheck.config import trtexec
from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Arithmetic, ConfigError, EnginePrecision, LoadError, TensorSpec, nearby
from trtcheck.core import precision as precisions
from trtcheck.judge.precision import CONFIGURATION, Decision, Sizes, decide
from trtcheck.references.source import ReferenceSource
from trtcheck.runtimes.protocols import Runtime

ASSUMED = "assumed"


@dataclass(frozen=True)
class Pairing:
    """Holds what `Session.settle` has decided for an engine."""

    target: Target
    """It has the reference that the engine is left with, or else the reason why there is none."""
    precision: EnginePrecision
    reference_runtime: str


def confirmed(target: Target, disagreement: str) -> Target:
    """Drops a reference that was guessed from the names, if the signatures disagree."""
    if not (disagreement and target.reference):
        return target
    why = f"{nearby(target.reference)} has a similar name, but does not fit ({disagreement.rstrip('.')})."
    return target.without_reference(f"{why} Set `onnx` under {target.where()}.", keep_graph=False)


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
    """Holds all that tells how an engine computes, without running it."""

    def __init__(self, target: Target, runtime: Runtime, reference: ReferenceSource | None) -> None:
        from trtcheck.graph import definitions
        from trtcheck.graph.arithmetic import arithmetic_of

        self._target = target
        self._facts = runtime.facts
        self._reference = reference
        self._outputs = _halves(runtime.signature.outputs)
        own = runtime.arithmetic()
        edges = {*_halves(runtime.signature.inputs).values(), *self._outputs.values()}
        self._shown = {"the engine": replace(own, precisions=own.precisions | edges)}
        path = target.settings.build_from
        if path and Path(path).exists() and not target.is_candidate:
            self._shown["build_from"] = arithmetic_of(definitions.load(Path(path), target.settings.operators))
        if reference:
            self._shown["the ONNX" if target.reference == target.onnx else "the reference"] = reference.arithmetic
        named = precisions.from_file_name(target.engine)
        self._said = {"the trtexec command": _flagged(target), "the file's name": [named] if named else None}

    def decision(self, behaviour: str) -> Decision:
        shown = {sign: arithmetic.precisions for sign, arithmetic in self._shown.items()}
        return decide(self._target.settings.precision, shown, self._said, lambda: behaviour, lambda: self._sizes)

    def precision(self, behaviour: str) -> EnginePrecision:
        decision = self.decision(behaviour)
        shown = precisions.combined([*self._shown.values(), Arithmetic(precisions=decision.precisions)])
        float32 = precisions.DEFAULT
        source = ASSUMED
        if self._target.is_candidate:  # Its own types leave no doubt, and the CPU has no TF32.
            float32 = "fp32"
            source = "from the engine"
        if decision.sign:
            source = "configured" if decision.sign == CONFIGURATION else f"from {decision.sign}"
        name = precisions.coarsest(decision.precisions) or float32
        return EnginePrecision(name, source, shown, float32, self._outputs)

    @functools.cached_property
    def _sizes(self) -> Sizes:
        if not (self._facts and self._reference):
            return Sizes()
        return Sizes(self._facts.weight_bytes or self._facts.file_bytes, self._reference.weight_bytes())


def _halves(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    return {name: half for name, spec in specs.items() if (half := DTYPES[spec.dtype].precision) in precisions.HALVES}
