"""Pinned bundles: failures that every later run tries again."""

from collections.abc import Sequence
from pathlib import Path

from trtcheck.core import Case
from trtcheck.harness import replay
from trtcheck.harness.failure import report, tries_for, try_again
from trtcheck.harness.run import CheckRun, Lacking, Skipped
from trtcheck.records import bundle as bundles
from trtcheck.records.bundle import Bundle
from trtcheck.records.golden import StoredCase


def try_pinned(run: CheckRun) -> None:
    """A check of plain calls tries the bundles of all such checks. Any other tries its own."""
    for manifest in sorted(run.target.pinned.glob(f"*/{bundles.MANIFEST}")):
        folder, bundle = manifest.parent, bundles.FORMAT.read(manifest)
        owner = run.options.checks.get(bundle.check)
        if bundle.engine != run.target.name:
            continue
        if not owner and run.check.plain_calls:
            run.result.not_checked.append(f"the pinned bundle {folder.name}: no check {bundle.check!r} is installed")
            if run.options.strict:
                raise Lacking(run.result.not_checked[-1], f"Install the package that adds it, or delete {folder}.")
        elif owner and (owner.name == run.check.name or (owner.plain_calls and run.check.plain_calls)):
            cases = run.ask(replay.cases_of, folder, bundles.read(folder))
            if replay.profile_of(owner, cases) == run.profile.index:
                _try(run, folder, bundle, cases)


def _try(run: CheckRun, folder: Path, bundle: Bundle, cases: Sequence[Case]) -> None:
    run.result.notes.append(f"The pinned bundle {folder.name} was tried.")
    by_stored_outputs = not run.target.reference and replay.uses_stored_outputs(run, bundle)
    if run.check.searches and not by_stored_outputs:
        try_again(run, cases)
        return
    for _ in tries_for(cases):
        try:
            calls = replay.replay(run, folder, bundle, cases)
        except Skipped as skip:
            run.result.not_checked.append(f"the pinned bundle {folder.name}: {skip.summary}")
            return
        for call in calls:
            run.count(call)
        if any(call.failed for call in calls):
            stored = (bundle.golden or StoredCase("")) if by_stored_outputs else None
            remark = f"These calls are pinned. If the change is meant, delete {folder}."
            report(run, calls, remark=remark, stored=stored)
