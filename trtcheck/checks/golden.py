"""golden: the engine gives what it gave when it was recorded."""

from __future__ import annotations

import dataclasses
import re
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from trtcheck.compare import explain, tolerance
from trtcheck.compare.norms import norms
from trtcheck.compare.tolerance import L2_FACTOR, PEAK_FACTOR, Pooled
from trtcheck.core import dtypes
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Tensors
from trtcheck.core.errors import TrtcheckError
from trtcheck.core.result import has_grown
from trtcheck.core.specs import Profile, show_bounds, sizes_of
from trtcheck.core.text import counted
from trtcheck.core.verdict import Verdict
from trtcheck.execution.station import Station
from trtcheck.harness import recording
from trtcheck.harness.driver import Step
from trtcheck.harness.failure import report
from trtcheck.harness.job import Failed, Job, Wanting
from trtcheck.records import delivery, storage
from trtcheck.records import golden as goldens
from trtcheck.records.golden import Golden, StoredCase, StoredProfile

_AGAIN = "If that is meant, record again with --trt-update-golden."


def run(job: Job) -> None:
    if job.target.ambiguous:
        job.need_reference()
    if job.options.update_golden:
        _update(job)
        return
    root = job.options.places.golden
    if not (found := goldens.read(root, job.target.name)):
        record = job.command_with("--trt-update-golden")
        raise Wanting(f"No golden. Record one: {record}")
    _compare(job, *found, job.profile)


def _update(job: Job) -> None:
    if "golden" not in job.memo:
        try:
            job.memo["golden"] = _record(job)
        except TrtcheckError as error:
            job.memo["golden"] = (Failed if isinstance(error, Failed) else TrtcheckError)(*error.args)
    if isinstance(outcome := job.memo["golden"], Exception):
        raise outcome
    golden, verb = outcome
    profile = golden.profiles[job.result.profile]
    job.result.counts = {"ok": len(profile.cases)}
    job.result.notes.append(f"{verb} a golden of {counted(len(profile.cases), 'case')}.")
    recording.note_left_out(job, profile)


def _record(job: Job) -> tuple[Golden, str]:
    old = storage.unless_damaged(lambda: goldens.read(job.options.places.golden, job.target.name))
    new, files = recording.make_golden(job)
    if old and recording.same_subject(old[0], new):
        scratch = dataclasses.replace(
            job,
            result=dataclasses.replace(job.result, counts={}, notes=[], not_checked=[], worst={}),
            deliveries=[],
        )
        try:
            for profile in job.description.profiles if old[0] != new else ():
                _compare(scratch, *old, profile)
        except Failed:
            pass
        else:
            return old[0], "Nothing has changed. Kept"
    job.deliveries.append(delivery.golden(new, files))
    return new, "Recorded"


def _compare(job: Job, golden: Golden, files: Mapping[str, bytes], profile: Profile) -> None:
    if changes := list(_signature_changes(job, golden)):
        raise Failed("the signature has changed since the golden", *changes, _AGAIN)
    ours = []
    for index, stored in enumerate(golden.profiles):
        heir = _heir(stored, job.description.profiles)
        if heir is None and min(index, len(job.description.profiles) - 1) == profile.index:
            raise Failed(
                "a profile has been narrowed or lost since the golden",
                f"recorded {show_bounds(stored.bounds)}",
                *(f"now      {other.key}" for other in job.description.profiles),
                _AGAIN,
            )
        if heir is not None and heir.bounds == profile.bounds:
            ours.append(stored)
    if not ours:
        raise Wanting("The golden has no cases for this profile. Record again with --trt-update-golden.")
    digest = recording.onnx_digest(job)
    changed = bool(digest and golden.onnx_sha256 and digest != golden.onnx_sha256)
    remark = f"The ONNX file {job.target.onnx} has changed since the golden was recorded." if changed else ""
    job.result.notes += [remark] if changed else []
    if not job.result.precision:
        job.result.set_precision(golden.precision, "recorded")
    was = ", ".join(golden.environment[key] for key in ("tensorrt", "gpu", "candidate") if key in golden.environment)
    remark = f"{remark} Recorded with {was}. {_AGAIN}".strip()
    for stored in ours:
        # The worker reads copies, since another run may record over the golden in the meantime.
        with tempfile.TemporaryDirectory(prefix="trtcheck-") as copies:
            for blob in (stored.inputs, stored.outputs):
                storage.write_file(Path(copies, blob.file), files[blob.file])
            _replay(job, Path(copies), stored, profile.index, bool(digest) and digest == golden.onnx_sha256, remark)
        recording.note_left_out(job, stored)
    job.require_a_check()


def _signature_changes(job: Job, golden: Golden) -> Iterator[str]:
    def parts(text: str) -> tuple[str, list[str]]:
        dtype, _, sizes = text.partition("[")
        return dtype, [size if re.fullmatch(r"\d+", size) else "?" for size in sizes.rstrip("]").split(",")]

    signature = job.description.signature
    for side, old, new in (
        ("input", golden.inputs, signature.inputs),
        ("output", golden.outputs, signature.outputs),
    ):
        for name in {**old, **new}:
            if name not in old or name not in new:
                yield f"{side} {name!r} is {'new' if name in new else 'gone'}"
                continue
            (old_type, old_sizes), (new_type, new_sizes) = parts(old[name]), parts(str(new[name]))
            # Whether a size is left open differs between builds. The profiles and the cases cover that.
            clash = any("?" not in pair and pair[0] != pair[1] for pair in zip(old_sizes, new_sizes, strict=False))
            if old_type != new_type or len(old_sizes) != len(new_sizes) or clash:
                yield f"{side} {name!r} was {old[name]} and is {new[name]}"


def _heir(stored: StoredProfile, profiles: tuple[Profile, ...]) -> Profile | None:
    """The profile that takes all that the recorded one took: the same one if it is there."""
    heirs = [
        profile
        for profile in profiles
        if all(
            profile.bounds[name].admits(old.min) and profile.bounds[name].admits(old.max)
            for name, old in stored.bounds.items()
        )
    ]
    return min(heirs, key=lambda profile: dict(profile.bounds) != stored.bounds, default=None)


def _replay(job: Job, folder: Path, stored: StoredProfile, profile: int, same_onnx: bool, remark: str) -> None:
    steps = []
    then: dict[str, list[float]] = {}
    now: dict[str, list[float]] = {}
    for index, entry in enumerate(stored.cases):
        case = Case(
            profile,
            sample=str(folder / stored.inputs.file),
            sample_index=index,
            label=f"golden: {entry.label}",
        )
        verdict = job.verdict(stored_trial, case, folder / stored.outputs.file, entry, same_onnx, not index)
        job.count(case, verdict)
        steps.append(Step(case, verdict))
        if verdict.findings:
            report(job, steps, "against its golden", remark, entry)
        for name in verdict.true_errors.keys() & entry.scores.keys():
            then.setdefault(name, []).append(entry.scores[name].error)
            now.setdefault(name, []).append(verdict.true_errors[name])
    for name in now:
        old, new = statistics.median(then[name]), statistics.median(now[name])
        if has_grown(old, new):
            raise Failed(
                f"the error of {name!r} has grown, although it is within tolerance",
                f"median   relative error {new:.1e} over {counted(len(now[name]), 'case')}; it was {old:.1e}",
                remark,
            )


def stored_trial(
    station: Station, case: Case, outputs_file: Path, stored: StoredCase, same_onnx: bool, fresh: bool
) -> Verdict:
    """The verdict against the recorded outputs."""
    if fresh:
        station.restart()
    inputs = station.inputs(case)
    if refusal := station.runtime.profiles[case.profile].refusal(sizes_of(station.runtime.signature, inputs)):
        return Verdict(unchecked="rejected", reason=refusal)
    recorded = station.stored(str(outputs_file), len(station.samples(str(case.sample))))[case.sample_index]
    outputs, called = station.call(case, inputs)
    if not outputs:
        return called
    judge = station.table_judge("golden")
    judge.pooled = {name: _allowance(recorded, name, stored) for name in stored.scores if name in recorded}
    judged = judge.compare(outputs, recorded)
    errors = {
        name: score.error - stored.scores[name].error for name, score in judged.scores.items() if name in stored.scores
    }
    if same_onnx:
        measured = station.against_reference(case, inputs, outputs)
        errors = {name: score.error for name, score in measured.scores.items()}
        # Two results that the same reference accepts differ only by a tie, or by rounding.
        if judged.findings and not measured.findings:
            judged = measured
    else:
        _excuse_ties(judged, outputs, recorded, stored, judge.roundoff)
    judged.true_errors = errors
    return station.conclude(case, called, judged, outputs, recorded)


def _allowance(recorded: Tensors, name: str, stored: StoredCase) -> Pooled:
    """The golden and the new result may each be as far from the truth as they were allowed."""
    score, peak = stored.scores[name], norms(recorded[name])[1]
    widened = 1 + min(score.used, 1)
    return Pooled(
        score.allowed * widened / L2_FACTOR,
        score.allowed_peak * widened / PEAK_FACTOR / peak if peak else 0.0,
        usual=0.0 if peak else score.allowed_peak / tolerance.FLOAT32_NOISE,
        is_final=True,
    )


def _excuse_ties(verdict: Verdict, outputs: Tensors, recorded: Tensors, stored: StoredCase, roundoff: float) -> None:
    for finding in list(verdict.findings):
        name, room = finding.tensor, stored.unstable.get(finding.tensor, 0)
        if finding.kind == "value" and room > 0:
            jump = tolerance.jump_size(recorded[name], roundoff) if dtypes.is_float(recorded[name]) else 0
            room = -1 if 0 < np.count_nonzero(explain.gaps(outputs[name], recorded[name]) > jump) <= room else 0
        if finding.kind in ("value", "shape") and room < 0:
            verdict.findings.remove(finding)
            verdict.unchecked, verdict.reason = (
                "out of range",
                f"{name!r}: it is random, or differs where the golden was near a tie",
            )
