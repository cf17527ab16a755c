"""The verdict on a rollout. The engine may drift from the reference a few times as far as rounding makes that drift."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from trtcheck.core import Call, Drift, Tensors
from trtcheck.core.arrays import norms
from trtcheck.judge.floats import compare_by_rule
from trtcheck.judge.output import Output
from trtcheck.judge.ruler import L2, PEAK
from trtcheck.judge.tolerance import L2_FACTOR, VACUOUS, jump_size
from trtcheck.judge.verdict import Judge

# Half precision rounds to the nearest, so its errors have no direction. This many roundings are room for approximate
# functions. TF32 may truncate, which shrinks every product.
_STEADY_GAIN = 1.5
_STANDARD_ERRORS, _ENOUGH_STEPS = 4, 16


def _outputs(judge: Judge, inputs: Tensors, actual: Tensors, expected: Tensors) -> dict[str, Output]:
    """Gives those that are compared place by place."""
    reruns = judge.reruns(inputs)
    outputs = (judge.output(name, reruns, actual, expected) for name in expected if name in actual)
    fitting = (output for output in outputs if output.actual.shape == output.expected.shape and output.expected.size)
    return {
        out.name: out
        for out in fitting
        if out.is_float and not (out.rule.ignore or out.fact.random) and out.rule.compare == "ordered"
    }


class Drifting:
    """Errors are root mean squares, since a cache grows."""

    def __init__(self, state: Collection[str]) -> None:
        self._state = state
        self._room: dict[str, float] = {}

    def measure(
        self, judge: Judge, call: Call, step: int, truth: Tensors | None, rounded: Sequence[Tensors]
    ) -> list[Drift] | None:
        """`truth` and `rounded` come from states of their own. The call has its verdict as a step by itself.

        None if a tie has fallen the other way or rounding has swamped the state, so that a drift says nothing.
        The next step is then measured afresh.
        """
        if truth:
            runs = [call.outputs, *rounded]
            own, *others = compared = [_outputs(judge, call.inputs, outputs, truth) for outputs in runs]
            drifts = self._drifts(call, step, own, others)
            is_swamped = any(drift.output in self._state and not drift.allowed < VACUOUS for drift in drifts)
            if not (is_swamped or any(self._has_parted(*run, truth) for run in zip(runs, compared, strict=True))):
                return drifts
        self._room.clear()
        return None

    def _drifts(
        self, call: Call, step: int, own: Mapping[str, Output], others: Sequence[Mapping[str, Output]]
    ) -> list[Drift]:
        found = []
        for name, output in own.items():
            root, size = math.sqrt(output.expected.size), float(output.ruler.size[L2])
            if output.rule.has_tolerance:
                finding, score = compare_by_rule(output)
                assert score
                error = max(score.error, 1.01 * score.allowed) if finding else min(score.error, score.allowed)
                found.append(Drift(name, step, error, score.allowed))
            elif (name in self._state or not output.fact.can_jump) and name in call.verdict.scores and size:
                floors = [L2_FACTOR * float(other[name].error[L2]) for other in others if name in other]
                # One step's floor can be luck, so the room never shrinks.
                room = max(call.verdict.scores[name].allowed * size, *floors, 0) / root
                self._room[name] = max(self._room.get(name, 0.0), room)
                found.append(Drift(name, step, float(output.error[L2]) / size, self._room[name] * root / size))
        return found

    def _has_parted(self, outputs: Tensors, smooth: Mapping[str, Output], truth: Tensors) -> bool:
        for name in self._state:
            if outputs[name].shape != truth[name].shape:
                return True
            if name not in smooth:
                if truth[name].dtype.kind in "biu" and not np.array_equal(outputs[name], truth[name]):
                    return True
            elif (output := smooth[name]).fact.can_jump and output.error[PEAK] > jump_size(
                output.ruler.size[PEAK], output.roundoff
            ):
                return True
        return False


class Leak:
    """A state that each step scales by a little. A model that forgets keeps that within any norm's tolerance.

    But it lies along the state in every step, so its mean shows where rounding's is next to nothing.
    """

    def __init__(self) -> None:
        self._gains: dict[str, list[float]] = defaultdict(list)
        self._floors: dict[str, list[float]] = defaultdict(list)

    def add(self, judge: Judge, call: Call, state: Collection[str], rounded: Tensors | None) -> None:
        """`rounded` is the same step as the call's, on the engine's state."""
        others = _outputs(judge, call.inputs, rounded, call.expected) if rounded else {}
        for name, output in _outputs(judge, call.inputs, call.outputs, call.expected).items():
            size = float(output.ruler.size[L2])
            if name in state and not output.rule.has_tolerance and 0 < size < math.inf:
                wanted = np.asarray(output.ruler.expected, np.float64)
                error = output.ruler.without_fills(output.comparable(output.actual)).astype(np.float64) - wanted
                self._gains[name].append(gain := float((error * wanted).sum()) / size**2)
                if name in others:
                    self._floors[name].append(float(others[name].error[L2]) / size)
                elif not output.usual.l2:  # With no rounded run, the rest of the error shows rounding's size.
                    self._floors[name].append(norms(error, gain * wanted)[0] / size)

    def worst(self, roundoff: float) -> tuple[str, float, float] | None:
        """Gives the output whose mean gain is furthest out, that gain, and what was allowed."""
        found = []
        for name, gains in self._gains.items():
            if len(gains) >= _ENOUGH_STEPS and (floors := self._floors[name]):
                mean, standard_error = statistics.fmean(gains), float(np.std(gains)) / math.sqrt(len(gains) - 1)
                allowed = max(_STEADY_GAIN * roundoff, statistics.median(floors)) + _STANDARD_ERRORS * standard_error
                if abs(mean) > allowed:
                    found.append((name, mean, allowed))
        return max(found, key=lambda entry: abs(entry[1]) / entry[2], default=None)
