"""Causes of a failure that are not faults of TensorRT. Each is named only where the reference bears it out."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trtcheck.core import Call
from trtcheck.judge.floats import Floor
from trtcheck.judge.norms import L2, PEAK, blocks, norms
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import Reruns
from trtcheck.judge.verdict import Judge

# Honest engines have been measured at 0.3 to 4 times their floor.
_ALIKE = 5.0
_FEWEST = 8


def overflow_hint(judge: Judge, call: Call) -> str:
    if judge.variants.precision.floats != "fp16" or call.standing == "extreme" or not _overflows(judge, call):
        return ""
    advice = "" if call.standing == "sample" else " If such an input cannot occur, give the inputs' real `range`."
    return (
        "The model overflows FP16 on this input: rounded to FP16, the reference gives the same. "
        f"Keep that part in float32; `trtcheck locate` names it.{advice}"
    )


def precision_hint(coarser: Iterable[Judge], failing: Call, others: Sequence[Call]) -> str:
    """Rounding shows on every input and in every part of an output. Most faults show on some."""
    names, misfits = [finding.tensor for finding in failing.verdict.findings], {}
    for judge in coarser:
        precision = judge.variants.precision.name
        if (
            precision == "fp16"
            and failing.verdict.findings[0].kind in ("nan", "infinity")
            and _overflows(judge, failing)
        ):
            return 'FP16 would overflow on this input. If the engine was built in FP16, set precision = "fp16".'
        if judge.compare(failing.outputs, failing.expected, failing.inputs).status == "ok":
            every = (misfit for call in (failing, *others) for misfit in _misfits(judge, call, names))
            misfits[precision] = max(every, default=math.inf)
    best = min(misfits, key=misfits.__getitem__, default=None)
    if not best or misfits[best] >= _ALIKE:
        return ""
    return f'The error is that of {best.upper()} rounding. If the engine was built that way, set precision = "{best}".'


def _as_compared(judge: Judge, call: Call) -> tuple[Reruns, Call]:
    reruns = Reruns(judge.variants, call.inputs, padding=judge.all_padding(call.inputs))
    outputs, expected = reruns.padding.blanked(call.outputs, like=call.expected), reruns.padding.blanked(call.expected)
    return reruns, dataclasses.replace(call, outputs=outputs, expected=expected)


def _overflows(judge: Judge, call: Call) -> bool:
    """Whether the wrong outputs are what the reference gives once it overflows."""
    reruns, call = _as_compared(judge, call)
    lost, kept = reruns.as_extreme.rounded or {}, reruns.rounded or {}

    def is_alike(name: str) -> bool:
        if any(name not in results for results in (call.outputs, call.expected, lost, kept)):
            return False
        output = judge.output(name, reruns, call.outputs, call.expected)
        got, overflowed, unlimited = (output.comparable(results[name]) for results in (call.outputs, lost, kept))
        if not got.shape == overflowed.shape == unlimited.shape or not norms(overflowed, unlimited)[0]:
            return False
        error = norms(got, unlimited)[0]
        return math.isinf(norms(overflowed)[0]) if math.isinf(error) else norms(got, overflowed)[0] < error / 2

    return all(is_alike(finding.tensor) for finding in call.verdict.findings)


def _misfits(judge: Judge, call: Call, names: Sequence[str]) -> Iterator[float]:
    """How many times larger or smaller than the judge's floor each error is, where there are enough floats to tell."""
    reruns, call = _as_compared(judge, call)
    for name in set(names) & call.outputs.keys() & call.expected.keys() if reruns.rounded else ():
        output = judge.output(name, reruns, call.outputs, call.expected)
        if output.is_float and output.actual.shape == output.expected.shape and output.expected.size >= _FEWEST:
            yield _misfit(output)


def _misfit(output: Output) -> float:
    """Infinite for an error of another kind than rounding."""
    ruler, actual = output.ruler, output.comparable(output.actual)
    error, floor = ruler.measure(actual), Floor(output).of_rounding()
    if not (floor[L2] and 0 < error[L2] < math.inf):
        return math.inf
    pairs = blocks(ruler.without_fills(actual), ruler.expected)
    along = sum(float(np.dot((got - wanted).astype(np.float64), wanted)) for got, wanted in pairs)
    is_scaled = abs(along) > 0.8 * error[L2] * ruler.size[L2]
    is_local = error[PEAK] / error[L2] > 2.5 * floor[PEAK] / floor[L2]
    return math.inf if is_scaled or is_local else float(max(error[L2] / floor[L2], floor[L2] / error[L2]))
