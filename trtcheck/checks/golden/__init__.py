"""golden: the engine gives what it gave when it was recorded."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from trtcheck.checks.golden import namesakes, recording
from trtcheck.checks.run import BaseCheck, CheckRun, Lacking, Skipped
from trtcheck.core import Case, Profile, RecordError, TrtcheckError, counted, percent
from trtcheck.core.files import temporary_folder
from trtcheck.core.results import has_grown
from trtcheck.core.specs import show_bounds
from trtcheck.failures.failure import Failed, Failure
from trtcheck.failures.tries import has_failed
from trtcheck.session.session import Session
from trtcheck.session.stored import StoredOutputs
from trtcheck.store import goldens, storage, writes
from trtcheck.store.goldens import Golden, StoredProfile

_AGAIN = "If that is meant, record again with --trt-update-golden."


class GoldenCheck(BaseCheck):
    name = "golden"
    circumstance = "against its golden"

    def __init__(self) -> None:
        self._recordings: dict[Session, tuple[Golden, str] | TrtcheckError] = {}
        """The first test of an engine records all its profiles at once."""

    def run(self, run: CheckRun) -> None:
        if run.target.ambiguous or (run.target.is_broken and run.options.update_golden):
            run.need_reference()
        if run.options.update_golden:
            self._update(run)
            return
        root = run.options.folders.golden
        if not (found := goldens.read(root, run.target.name)):
            record = run.command_with("--trt-update-golden")
            raise Lacking(f"No golden. Record one: {record}")
        _compare(run, *found, run.profile)

    def _update(self, run: CheckRun) -> None:
        if run.session not in self._recordings:
            try:
                self._recordings[run.session] = _record(run)
            except TrtcheckError as error:
                self._recordings[run.session] = (Failed if isinstance(error, Failed) else TrtcheckError)(*error.args)
        if isinstance(done := self._recordings[run.session], TrtcheckError):
            raise done
        profile = done[0].profiles[run.profile.index]
        run.result.counts = {"ok": len(profile.cases)}
        run.result.notes.append(f"{done[1]} a golden of {counted(len(profile.cases), 'case')}.")
        recording.note_left_out(run, profile)


def _record(run: CheckRun) -> tuple[Golden, str]:
    old = _old(run)
    origin = namesakes.claim(run, functools.partial(_passes, run, old))
    new, files = recording.make_golden(run)
    if old and recording.same_subject(old[0], new) and (old[0] == new or _passes(run, old)):
        return old[0], "Nothing has changed. Kept"
    run.writes += [writes.golden(new, files), origin]
    return new, "Recorded"


def _old(run: CheckRun) -> tuple[Golden, dict[str, bytes]] | None:
    return storage.unless_damaged(lambda: goldens.read(run.options.folders.golden, run.target.name))


def passes_golden(run: CheckRun) -> bool:
    return _passes(run, _old(run))


def _passes(run: CheckRun, old: tuple[Golden, dict[str, bytes]] | None) -> bool:
    """Tries every profile, and leaves no trace in the run."""
    if not old:
        return False
    scratch = CheckRun(run.session, GoldenCheck(), run.profile.index, run.options)
    try:
        with scratch.cleanup:
            for profile in run.description.profiles:
                _compare(scratch, *old, profile)
    except (Failed, Skipped):
        return False
    return True


def _compare(run: CheckRun, golden: Golden, files: Mapping[str, bytes], profile: Profile) -> None:
    again = f"{namesakes.remark(run, golden)} {_AGAIN}".strip()
    if changes := list(goldens.signature_changes(golden, run.signature)):
        raise Failed("the signature has changed since the golden", *changes, again)
    ours = []
    for index, stored in enumerate(golden.profiles):
        heir = _heir(stored, run.description.profiles)
        if heir is None and min(index, len(run.description.profiles) - 1) == profile.index:
            raise Failed(
                "a profile has been narrowed or lost since the golden",
                f"recorded {show_bounds(stored.bounds)}",
                *(f"now      {other.key}" for other in run.description.profiles),
                again,
            )
        if heir is not None and heir.bounds == profile.bounds:
            ours.append(stored)
    if not ours:
        raise Lacking("The golden has no cases for this profile. Record again with --trt-update-golden.")
    digest = run.session.reference_digest
    what = "ONNX file" if run.target.original == run.target.onnx else "reference"
    remark = ""
    if digest and golden.onnx_sha256 and digest != golden.onnx_sha256:
        remark = f"The {what} {run.target.original} has changed since the golden was recorded."
        run.result.notes.append(remark)
    if not run.result.precision:
        run.result.precision, run.result.precision_name = f"{golden.precision} (recorded)", golden.precision
    was = ", ".join(golden.environment[key] for key in ("tensorrt", "gpu", "candidate") if key in golden.environment)
    remark = f"{remark} Recorded with {was}. {again}".strip()
    same_onnx = bool(digest and run.target.reference) and digest == golden.onnx_sha256
    run.result.is_compared = True
    for stored in ours:
        # The worker reads copies, since another run may record over the golden in the meantime.
        copies = temporary_folder({blob.file: files[blob.file] for blob in (stored.inputs, stored.outputs)})
        _replay(run, run.cleanup.enter_context(copies), stored, profile.index, remark, same_onnx=same_onnx)
        recording.note_left_out(run, stored)
    run.require_a_check()


def _heir(stored: StoredProfile, profiles: tuple[Profile, ...]) -> Profile | None:
    """Gives the profile that takes all that the recorded one took: the same one if it is there."""
    ends = [{name: getattr(old, end) for name, old in stored.bounds.items()} for end in ("min", "max")]
    heirs = [profile for profile in profiles if not any(map(profile.refusal, ends))]
    return min(heirs, key=lambda profile: dict(profile.bounds) != stored.bounds, default=None)


def _cases(run: CheckRun, inputs: str, stored: StoredProfile, profile: int) -> Iterator[Case]:
    for index, entry in enumerate(stored.cases):
        case = Case(profile, sample=inputs, sample_index=index, category="ordinary", label=f"golden: {entry.label}")
        try:
            yield run.session.named_sample(entry.sample, profile, run.path.parent) if entry.sample else case
        except RecordError as error:
            raise Failed("a sample of the golden cannot be checked", str(error), _AGAIN) from None


def _replay(run: CheckRun, folder: Path, stored: StoredProfile, profile: int, remark: str, *, same_onnx: bool) -> None:
    outputs = [StoredOutputs(folder / stored.outputs.file, *entry, same_onnx) for entry in enumerate(stored.cases)]
    replay = functools.partial(run.session.replay_stored, outputs=outputs)
    calls = replay(_cases(run, str(folder / stored.inputs.file), stored, profile))
    run.count(*calls)
    if has_failed(calls):
        raise Failure(calls, remarks=[remark], stored=stored.cases[len(calls) - 1], replay=replay)
    then: dict[str, list[float]] = {}
    now: dict[str, list[float]] = {}
    for call, entry in zip(calls, stored.cases, strict=True):
        for name in call.verdict.true_errors.keys() & entry.scores.keys():
            then.setdefault(name, []).append(entry.scores[name].error)
            now.setdefault(name, []).append(call.verdict.true_errors[name])
    for name in now:
        old, new = statistics.median(then[name]), statistics.median(now[name])
        if has_grown(old, new):
            raise Failed(
                f"the error of {name!r} has grown, although it is within tolerance",
                f"median   relative error {percent(new)} over {counted(len(now[name]), 'case')}; it was {percent(old)}",
                remark,
            )
