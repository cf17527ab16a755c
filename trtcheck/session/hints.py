"""Causes of a failure that are not faults of TensorRT. Each is named only where the reference bears it out."""

import math
from dataclasses import replace

import numpy as np

from trtcheck.core import Call, Case, norms
from trtcheck.judge.verdict import Judge
from trtcheck.session.comparing import assess_values, trial
from trtcheck.session.pairing import ASSUMED
from trtcheck.session.runner import Runner


def hint_for(runner: Runner, case: Case) -> str:
    reference = runner.reference
    assert reference
    judge = runner.judge(case.profile)
    space = runner.space(case.profile)

    def judge_at(precision: str) -> Judge:
        return replace(judge, variants=reference.variants(replace(judge.variants.precision, name=precision)))

    failing = trial(runner, case, assess_values, fresh=True)
    if not (failing.failed and failing.outputs):
        return ""
    is_assumed = runner.precision.source == ASSUMED
    if is_assumed and _overflows(judge_at("fp16"), failing):
        return 'FP16 would overflow on this input. If the engine was built in FP16, set precision = "fp16".'
    if runner.precision.floats == "fp16" and failing.category != "extreme" and _overflows(judge, failing):
        advice = "" if runner.target.settings.samples else " If such an input cannot occur, give its real `range`."
        return (
            "The model overflows FP16 on this input: rounded to FP16, the reference gives the same. "
            f"Keep that part in float32; `trtcheck locate` names it.{advice}"
        )
    if not is_assumed:
        return ""
    # Rounding shows on every input, and most faults only on some.
    usual = trial(runner, space.unpadded(space.case(space.corner("opt"), 1)), assess_values, fresh=True)
    if usual.failed and _is_like_noise(usual):
        coarser = judge_at("bf16")
        if not any(coarser.compare(call.outputs, call.expected, call.inputs).findings for call in (failing, usual)):
            return 'Nothing shows its precision. Only if it was built that way, set precision = "bf16" or "fp16".'
    return ""


def _is_like_noise(call: Call) -> bool:
    """Tells whether the error points away from the output, since rounding does not scale a whole one."""
    name = call.verdict.findings[0].tensor
    if name not in call.outputs or call.outputs[name].shape != call.expected[name].shape:
        return False
    got, wanted = (np.nan_to_num(side[name].astype(np.float64)) for side in (call.outputs, call.expected))
    return bool(abs(np.vdot(got - wanted, wanted)) <= 0.8 * norms(got, wanted)[0] * norms(wanted)[0])


def _overflows(judge: Judge, call: Call) -> bool:
    """Tells whether the wrong outputs are what the reference gives once it overflows."""
    lost, kept = (judge.reruns(call.inputs, category, seen=call.outputs) for category in ("extreme", "ordinary"))
    outputs = kept.padding.blanked(call.outputs, like=call.expected)

    def is_alike(name: str) -> bool:
        if not (lost.rounded and kept.rounded and name in outputs):
            return False
        output = judge.output(name, kept, outputs, call.expected)
        got, overflowed, unlimited = (output.comparable(run[name]) for run in (outputs, lost.rounded, kept.rounded))
        if not got.shape == overflowed.shape == unlimited.shape or not norms(overflowed, unlimited)[0]:
            return False
        error = norms(got, unlimited)[0]
        return math.isinf(norms(overflowed)[0]) if math.isinf(error) else norms(got, overflowed)[0] < error / 2

    return all(is_alike(finding.tensor) for finding in call.verdict.findings)
