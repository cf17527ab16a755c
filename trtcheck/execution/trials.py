"""Running one case and judging it: against the reference, or against another run of the engine."""

import dataclasses
import math
from collections.abc import Callable

from trtcheck.core import Call, Case, Tensors, Verdict, dtypes
from trtcheck.execution.invariance import leaks
from trtcheck.execution.runner import Runner
from trtcheck.judge.norms import is_equal, norms
from trtcheck.judge.tolerance import CAP, Usual

Assessment = Callable[[Runner, Call], Call]
"""Adds a verdict on its values to a call that has outputs."""


def trial(runner: Runner, case: Case, assess: Assessment, *, fresh: bool, upcoming: Case | None = None) -> Call:
    """One more call on the runner's context, or the first on a `fresh` one."""
    if fresh:
        runner.restart()
    prepared = runner.prepare(case)
    if upcoming:
        runner.look_ahead(upcoming)
    call = runner.call(prepared)
    return (assess(runner, call) if call.outputs else call).lightened()


def prepare_only(runner: Runner, case: Case) -> None:
    runner.prepare(case)


def assess_values(runner: Runner, call: Call) -> Call:
    """Against the reference. With none, against a fresh context, which must also agree with itself."""
    if runner.engine.reference:
        verdict = against_reference(runner, call)
        # Only a tolerance that can be this wide hides a leak.
        if verdict.status == "ok" and runner.engine.judge(call.case.profile).cap > CAP:
            verdict.findings += leaks(runner, call)
        return call.judged(verdict, call.expected)
    with runner.new_context(call.case, cache="twins") as context:
        first = runner.call(call, context)
        second = runner.call(call, context) if first.outputs else first
    if not second.outputs:
        return second
    repeated = agreement(runner, second, first.outputs, "first call")
    if repeated.findings:
        repeated.findings = [dataclasses.replace(finding, kind="nondeterministic") for finding in repeated.findings]
        return dataclasses.replace(call, outputs=second.outputs).judged(repeated, first.outputs)
    return call.judged(agreement(runner, call, first.outputs, "fresh context"), first.outputs)


def against_reference(runner: Runner, call: Call, *, thorough: bool = False) -> Verdict:
    """For a call that `Runner.prepare` gave the reference's outputs."""
    judge = runner.engine.judge(call.case.profile)
    # A piece of a graph has other outputs than the one whose median its case had.
    medians = list(call.expected) if call.case.median_of and runner.engine.target.is_piece else [call.case.median_of]
    return judge.compare(call.outputs, call.expected, call.inputs, call.standing, thorough=thorough, medians=medians)


def agreement(runner: Runner, call: Call, twin: Tensors, against: str) -> Verdict:
    """Whether a prepared call and another run of the engine on the same inputs agree, up to rounding."""
    table = runner.engine.uncalibrated_judge.by_table(against, _usual_sizes(runner, call.case, twin))
    if runner.engine.reference and not identical(call.outputs, twin):
        # The measured tolerance is sharper than the table, and knows of ties. It decides unless both are wrong.
        measured = against_reference(runner, call)
        if not measured.findings or not against_reference(runner, dataclasses.replace(call, outputs=twin)).findings:
            return measured
    return table.compare(call.outputs, twin, call.inputs, call.standing)


def identical(first: Tensors, second: Tensors) -> bool:
    return all(is_equal(first[name], value) for name, value in second.items())


def _usual_sizes(runner: Runner, case: Case, outputs: Tensors) -> dict[str, Usual]:
    """The largest that each output has been, which one element that cancels to nothing cannot tell."""
    seen = runner.usual_sizes.setdefault(case.profile, {})
    for name, value in outputs.items():
        level = norms(value)[0] / math.sqrt(value.size) if dtypes.is_float(value) and value.size else 0.0
        if not case.values and seen.get(name, Usual()).rms < level < math.inf:
            seen[name] = Usual(rms=level)
    return seen
