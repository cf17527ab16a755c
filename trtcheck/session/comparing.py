"""The verdict on a call: against the reference, or against another run of the engine."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trtcheck.core import (
    ROUNDOFF,
    Call,
    Case,
    Finding,
    Tensors,
    Verdict,
    all_finite,
    dtypes,
    identical,
    is_equal,
    norms,
    percent,
)
from trtcheck.judge.padding import other_padding
from trtcheck.judge.tolerance import CAP, L2_FACTOR, Usual
from trtcheck.session.known import excused
from trtcheck.session.runner import Runner

Assessment = Callable[[Runner, Call], Call]
"""It adds a verdict on its values to a call that has outputs."""


def trial(runner: Runner, case: Case, assess: Assessment | None, fresh: bool, upcoming: Case | None = None) -> Call:
    """Makes one more call on the runner's context, or the first on a `fresh` one."""
    if fresh:
        runner.restart()
    prepared = runner.prepare(case)
    if upcoming:
        runner.look_ahead(upcoming)
    call = runner.call(prepared)
    if not assess:
        return call
    if call.outputs:
        call = assess(runner, call)
    call = excused(runner, call)
    runner.has_shown.update(call.verdict.known)
    return call.lightened()


def assess_values(runner: Runner, call: Call, *, thorough: bool = False) -> Call:
    """Compares with the reference. With none, it compares with a fresh context, which must agree with itself too."""
    if runner.reference:
        verdict = against_reference(runner, call, thorough=thorough)
        # Only a tolerance that can be this wide hides a leak.
        if verdict.status == "ok" and runner.judge(call.case.profile).cap > CAP:
            verdict.findings += _leaks(runner, call)
        return call.judged(verdict, call.expected)
    with runner.new_context(call.case, cache="twins") as context:
        first = runner.call(call, context)
        second = runner.call(call, context) if first.outputs else first
    if not second.outputs:
        return second
    repeated = agreement(runner, second, first.outputs, "first call")
    if repeated.findings:
        repeated.findings = [replace(finding, kind="nondeterministic") for finding in repeated.findings]
        return replace(call, outputs=second.outputs).judged(repeated, first.outputs)
    return call.judged(agreement(runner, call, first.outputs, "fresh context"), first.outputs)


def against_reference(runner: Runner, call: Call, *, thorough: bool = False) -> Verdict:
    """Judges a call by the reference's outputs, which it has from `Runner.prepare`."""
    judge = runner.judge(call.case.profile)
    if runner.has_shown and runner.space(call.case.profile).is_heavy:
        # Confirming a failure takes many further runs of the reference, which one that is known has had.
        quick = judge.by_table("reference", judge.usual).compare(call.outputs, call.expected, call.inputs)
        rest = excused(runner, call.with_verdict(quick)).verdict
        if rest.known and not rest.findings and runner.has_shown.issuperset(rest.known):
            return quick
    # A piece of a graph has other outputs than the one whose median its case had.
    medians = list(call.expected) if call.case.median_of and runner.target.is_piece else [call.case.median_of]
    return judge.compare(call.outputs, call.expected, call.inputs, call.category, thorough=thorough, medians=medians)


def agreement(runner: Runner, call: Call, twin: Tensors, against: str) -> Verdict:
    """Tells whether a prepared call and another run of the engine on the same inputs agree, up to rounding."""
    table = runner.uncalibrated_judge.by_table(against, _usual_sizes(runner, call.case, twin))
    if runner.reference and not identical(call.outputs, twin):
        # The measured tolerance is sharper than the table, and knows of ties. It decides unless both are wrong.
        measured = against_reference(runner, call)
        if not measured.findings or not against_reference(runner, replace(call, outputs=twin)).findings:
            return measured
    if runner.reference:  # A NaN that both runs have is no disagreement. Whether it is wrong is for `accuracy` to say.
        twin = {name: own for name, own in twin.items() if all_finite(own) or not is_equal(own, call.outputs[name])}
    return table.compare(call.outputs, twin, call.inputs, call.category)


def _usual_sizes(runner: Runner, case: Case, outputs: Tensors) -> dict[str, Usual]:
    """Gives the largest that each output has been, which one element that cancels to nothing cannot tell."""
    seen = runner.usual_sizes.setdefault(case.profile, {})
    for name, value in outputs.items():
        level = norms(value)[0] / math.sqrt(value.size) if dtypes.is_float(value) and value.size else 0.0
        if not case.values and seen.get(name, Usual()).rms < level < math.inf:
            seen[name] = Usual(rms=level)
    return seen


def _leaks(runner: Runner, call: Call) -> list[Finding]:
    """Finds the outputs that follow what lies under the padding, by running one row with two versions of that."""
    judge = runner.judge(call.case.profile)
    changed, padded = other_padding(judge.masks, call.inputs)
    if not changed or (len(padded) == 1 and judge.variants.precision.shown.is_dynamic):
        return []
    row = int(padded.sum(1).argmax())
    other = {**call.inputs, **changed}

    def run(own: Tensors, neighbours: Tensors) -> Call:
        # The next row takes the other version. So both batches have the same rows, and the same dynamic scales.
        inputs = dict(call.inputs)
        for name, value in inputs.items():
            if value.shape[:1] == (len(padded),):
                batch = inputs[name] = value.copy()
                batch[(row + 1) % len(padded)] = neighbours[name][row]
                batch[row] = own[name][row]
        return runner.call(runner.with_expected(Call(call.case, inputs, description=call.description)))

    first = run(call.inputs, other)
    second = run(other, call.inputs)
    if not (first.outputs and second.outputs):
        return []
    findings = []
    allowed = L2_FACTOR * ROUNDOFF[judge.variants.precision.floats]
    for name, value in first.expected.items():
        sides = (value, second.expected[name], first.outputs[name], second.outputs[name])
        is_fit = value.shape[:1] == (len(padded),) and len({side.shape for side in sides}) == 1
        if not is_fit or not dtypes.is_float(value) or judge.rules[name].ignore:
            continue
        wanted, again, got, changed_got = (np.atleast_1d(side[row]) for side in sides)
        is_ignored = (wanted == again).all(-1)  # A single value may be the same by chance.
        moved = norms(got[is_ignored], changed_got[is_ignored])[0]
        size = norms(wanted[is_ignored])[0]
        if moved > allowed * size > 0:
            summary = f"row {row} moves by {percent(moved / size)} with what lies under its padding"
            findings.append(Finding("value", name, f"{summary}, which the reference ignores"))
    return findings
