"""Outputs that are kept: recording them with their tolerance, and judging a later call by them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trtcheck.core import Array, Call, Case, Mask, OutputFact, Score, Tensors, Verdict, dtypes, tensors
from trtcheck.core.arrays import norms
from trtcheck.judge import explain, tolerance
from trtcheck.judge.padding import Padding
from trtcheck.judge.ruler import PEAK, Ruler
from trtcheck.judge.tolerance import L2_FACTOR, PEAK_FACTOR, Reruns, Usual
from trtcheck.judge.verdict import Judge
from trtcheck.session import private
from trtcheck.session.comparing import against_reference, assess_values
from trtcheck.session.runner import Runner
from trtcheck.store.goldens import StoredCase


@dataclass
class Recording:
    inputs: bytes = b""
    outputs: bytes = b""
    cases: list[StoredCase] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    failure: list[Call] = field(default_factory=list)
    """If a call is wrong, this has all up to that one, and the rest is empty."""


def record(runner: Runner, cases: Sequence[Case], budget: float) -> Recording:
    """Records those of one profile's cases that pass and fit in `budget` bytes."""
    recording, history, kept = Recording(), [], []
    runner.restart()
    for case in cases:
        label = case.label or ", ".join(f"{name} {values}" for name, values in case.values)
        if not case.sample and runner.space(case.profile).input_bytes(case) > budget:
            recording.left_out.append(f"{label} (over the size budget)")
            continue
        call = runner.call(runner.prepare(case))
        if call.outputs:
            call = replace(assess_values(runner, call, thorough=True), expected={})
        if call.reached_engine:
            history.append(call.lightened())
        if call.failed:
            return Recording(failure=history)
        sample = private.name_of(runner.target, call)
        inputs = {} if sample else call.inputs
        size = sum(value.nbytes for value in (*inputs.values(), *call.outputs.values()))
        if call.status != "ok" or size > budget:
            recording.left_out.append(f"{label} ({'over the size budget' if call.status == 'ok' else call.status})")
            continue
        budget -= size
        kept.append(replace(call, inputs=inputs))
        scores = call.verdict.scores if runner.reference else {}
        judge = runner.uncalibrated_judge
        reruns = judge.reruns(call.inputs, seen=call.outputs)
        unstable = _unstable(judge, reruns, call)
        recording.cases.append(StoredCase(label, scores, unstable, reruns.padding.true_is, sample))
    recording.inputs = tensors.encode(tensors.join([call.inputs for call in kept]))
    recording.outputs = tensors.encode(tensors.join([call.outputs for call in kept]))
    return recording


def _jump(recorded: Array, roundoff: float) -> float:
    return tolerance.jump_size(norms(recorded)[1], roundoff) if dtypes.is_float(recorded) else 0


def _unstable(judge: Judge, reruns: Reruns, call: Call) -> dict[str, int]:
    """Gives what near-ties could change, for a later run that has no reference to ask."""
    unstable = {}
    for name, value in reruns.padding.blanked(call.outputs).items():
        if not (fact := judge.facts.get(name)):
            continue
        probes = list(reruns.probes(name, 8)) if fact.can_jump and not fact.random else []
        if fact.random or any(probe.shape != value.shape for probe in probes):
            unstable[name] = -1
        elif probes:
            jump = _jump(value, judge.variants.roundoff)
            if count := np.count_nonzero(np.any([explain.gaps(probe, value) > jump for probe in probes], axis=0)):
                unstable[name] = int(count)
    return unstable


@dataclass(frozen=True)
class StoredOutputs:
    """What a call on stored inputs is judged by."""

    file: Path
    index: int
    case: StoredCase
    same_reference: bool = False


def stored_trial(runner: Runner, case: Case, against: StoredOutputs) -> Call:
    stored = against.case
    if not against.index:
        runner.restart()
    recorded = runner.stored_outputs(against.file)[against.index]
    call = runner.call(runner.prepare(case) if against.same_reference else runner.prepare_inputs(case))
    if not call.outputs:
        return replace(call, expected=recorded).lightened()
    judge = _judge_for(runner, stored)
    padding = judge.reruns(call.inputs, seen=recorded).padding
    got, wanted = padding.blanked(call.outputs, like=recorded), padding.blanked(recorded)
    floors = {
        name: _allowance(wanted[name], score, judge.facts.get(name))
        for name, score in stored.scores.items()
        if name in recorded
    }
    verdict = judge.by_table("golden", floors).compare(call.outputs, recorded, call.inputs)
    errors = {
        name: score.error - stored.scores[name].error for name, score in verdict.scores.items() if name in stored.scores
    }
    if against.same_reference:
        measured = against_reference(runner, call)
        errors = {name: score.error for name, score in measured.scores.items()}
        # Two results that the same reference accepts differ only by a tie, or by rounding.
        then = replace(call, outputs=recorded)
        if verdict.findings and not measured.findings and not against_reference(runner, then).findings:
            verdict = measured
    else:
        _excuse_ties(verdict, got, wanted, stored, judge.variants.roundoff)
    verdict.true_errors = errors
    return call.judged(verdict, recorded).lightened()


def _judge_for(runner: Runner, stored: StoredCase) -> Judge:
    """It also knows the masks that were known when the case was recorded."""
    known = {name: Mask.where_true_is(meaning) for name, meaning in stored.true_is.items()}
    return replace(runner.uncalibrated_judge, masks={**runner.uncalibrated_judge.masks, **known})


def padding_of(runner: Runner, call: Call, stored: StoredCase | None) -> Padding:
    judge = _judge_for(runner, stored) if stored else runner.judge(call.case.profile)
    return judge.all_padding(call.inputs)


def _allowance(recorded: Array, score: Score, fact: OutputFact | None) -> Usual:
    """The golden and the new result may each be as far from the truth as they were allowed."""
    peak = float(Ruler.of(recorded, (), fact.fills if fact else ()).size[PEAK])
    widened = 1 + min(score.used, 1)
    return Usual(
        score.allowed * widened / L2_FACTOR,
        score.allowed_peak * widened / PEAK_FACTOR / peak if peak else 0.0,
        rms=0.0 if peak else score.allowed_peak / tolerance.FLOAT32_NOISE,
        is_recorded=True,
    )


def _excuse_ties(verdict: Verdict, outputs: Tensors, recorded: Tensors, stored: StoredCase, roundoff: float) -> None:
    for finding in list(verdict.findings):
        name, room = finding.tensor, stored.unstable.get(finding.tensor, 0)
        if finding.kind == "value" and room > 0:
            jump = _jump(recorded[name], roundoff)
            room = -1 if 0 < np.count_nonzero(explain.gaps(outputs[name], recorded[name]) > jump) <= room else 0
        if finding.kind in ("value", "shape") and room < 0:
            verdict.findings.remove(finding)
            verdict.unchecked = "out of range"
            verdict.reason = f"{name!r}: it is random, or differs where the golden was near a tie"
