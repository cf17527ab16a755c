"""golden: the engine gives what it gave when it was recorded."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.strategies import draw_cases
from trtcheck.checks.run import BaseCheck, CheckRun, Lacking, Skipped, Unchecked
from trtcheck.core import (
    Call,
    Case,
    Figure,
    Profile,
    RecordError,
    TrtcheckError,
    absolute,
    counted,
    nearby,
    percent,
    relative,
)
from trtcheck.core.files import temporary_folder
from trtcheck.core.results import has_grown
from trtcheck.core.specs import show_bounds
from trtcheck.failures.failure import Failed, Failure, Replay
from trtcheck.failures.tries import has_failed
from trtcheck.session.session import Session
from trtcheck.session.stored import StoredOutputs
from trtcheck.store import goldens, origins, storage, writes
from trtcheck.store.goldens import Golden, StoredProfile
from trtcheck.store.origins import Origin
from trtcheck.store.short import whole_inputs

Files = dict[str, bytes]
_GENERATED = 6
_AGAIN = "If that is meant, record again with --trt-update-golden."
_KEPT = "The old golden, if there is one, is kept."


class _Stale(Unchecked):
    """It is the golden that is out of date, and so there is no bundle that would blame the engine."""


class GoldenCheck(BaseCheck):
    name = "golden"
    circumstance = "against its golden"

    def __init__(self) -> None:
        self._recordings: dict[Session, tuple[str, Golden] | TrtcheckError] = {}
        """The first test of an engine records all its profiles at once, or none."""
        self._stale: set[Session] = set()

    def run(self, run: CheckRun) -> None:
        if run.target.ambiguous or (run.target.is_broken and run.options.update_golden):
            run.need_reference()
        if run.options.update_golden:
            self._update(run)
        elif run.session in self._stale:
            run.skip("The golden is stale, as the test of an earlier profile says.")
        elif found := _read(run):
            try:
                _compare(run, *found, run.profile)
            except _Stale:
                self._stale.add(run.session)
                raise
        else:
            raise Lacking(f"No golden. Record one: {run.record_command}")

    def _update(self, run: CheckRun) -> None:
        try:
            recording = self._recordings.get(run.session) or _record(run)
        except TrtcheckError as error:
            recording = (Failed if isinstance(error, Failed) else TrtcheckError)(*error.args)
        self._recordings[run.session] = recording
        if isinstance(recording, TrtcheckError):
            raise recording
        verb, golden = recording
        stored = golden.profiles[run.profile.index]
        run.result.counts = {"ok": len(stored.cases)}
        run.note(f"{verb} a golden of {counted(len(stored.cases), 'case')}.")
        _list_left_out(run, stored)


def _read(run: CheckRun) -> tuple[Golden, Files] | None:
    return goldens.read(run.options.folders.golden, run.target.name)


def _compare(run: CheckRun, golden: Golden, files: Files, profile: Profile) -> None:
    again = _AGAIN
    with contextlib.suppress(RecordError):
        if owner := _other_owner(run, golden):
            again = f"The golden is that of {owner.path}. {_AGAIN}"
    if changes := list(goldens.signature_changes(golden, run.signature)):
        raise Failed("the signature has changed since the golden", *changes, again)
    inherited = list(_inherited(golden, profile, run.description.profiles, again))
    if not inherited:
        raise Lacking("The golden has no cases for this profile. Record again with --trt-update-golden.")

    was = ", ".join(golden.environment[key] for key in ("tensorrt", "gpu", "candidate") if key in golden.environment)
    remarks = [f"Recorded with {was}.", again]
    digest = run.session.reference_digest
    if digest and golden.onnx_sha256 and digest != golden.onnx_sha256:
        what = "ONNX file" if run.target.original == run.target.onnx else "reference"
        remarks.insert(0, f"The {what} {run.target.original} has changed since the golden was recorded.")
        run.note(remarks[0])
    if not run.result.precision:
        run.result.precision = f"{golden.precision} (recorded)"
        run.result.precision_name = golden.precision
    run.result.is_compared = True
    for stored in inherited:
        _replay(run, golden, stored, files, profile.index, " ".join(remarks))
        _list_left_out(run, stored)
    run.require_a_check()


def _inherited(golden: Golden, own: Profile, profiles: tuple[Profile, ...], again: str) -> Iterator[StoredProfile]:
    """Gives the recorded profiles that fall to `own`. Each goes to one that takes all that it took, the same if any."""
    for index, stored in enumerate(golden.profiles):
        ends = [{name: getattr(old, end) for name, old in stored.bounds.items()} for end in ("min", "max")]
        heirs = [profile.bounds for profile in profiles if not any(map(profile.refusal, ends))]
        if heirs and own.bounds == (stored.bounds if stored.bounds in heirs else heirs[0]):
            yield stored
        if not heirs and min(index, len(profiles) - 1) == own.index:
            raise Failed(
                "a profile has been narrowed or lost since the golden",
                f"recorded {show_bounds(stored.bounds)}",
                *(f"now      {profile.key}" for profile in profiles),
                again,
            )


def _replay(run: CheckRun, golden: Golden, stored: StoredProfile, files: Files, profile: int, remark: str) -> None:
    digest = run.session.reference_digest if run.target.reference else None
    same_onnx = bool(digest) and digest == golden.onnx_sha256
    is_retrained = digest and golden.onnx_sha256 and not same_onnx
    if is_retrained:  # What was known of the golden was about the old reference, and must not hide that it is stale.
        run.session.known = {key: entry for key, entry in run.session.known.items() if entry.check != "golden"}
    # The worker reads copies, since another run may record over the golden in the meantime.
    inputs = whole_inputs(files[stored.inputs.file], stored.cases, Path(stored.inputs.file))
    copies = {stored.inputs.file: inputs, stored.outputs.file: files[stored.outputs.file]}
    folder = run.cleanup.enter_context(temporary_folder(copies))
    outputs = [StoredOutputs(folder / stored.outputs.file, *entry, same_onnx) for entry in enumerate(stored.cases)]
    replay = functools.partial(run.session.replay_stored, outputs=outputs)
    cases = list(_stored_cases(run, str(folder / stored.inputs.file), stored, profile))
    calls = replay(cases)
    try:
        _require_the_same(calls, stored, remark, replay)
    except Failed:
        if is_retrained and _agrees_with_the_reference(run, cases):
            raise _Stale(
                "the golden is stale: the reference has changed, and the engine agrees with the new one",
                remark,
                f"record:  {run.record_command}",
            ) from None
        run.count(*calls)
        raise
    run.count(*calls)


def _agrees_with_the_reference(run: CheckRun, cases: Sequence[Case]) -> bool:
    statuses = {call.status for call in run.session.replay(cases)}
    return "ok" in statuses and "failed" not in statuses


def _require_the_same(calls: Sequence[Call], stored: StoredProfile, remark: str, replay: Replay) -> None:
    if has_failed(calls):
        case = stored.cases[len(calls) - 1]
        is_short = calls[-1].verdict.findings[0].tensor in case.shapes
        remarks = ["Only the excerpt that the golden holds was compared." if is_short else "", remark]
        raise Failure(calls, remarks=remarks, stored=case, replay=replay)

    errors = defaultdict(list)
    for call, entry in zip(calls, stored.cases, strict=True):
        for name in call.verdict.true_errors.keys() & entry.scores:
            errors[name].append((entry.scores[name].error, call.verdict.true_errors[name]))
    for name, pairs in errors.items():
        old, new = np.median(pairs, 0)
        if has_grown(old, new):
            raise Failed(
                f"the error of {name!r} has grown, although it is within tolerance",
                f"median   relative error {percent(new)} over {counted(len(pairs), 'case')}; it was {percent(old)}",
                remark,
            )


def _stored_cases(run: CheckRun, inputs: str, stored: StoredProfile, profile: int) -> Iterator[Case]:
    for index, entry in enumerate(stored.cases):
        case = Case(profile, sample=inputs, sample_index=index, category="ordinary", label=f"golden: {entry.label}")
        try:
            yield run.session.named_sample(entry.sample, profile, run.path.parent) if entry.sample else case
        except RecordError as error:
            raise Unchecked("a sample of the golden cannot be checked", str(error), _AGAIN) from None


def _list_left_out(run: CheckRun, stored: StoredProfile) -> None:
    if cases := stored.left_out:
        some = "; ".join(dict.fromkeys(cases[:3]))
        more = "; more in the manifest" if len(cases) > 3 else ""
        run.leave_out(f"the golden leaves out {counted(len(cases), 'case')}: {some}{more}")


def _record(run: CheckRun) -> tuple[str, Golden]:
    """Gives what was done, and the golden that holds from now on."""
    old = storage.unless_damaged(lambda: _read(run))
    origin = claim_folder(run)
    if not run.target.reference and any(entry.check == "accuracy" for entry in run.session.known.values()):
        headline = "not recorded, since only a reference tells which values the known failure spoils"
        raise Failed(headline, run.target.no_reference, _KEPT)
    figures: dict[int, list[Figure]] = defaultdict(list)
    for gate in run.gates():
        if gate.outcome == "failed" and not gate.is_unchecked:
            headline = f"not recorded, since the engine fails test_{gate.check}[{gate.subject}]: {gate.headline}"
            raise Failed(headline, *gate.details, _KEPT)
        # The samples' paths stay out of a golden.
        figures[gate.profile].extend(replace(figure, worst=()) for figure in gate.quality)

    files: Files = {}
    profiles = tuple(
        replace(_record_profile(run, profile, files), quality=tuple(figures[profile.index]))
        for profile in run.description.profiles
    )
    new = Golden(
        engine=run.target.name,
        folder=run.target.folder.name,
        engine_sha256=run.session.engine_digest,
        onnx_sha256=run.session.reference_digest,
        precision=run.session.pairing.precision.name,
        environment=dict(run.description.environment),
        inputs={name: str(spec) for name, spec in run.signature.inputs.items()},
        outputs={name: str(spec) for name, spec in run.signature.outputs.items()},
        profiles=profiles,
        plan=run.description.plan,
    )
    if old and _without_results(old[0]) == _without_results(new) and (old[0] == new or _passes(run, *old)):
        return "Nothing has changed. Kept", old[0]
    run.writes += [writes.golden(new, files), origin]
    return "Recorded", new


def _record_profile(run: CheckRun, profile: Profile, files: Files) -> StoredProfile:
    """Adds its tensors to `files`."""
    index = profile.index
    setup = run.setup if profile == run.profile else run.session.setup(index)
    if setup.refusals:
        raise Failed(f"not recorded, since the {' and '.join(setup.refusals)} of profile {index} cannot run", _KEPT)

    # The most telling cases come first, since the budget cuts from the end. No seed of the run goes in.
    space = setup.space
    fixed = corners.corners(space, 0)
    bounds = len(corners.bounds(space, 0))
    odd = [space.case(corners.odd_sizes(space), seed, "generated") for seed in (101, 102)]
    drawn = [replace(case, label="generated") for case in draw_cases(space, _GENERATED, 0)]
    cases = [*fixed[:bounds], *run.session.samples(index), *odd, *drawn[:2], *fixed[bounds:], *drawn[2:]]

    recording = run.session.record(cases, run.settings.golden_budget_mb * 2**20 / len(run.description.profiles))
    if recording.failure:
        headline, *rest = Failure(recording.failure).lines()
        raise Failed(f"not recorded, since on profile {index} {headline}", *rest, _KEPT)
    if not recording.cases:
        raise Failed(
            f"not recorded, since no case of profile {index} could be stored",
            recording.left_out[0],
            f"Give valid inputs under {run.target.where()}. {_KEPT}",
        )
    inputs = goldens.blob_for("inputs", recording.inputs)
    outputs = goldens.blob_for("outputs", recording.outputs)
    files |= {inputs.file: recording.inputs, outputs.file: recording.outputs}
    return StoredProfile(dict(profile.bounds), inputs, outputs, tuple(recording.cases), tuple(recording.left_out))


def _without_results(golden: Golden) -> object:
    """Leaves out what depends on the outputs' last bits, which some engines change from run to run."""
    profiles = [
        (
            profile.bounds,
            profile.inputs,
            [case.sample for case in profile.cases],
            profile.left_out,
            [(figure.metric, figure.least, figure.count) for figure in profile.quality],
        )
        for profile in golden.profiles
    ]
    return replace(golden, profiles=()), profiles


def _passes(run: CheckRun, golden: Golden, files: Files) -> bool:
    """Tries every profile, and leaves no trace in the run."""
    scratch = CheckRun(run.session, run.check, run.profile.index, run.options)
    with contextlib.suppress(Failed, Skipped), scratch.cleanup:
        for profile in run.description.profiles:
            _compare(scratch, golden, files, profile)
        return True
    return False


def claim_folder(run: CheckRun) -> writes.Write:
    """Gives what marks the golden's folder as this engine's. It ends the check if the folder is another model's."""
    target, session = run.target, run.session
    home = _home(run)
    ours = Origin(
        relative(target.engine, home), session.engine_digest, session.reference_digest, session.pairing.precision.name
    )
    manifest = storage.unless_damaged(lambda: goldens.read_manifest(run.options.folders.golden, target.name))
    owner = _other_owner(run, manifest)
    if owner and not _is_same_model(owner, ours):
        old = storage.unless_damaged(lambda: _read(run))
        if not (old and _passes(run, *old)):
            folder = nearby(goldens.folder_of(home, target.name))
            raise Failed(
                f"not recorded, since {folder} belongs to {owner.path}",
                f"Give one of them another name under {target.where()}, or another --trt-golden-dir.",
                f"If {nearby(target.engine)} takes its place, delete {folder}.",
            )
    return writes.origin(target.name, ours)


def _home(run: CheckRun) -> Path:
    return absolute(run.options.golden_home or run.options.folders.golden)


def _other_owner(run: CheckRun, golden: Golden | None) -> Origin | None:
    """Gives the engine that has recorded the folder, with its path from here, unless that is this very file."""
    target = run.target
    origin = origins.read(run.options.folders.golden, target.name)
    if golden and not origin:
        # It knows only the name of its engine folder, which is then taken to lie beside this one.
        path = target.folder.parent / golden.folder / relative(target.engine, target.folder)
        origin = Origin(relative(path, _home(run)), golden.engine_sha256, golden.onnx_sha256, golden.precision)
    if not origin:
        return None
    path = Path(os.path.normpath(_home(run) / origin.path))
    with contextlib.suppress(OSError, ValueError):
        if path.samefile(target.engine):
            return None
    return replace(origin, path=nearby(path))


def _is_same_model(old: Origin, new: Origin) -> bool:
    """Tells whether it was only moved or rebuilt."""
    is_rebuilt = bool(new.onnx_sha256) and (old.onnx_sha256, old.precision) == (new.onnx_sha256, new.precision)
    return is_rebuilt or old.engine_sha256 == new.engine_sha256
