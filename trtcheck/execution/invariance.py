"""What holds at any precision: if the reference ignores what lies under padding, so must the engine."""

import numpy as np

from trtcheck.core import Call, Finding, Tensors, dtypes
from trtcheck.core.precision import ROUNDOFF
from trtcheck.core.text import percent
from trtcheck.execution.runner import Runner
from trtcheck.judge.norms import norms
from trtcheck.judge.padding import other_padding
from trtcheck.judge.tolerance import L2_FACTOR


def leaks(runner: Runner, call: Call) -> list[Finding]:
    """One row is run twice, with other values under its padding."""
    judge = runner.engine.judge(call.case.profile)
    changed, padded = other_padding(judge.masks, call.inputs)
    if not changed or (len(padded) == 1 and judge.variants.precision.shown.is_dynamic):
        return []
    row = int(padded.sum(1).argmax())
    # A second row takes the other version. So both batches have the same rows, and dynamic scales stay the same.
    twins = [(row + 1) % len(padded), row]
    batched = [name for name, value in call.inputs.items() if value.shape[:1] == (len(padded),)]

    def run(*versions: Tensors) -> Call:
        inputs = {**call.inputs, **{name: call.inputs[name].copy() for name in batched}}
        for place, version in zip(twins, versions, strict=True):
            for name in batched:
                inputs[name][place] = version[name][row]
        return runner.call(runner.with_expected(Call(call.case, inputs, description=call.description)))

    other = {**call.inputs, **changed}
    first, second = run(other, call.inputs), run(call.inputs, other)
    findings, allowed = [], L2_FACTOR * ROUNDOFF[judge.variants.precision.floats]
    for name, value in first.expected.items() if first.outputs and second.outputs else ():
        sides = (value, second.expected[name], first.outputs[name], second.outputs[name])
        is_fit = value.shape[:1] == (len(padded),) and len({side.shape for side in sides}) == 1
        if not is_fit or not dtypes.is_float(value) or judge.rules[name].ignore:
            continue
        wanted, again, got, changed_got = (np.atleast_1d(side[row]) for side in sides)
        is_ignored = (wanted == again).all(-1)  # A single value may be the same by chance.
        moved, size = norms(got[is_ignored], changed_got[is_ignored])[0], norms(wanted[is_ignored])[0]
        if moved > allowed * size > 0:
            summary = f"row {row} moves by {percent(moved / size)} with what lies under its padding"
            findings.append(Finding("value", name, f"{summary}, which the reference ignores"))
    return findings
