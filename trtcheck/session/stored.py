"""Calls that goldens and bundles keep: recording them with their tolerance, and judging a later call by them.

Samples are private, so a stored call only names its sample.
"""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trtcheck.cases.samples import find_samples
from trtcheck.config.settings import Target
from trtcheck.core import (
    CORNERS,
    Array,
    Call,
    Case,
    ConfigError,
    Mask,
    OutputFact,
    RecordError,
    Score,
    Tensors,
    Verdict,
    dtypes,
    files,
    nearby,
    norms,
    relative,
    tensors,
)
from trtcheck.judge.explain import gaps
from trtcheck.judge.padding import Padding
from trtcheck.judge.ruler import PEAK, Ruler
from trtcheck.judge.tolerance import FLOAT32_NOISE, L2_FACTOR, PEAK_FACTOR, Reruns, Usual, jump_size
from trtcheck.judge.verdict import Judge
from trtcheck.session.comparing import against_reference, assess_values
from trtcheck.session.known import excused
from trtcheck.session.runner import Runner
from trtcheck.store.goldens import StoredCase
from trtcheck.store.short import STRETCH, excerpt, laid_over
from trtcheck.store.storage import SampleFile, sha256

_OUTPUT_SHARE = 64  # One case's outputs get this part of the budget.
_SHORTEST_EXCERPT = 1024


def name_sample(target: Target, call: Call) -> SampleFile | None:
    """Gives what is stored in place of the call's tensors, or None if they may be stored."""
    if not call.case.is_users_sample or target.settings.copy_samples:
        return None
    path = Path(str(call.case.sample))
    inputs = _digest(call.inputs) if target.settings.preprocess else None
    return SampleFile(relative(path, target.engine.parent), files.digest([path]), call.case.sample_index, inputs)


def find_named_sample(
    target: Target, sample: SampleFile, profile: int, home: Path, read: Callable[[Case], Tensors]
) -> Case:
    """Looks for its file from `home`, from the engine's folder, and by its name among the engine's samples."""
    paths = [Path(os.path.normpath(folder / sample.file)) for folder in (home, target.engine.parent)]
    with contextlib.suppress(ConfigError):  # It is this sample that has to be named, and not the pattern.
        paths += [path for path in find_samples(target)[0] if path.name == paths[0].name]
    present = [path for path in paths if path.is_file()]
    if not present:
        raise RecordError(f"The sample {nearby(paths[0])} is missing. Restore it, or name its new folder as `samples`.")
    same = next((path for path in present if files.digest([path]) == sample.sha256), None)
    if not same:
        raise RecordError(f"The sample {nearby(present[0])} has changed. Restore it.")
    case = Case(profile, sample=str(same), sample_index=sample.index, label=same.name)
    if sample.inputs_sha256 and not target.settings.preprocess:
        raise RecordError(
            f"The sample {nearby(same)} went through `preprocess`, which is not given. Name that function."
        )
    if target.settings.preprocess and sample.inputs_sha256 != _digest(read(case)):
        raise RecordError(
            f"The sample {nearby(same)} gives other inputs, since `preprocess` has changed or is random. Restore that."
        )
    return case


def _digest(inputs: Tensors) -> str:
    return sha256(tensors.encode(tensors.join([inputs])))


@dataclass
class Recording:
    inputs: bytes = b""
    outputs: bytes = b""
    cases: list[StoredCase] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    failure: list[Call] = field(default_factory=list)
    """If a call is wrong, this has all up to that one, and the rest is empty."""


def record(runner: Runner, cases: Sequence[Case], budget: float) -> Recording:
    """Records those of one profile's cases that pass and fit in `budget` bytes. Its min, opt and max need not fit."""
    recording = Recording()
    history = []
    kept = []
    share = int(budget / _OUTPUT_SHARE / len(runner.signature.outputs))
    runner.restart()
    for case in cases:
        label = case.label or ", ".join(f"{name} {values}" for name, values in case.values)
        call, stretches = _with_repeating_inputs(runner, runner.prepare_inputs(case))
        room = math.inf if not case.sample and case.label in CORNERS else budget
        if not case.sample and _bytes_of({**call.inputs, **stretches}) > room:
            recording.left_out.append(f"{label} (over the size budget)")
            continue
        call = runner.call(runner.with_expected(call))
        if call.outputs:
            call = assess_values(runner, call, thorough=True)
        right = _right_outputs(call)
        call = excused(runner, replace(call, expected={}))
        if call.reached_engine:
            history.append(call.lightened())
        if call.failed:
            return Recording(failure=history)
        if call.status != "ok" or right is None:
            recording.left_out.append(f"{label} ({'a known failure' if call.verdict.known else call.status})")
            continue
        call = replace(call, outputs=right)
        sample = name_sample(runner.target, call)
        inputs = {} if sample else {**call.inputs, **stretches}
        excerpts = _excerpts(runner, call.outputs, share)
        outputs = {**call.outputs, **excerpts}
        size = _bytes_of(inputs) + _bytes_of(outputs)
        if size > room:
            recording.left_out.append(f"{label} (over the size budget)")
            continue
        budget -= size
        kept.append((inputs, outputs))
        scores = call.verdict.scores if runner.reference else {}
        judge = runner.uncalibrated_judge
        reruns = judge.reruns(call.inputs, seen=call.outputs)
        unstable = _unstable(judge, reruns, call)
        shapes = {name: {**call.inputs, **call.outputs}[name].shape for name in (*stretches, *excerpts)}
        recording.cases.append(StoredCase(label, scores, unstable, reruns.padding.true_is, sample, shapes))
    recording.inputs = tensors.encode(tensors.join([inputs for inputs, _ in kept]))
    recording.outputs = tensors.encode(tensors.join([outputs for _, outputs in kept]))
    return recording


def _right_outputs(call: Call) -> Tensors | None:
    """Gives its outputs with the expected in place of each wrong one, so that no golden holds a known failure.
    There are none for extreme values, whose errors an entry no longer covers once they are stored.
    """
    wrong = {finding.tensor for finding in call.verdict.findings}
    if wrong and (call.category == "extreme" or wrong - (call.expected.keys() & call.outputs)):
        return None
    return {**call.outputs, **{name: call.expected[name].astype(call.outputs[name].dtype) for name in wrong}}


def _bytes_of(stored: Tensors) -> int:
    return sum(value.nbytes for value in stored.values())


def _with_repeating_inputs(runner: Runner, call: Call) -> tuple[Call, Tensors]:
    """Makes each large generated input whose values may be in any order repeat its start. Gives those starts."""
    if call.case.sample or runner.target.settings.adjust:
        return call, {}
    feeds = runner.space(call.case.profile).feeds
    free = (name for name in call.inputs if feeds[name].kind == "values" and call.inputs[name].size > 2 * STRETCH)
    stretches = {name: call.inputs[name].take(range(STRETCH)) for name in free}
    repeated = {name: np.resize(stretch, call.inputs[name].shape) for name, stretch in stretches.items()}
    return replace(call, inputs={**call.inputs, **repeated}), stretches


def _excerpts(runner: Runner, outputs: Tensors, most_bytes: int) -> Tensors:
    """Gives some elements of each large output. Rows that may come in any order have to be whole."""
    excerpts = {}
    for name, value in outputs.items():
        count = max(most_bytes // value.itemsize, _SHORTEST_EXCERPT)
        if value.size > count and runner.rules[name].compare == "ordered":
            excerpts[name] = excerpt(value, count)
    return excerpts


def _count_jumps(recorded: Array, others: Sequence[Array], roundoff: float) -> int:
    """Counts the places at which any of the others is further off than rounding could have moved it."""
    jump = jump_size(norms(recorded)[1], roundoff) if dtypes.is_float(recorded) else 0
    return int(np.count_nonzero(np.any([gaps(other, recorded) > jump for other in others], axis=0)))


def _unstable(judge: Judge, reruns: Reruns, call: Call) -> dict[str, int]:
    """Counts the elements that near-ties could change, for a later run that has no reference to ask. -1 is any."""
    unstable = {}
    for name, value in reruns.padding.blanked(call.outputs).items():
        fact = judge.facts.get(name, OutputFact())
        probes = list(reruns.probes(name, 8)) if fact.can_jump and not fact.random else []
        if fact.random or any(probe.shape != value.shape for probe in probes):
            unstable[name] = -1
        elif probes and (count := _count_jumps(value, probes, judge.variants.roundoff)):
            unstable[name] = count
    return unstable


@dataclass(frozen=True)
class StoredOutputs:
    """Says what a call on stored inputs is judged by."""

    file: Path
    index: int
    case: StoredCase
    same_reference: bool = False


def stored_trial(runner: Runner, case: Case, against: StoredOutputs) -> Call:
    stored = against.case
    if not against.index:
        runner.restart()
    every_call = runner.stored_outputs(against.file)
    held = every_call[against.index] if against.index < len(every_call) else {}
    call = runner.call(runner.prepare(case) if against.same_reference else runner.prepare_inputs(case))
    if not call.outputs:
        return excused(runner, replace(call, expected=held)).lightened()

    # Where only an excerpt is stored, both sides are zero outside it. A NaN is wrong there too, unless it may be meant.
    recorded, outputs, earlier = dict(held), dict(call.outputs), dict(held)
    short = held.keys() & stored.shapes
    for name in short:
        recorded[name] = earlier[name] = laid_over(held[name], np.zeros(stored.shapes[name], held[name].dtype))
        if call.shapes.get(name) == stored.shapes[name]:
            earlier[name] = laid_over(held[name], outputs[name])
            is_wrong = np.isnan(outputs[name]) & (not runner.rules[name].non_finite)
            rest = np.where(is_wrong, outputs[name], np.zeros((), outputs[name].dtype))
            outputs[name] = laid_over(excerpt(outputs[name], held[name].size), rest)
    judge = _judge_for(runner, stored)
    padding = judge.reruns(call.inputs, seen=recorded).padding
    wanted = padding.blanked(recorded)
    floors = {
        name: _allowance(wanted[name], score, judge.facts.get(name, OutputFact()))
        for name, score in stored.scores.items()
        if name in recorded
    }
    # A slice with few stored elements only looks small.
    usual = floors | {name: replace(floors.get(name, Usual()), small_axes=()) for name in short}
    verdict = judge.by_table("golden", usual).compare(outputs, recorded, call.inputs)
    if against.same_reference:
        measured = against_reference(runner, call)
        errors = {name: score.error for name, score in measured.scores.items()}
        # Two results that the same reference accepts differ only by a tie, or by rounding.
        then = replace(call, outputs=earlier)
        if verdict.findings and not measured.findings and not against_reference(runner, then).findings:
            verdict = measured
    else:
        errors = {
            name: score.error - stored.scores[name].error for name, score in verdict.scores.items() if name in floors
        }
        _excuse_ties(verdict, padding.blanked(outputs, like=recorded), wanted, stored, judge.variants.roundoff)
    verdict.true_errors = errors
    return excused(runner, call.judged(verdict, held)).lightened()


def _judge_for(runner: Runner, stored: StoredCase) -> Judge:
    """Gives a judge that also knows the masks that were known when the case was recorded."""
    known = {name: Mask.where_true_is(meaning) for name, meaning in stored.true_is.items()}
    return replace(runner.uncalibrated_judge, masks={**runner.uncalibrated_judge.masks, **known})


def padding_of(runner: Runner, profile: int, inputs: Tensors, stored: StoredCase | None) -> Padding:
    judge = _judge_for(runner, stored) if stored else runner.judge(profile)
    return judge.all_padding(inputs)


def _allowance(recorded: Array, score: Score, fact: OutputFact) -> Usual:
    """Gives the floor that lets the golden and the new result each be as far from the truth as they were allowed."""
    peak = float(Ruler.of(recorded, (), fact.fills).size[PEAK])
    widened = 1 + min(score.used, 1)
    return Usual(
        score.allowed * widened / L2_FACTOR,
        score.allowed_peak * widened / PEAK_FACTOR / peak if peak else 0.0,
        rms=0.0 if peak else score.allowed_peak / FLOAT32_NOISE,
        is_recorded=True,
    )


def _excuse_ties(verdict: Verdict, outputs: Tensors, recorded: Tensors, stored: StoredCase, roundoff: float) -> None:
    for finding in list(verdict.findings):
        name = finding.tensor
        room = stored.unstable.get(name, 0)
        if finding.kind == "value" and room > 0:
            is_tie = 0 < _count_jumps(recorded[name], [outputs[name]], roundoff) <= room
        else:
            is_tie = finding.kind in ("value", "shape") and room < 0
        if is_tie:
            verdict.findings.remove(finding)
            verdict.unchecked = "out of range"
            verdict.reason = f"{name!r}: it is random, or differs where the golden was near a tie"
