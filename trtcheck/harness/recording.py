"""--trt-update-golden: record all of an engine's profiles, or none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.strategies import draw_cases
from trtcheck.checks.accuracy import sample_cases
from trtcheck.compare import explain, tolerance
from trtcheck.core import dtypes, tensors
from trtcheck.core import files as model_files
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Tensors
from trtcheck.core.text import counted
from trtcheck.core.verdict import Verdict
from trtcheck.execution.station import Station
from trtcheck.execution.trials import agreement
from trtcheck.graph import model as models
from trtcheck.harness.driver import Step
from trtcheck.harness.failure import describe
from trtcheck.harness.job import Failed, Job
from trtcheck.records import golden as goldens
from trtcheck.records.golden import Golden, StoredCase, StoredProfile

_GENERATED = 6
_KEPT = "The old golden, if there is one, is kept."


def onnx_digest(job: Job) -> str | None:
    """Taken once for all of an engine's profiles, since it reads every weight."""
    if job.target.onnx and "onnx_digest" not in job.memo:
        job.memo["onnx_digest"] = model_files.digest(models.model_files(job.target.onnx))
    return job.memo.get("onnx_digest")


def make_golden(job: Job) -> tuple[Golden, dict[str, bytes]]:
    target, description = job.target, job.description
    if failed := job.memo.get("failed"):
        raise Failed(f"not recorded, since the engine fails {failed}", _KEPT)
    budget = target.settings.golden_budget_mb * 2**20 / len(description.profiles)
    profiles = []
    files: dict[str, bytes] = {}
    for profile in description.profiles:
        if (setup := job.setup(profile.index)).refusals:
            raise Failed(
                f"not recorded, since the {' and '.join(setup.refusals)} of profile {profile.index} cannot run", _KEPT
            )
        recording = job.call(_record, _cases(job, profile.index), budget)
        if isinstance(recording, list):
            headline, *rest = describe(recording)
            raise Failed(f"not recorded, since on profile {profile.index} {headline}", *rest, _KEPT)
        inputs, outputs, cases, left_out = recording
        if not cases:
            raise Failed(
                f"not recorded, since no case of profile {profile.index} could be stored",
                left_out[0],
                f"Raise golden_budget_mb or give valid inputs under {target.where()}. {_KEPT}",
            )
        blobs = goldens.blob_for("inputs", inputs), goldens.blob_for("outputs", outputs)
        files |= {blobs[0].file: inputs, blobs[1].file: outputs}
        profiles.append(StoredProfile(dict(profile.bounds), *blobs, cases, left_out))
    signature = description.signature
    golden = Golden(
        engine=target.name,
        folder=target.folder.name,
        engine_sha256=model_files.digest([target.engine]),
        onnx_sha256=onnx_digest(job),
        precision=job.setup().precision,
        environment=dict(description.environment),
        inputs={name: str(spec) for name, spec in signature.inputs.items()},
        outputs={name: str(spec) for name, spec in signature.outputs.items()},
        profiles=tuple(profiles),
    )
    return golden, files


def same_subject(old: Golden, new: Golden) -> bool:
    """Whether they differ at most in the outputs' last bits, which some engines do from run to run."""

    def bare(golden: Golden) -> object:
        profiles = [(profile.bounds, profile.inputs, profile.left_out) for profile in golden.profiles]
        return dataclasses.replace(golden, profiles=()), profiles

    return bare(old) == bare(new)


def note_left_out(job: Job, profile: StoredProfile) -> None:
    if profile.left_out:
        shown = "; ".join(profile.left_out[:3]) + ("; more in the manifest" if len(profile.left_out) > 3 else "")
        job.result.not_checked.append(f"the golden leaves out {counted(len(profile.left_out), 'case')}: {shown}")


def _cases(job: Job, profile: int) -> list[Case]:
    """The most telling first, since the budget cuts from the end. No seed of the run goes in."""
    space = job.space(profile)
    fixed, first = corners.corners(space, 0), len(corners.bounds(space, 0))
    samples = job.call(sample_cases, profile) if job.target.settings.samples else []
    odd = corners.odd_sizes(space)
    generated = [dataclasses.replace(case, label="generated") for case in draw_cases(space, _GENERATED, 0)]
    seeds = [space.case(odd, seed, "generated") for seed in (101, 102)]
    return [fixed[0], *samples, *seeds, *fixed[1:first], *generated[:2], *fixed[first:], *generated[2:]]


def _record(
    station: Station, cases: Sequence[Case], budget: float
) -> tuple[bytes, bytes, tuple[StoredCase, ...], tuple[str, ...]] | list[Step]:
    """The files and the cases that fit the budget; or the calls up to one that is wrong."""
    kept: list[tuple[Tensors, Tensors, StoredCase]] = []
    left_out, steps = [], []
    station.restart()
    for case in cases:
        label = case.label or ", ".join(f"{name} {values}" for name, values in case.values)
        if not case.sample and station.survey(case.profile).space.input_bytes(case) > budget:
            left_out.append(f"{label} (over the size budget)")
            continue
        inputs, outputs, verdict = _checked_call(station, case)
        steps += [Step(case, verdict)] if outputs or verdict.findings else []
        if verdict.findings:
            return steps
        size = sum(value.nbytes for value in (*inputs.values(), *outputs.values()))
        if verdict.status != "ok" or size > budget:
            left_out.append(f"{label} ({'over the size budget' if verdict.status == 'ok' else verdict.status})")
            continue
        budget -= size
        scores = verdict.scores if station.reference else {}
        kept.append((inputs, outputs, StoredCase(label, scores, _unstable(station, inputs, outputs))))
    inputs_file, outputs_file = (tensors.encode(tensors.join([row[side] for row in kept])) for side in (0, 1))  # type: ignore[misc]
    return inputs_file, outputs_file, tuple(row[2] for row in kept), tuple(left_out)


def _checked_call(station: Station, case: Case) -> tuple[Tensors, Tensors, Verdict]:
    inputs, expected, refused = station.prepare(case)
    if refused:
        return inputs, {}, refused
    outputs, called = station.call(case, inputs)
    if not outputs:
        return inputs, outputs, called
    if station.reference:
        judged = station.against_reference(case, inputs, outputs, expected, thorough=True)
    else:
        with station.new_context(case.profile) as context:
            expected, second = station.call(case, inputs, context)
        judged = agreement(station, case, inputs, outputs, expected, "fresh context") if expected else second
    return inputs, outputs, station.conclude(case, called, judged, outputs, expected)


def _unstable(station: Station, inputs: Tensors, outputs: Tensors) -> dict[str, int]:
    """What near-ties could change, for a later run that has no ONNX to ask."""
    from trtcheck.references.onnx import Opinions

    if not (reference := station.reference):
        return {}
    facts, unstable = reference._output_facts, {}
    evidence = tolerance.Evidence(Opinions(reference, inputs))
    for name, value in outputs.items():
        if facts[name].random:
            unstable[name] = -1
        elif facts[name].can_jump:
            probes = list(evidence.probes(name, 8, both_ways=True))
            jump = tolerance.jump_size(value, reference._judge.roundoff) if dtypes.is_float(value) else 0
            if any(probe.shape != value.shape for probe in probes):
                unstable[name] = -1
            elif probes and (
                count := np.count_nonzero(np.any([explain.gaps(probe, value) > jump for probe in probes], axis=0))
            ):
                unstable[name] = int(count)
    return unstable
