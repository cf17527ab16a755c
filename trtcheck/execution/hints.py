"""Causes of a failure that are not faults of TensorRT. Each is named only where the reference bears it out."""

import math

import numpy as np

from trtcheck.core import Call, Case
from trtcheck.execution.runner import Runner
from trtcheck.execution.trials import against_reference
from trtcheck.judge.norms import norms
from trtcheck.judge.verdict import Judge


def hint_for(runner: Runner, case: Case) -> str:
    engine, reference = runner.engine, runner.engine.reference
    assert reference
    judge, space = engine.judge(case.profile), engine.valid_inputs(case.profile).space

    def made(case: Case) -> Call:
        runner.restart()
        call = runner.call(runner.prepare(case))
        return call.judged(against_reference(runner, call), call.expected) if call.outputs else call

    if not (failing := made(case)).failed or not failing.outputs:
        return ""
    is_assumed = not engine.decision.sign and not engine.target.is_candidate
    if is_assumed and _overflows(judge.at(reference, "fp16"), failing):
        return 'FP16 would overflow on this input. If the engine was built in FP16, set precision = "fp16".'
    if engine.precision.floats == "fp16" and failing.standing != "extreme" and _overflows(judge, failing):
        advice = "" if engine.target.settings.samples else " If such an input cannot occur, give its real `range`."
        return (
            "The model overflows FP16 on this input: rounded to FP16, the reference gives the same. "
            f"Keep that part in float32; `trtcheck locate` names it.{advice}"
        )
    # Rounding shows on every input, and most faults only on some.
    if (
        is_assumed
        and (usual := made(space.unpadded(space.case(space.corner("opt"), 1)))).failed
        and _is_like_noise(usual)
    ):
        coarser = judge.at(reference, "bf16")
        if not any(coarser.compare(call.outputs, call.expected, call.inputs).findings for call in (failing, usual)):
            return 'Nothing shows its precision. Only if it was built that way, set precision = "bf16" or "fp16".'
    return ""


def _is_like_noise(call: Call) -> bool:
    """Rounding does not scale a whole output."""
    name = call.verdict.findings[0].tensor
    if name not in call.outputs or call.outputs[name].shape != call.expected[name].shape:
        return False
    got, wanted = (np.nan_to_num(side[name].astype(np.float64)) for side in (call.outputs, call.expected))
    return bool(abs(np.vdot(got - wanted, wanted)) <= 0.8 * norms(got, wanted)[0] * norms(wanted)[0])


def _overflows(judge: Judge, call: Call) -> bool:
    """Whether the wrong outputs are what the reference gives once it overflows."""
    lost, kept = (judge.reruns(call.inputs, standing, seen=call.outputs) for standing in ("extreme", "ordinary"))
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
