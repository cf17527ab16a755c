"""Earlier failures, which a check tries before anything new: its own last one, and the pinned bundles."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from trtcheck.checks.run import CheckRun, Lacking, Skipped
from trtcheck.core import Case
from trtcheck.failures.failure import Failure, Replay
from trtcheck.failures.replaying import by_stored_outputs, cases_of
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.store import bundles, examples, writes
from trtcheck.store.bundles import Bundle
from trtcheck.store.goldens import StoredCase


def remember_failure(run: CheckRun, failure: Failure) -> None:
    run.writes.append(writes.example(_key(run), [asdict(call.case) for call in failure.calls]))


def try_last_failure(run: CheckRun) -> None:
    cases = examples.recall(tuple[Case, ...], run.options.folders.examples, _key(run))
    if cases and all(_is_still_valid(run, case) for case in cases):
        _try(run, run.replay, cases)


def try_pinned(run: CheckRun) -> None:
    """A check of plain calls tries the bundles of all such checks. Any other tries its own."""
    check = run.check
    for manifest in sorted(run.target.pinned.glob(f"*/{bundles.MANIFEST}")):
        folder, bundle = manifest.parent, bundles.FORMAT.read(manifest)
        owner = run.options.checks.get(bundle.check)
        if bundle.engine != run.target.name:
            continue
        if not owner and check.plain_calls:
            run.result.not_checked.append(f"the pinned bundle {folder.name}: no check {bundle.check!r} is installed")
            if run.options.strict:
                raise Lacking(run.result.not_checked[-1], f"Install the package that adds it, or delete {folder}.")
        elif owner and (owner.name == check.name or (owner.plain_calls and check.plain_calls)):
            cases = cases_of(run.session, folder, bundles.read(folder))
            # A sequence belongs to the profile that it ends on, and an experiment to the one that it starts from.
            if cases[-1 if owner.plain_calls else 0].profile == run.profile.index:
                _try_bundle(run, folder, bundle, cases)


def _try_bundle(run: CheckRun, folder: Path, bundle: Bundle, cases: Sequence[Case]) -> None:
    run.result.notes.append(f"The pinned bundle {folder.name} was tried.")
    is_bare = run.check.plain_calls and not run.target.reference
    by_outputs = by_stored_outputs(run.session, folder, bundle) if is_bare else None
    try:
        _try(run, by_outputs or run.replay, cases)
    except Skipped as skip:
        run.result.not_checked.append(f"the pinned bundle {folder.name}: {skip.summary}")
    except Failure as failure:
        if run.check.searches and not by_outputs:
            raise
        remark = f"These calls are pinned. If the change is meant, delete {folder}."
        stored = (bundle.golden or StoredCase("")) if by_outputs else None
        raise Failure(failure.calls, remarks=[remark], stored=stored) from None


def _try(run: CheckRun, replay: Replay, cases: Sequence[Case]) -> None:
    """A failure that takes several calls may show on only some fresh contexts."""
    calls = try_again(run.session, replay, cases, 1 if len(cases) == 1 else 6)
    run.count(*calls)
    if has_failed(calls):
        raise run.history_failure(calls)


def _key(run: CheckRun) -> str:
    return f"{run.result.check} {run.result.subject}"


def _is_still_valid(run: CheckRun, case: Case) -> bool:
    if case.sample or case.profile >= len(run.description.profiles):
        return False
    space = run.session.space(case.profile)
    offered = {(feed.name, name) for feed in space.feeds.values() for name in feed.distributions}
    return space.admits(dict(case.sizes)) and set(case.values) <= offered
