"""Making a bundle's calls again, in the way of the check that failed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from trtcheck.core import Call, Case, Standing, sizes_of, tightest
from trtcheck.core.errors import ConfigError, InputError, RecordError
from trtcheck.core.text import nearby
from trtcheck.execution import named_samples
from trtcheck.execution.runner import Runner
from trtcheck.execution.stored import StoredOutputs, stored_trial
from trtcheck.harness.check import Check
from trtcheck.harness.run import CheckRun
from trtcheck.harness.warmth import as_cold, warm_up
from trtcheck.records import storage
from trtcheck.records.bundle import MANIFEST, WARM_CACHE, Bundle
from trtcheck.records.golden import StoredCase

# A call that failed has counted once, and nothing may excuse it now.
_STANDINGS: dict[str, Standing] = {"ok": "ordinary", "failed": "sample"}


def cases_of(runner: Runner, folder: Path, bundle: Bundle) -> list[Case]:
    """The bundle's calls, each on the profile that has the bounds it had, or else the tightest that takes it."""
    path, runtime = str(folder / bundle.inputs.file), runner.runtime
    stored, homes = runner.engine.samples(path), [Path(bundle.engine_path).parent, runner.engine.target.engine.parent]
    held = [index for index, call in enumerate(bundle.calls) if not call.sample]
    if held != [index for index, inputs in enumerate(stored) if inputs]:
        raise storage.damaged(folder / MANIFEST, "its calls do not fit its inputs")
    cases = []
    for index, call in enumerate(bundle.calls):
        is_unchecked = any(finding.kind == "unchecked" for finding in call.findings)
        standing = "extreme" if is_unchecked else _STANDINGS.get(call.status, "extreme")
        case = Case(call.profile, sample=path, sample_index=index, standing=standing, label=folder.name)
        if call.sample:
            try:
                case = named_samples.case_of(runner, call.sample, call.profile, homes)
            except RecordError as error:
                raise RecordError(f"{nearby(folder)}: {error}") from None
        inputs = runner.inputs(case)
        same = [profile for profile in runtime.profiles if dict(profile.bounds) == bundle.profiles[call.profile]]
        same.sort(key=lambda profile: profile.index != call.profile)
        try:
            profile = same[0] if same else tightest(runtime.profiles, sizes_of(runtime.signature, inputs))
        except InputError as error:
            raise RecordError(
                f"{folder}: call {index + 1} does not fit {runner.engine.target.engine}. {error}"
            ) from None
        cases.append(dataclasses.replace(case, profile=profile.index, median_of=call.median_of))
    return as_cold(cases, not WARM_CACHE.items() <= bundle.environment.items())


def profile_of(check: Check, cases: Sequence[Case]) -> int:
    """A sequence belongs to the profile that it ends on, and an experiment to the one that it starts from."""
    return cases[-1 if check.plain_calls else 0].profile


def uses_stored_outputs(run: CheckRun, bundle: Bundle) -> bool:
    """Whether what the calls failed against is now only in the bundle."""
    return run.check.plain_calls and bool(bundle.golden or (bundle.onnx_path and not run.target.reference))


def replay(run: CheckRun, folder: Path, bundle: Bundle, cases: Sequence[Case]) -> list[Call]:
    """One try: a call for each case, or those up to one that fails."""
    attempt = functools.partial(_attempt, run, folder, bundle)
    warm_up(run, cases, attempt)
    return attempt(cases)


def _attempt(run: CheckRun, folder: Path, bundle: Bundle, cases: Sequence[Case]) -> list[Call]:
    if not uses_stored_outputs(run, bundle):
        return run.check.replay(run, cases)
    if bundle.names_samples and not bundle.golden:
        raise ConfigError(
            f"{nearby(folder)} holds no outputs on its sample, and so needs the reference {bundle.onnx_path}. "
            "Pass --reference FILE."
        )
    calls: list[Call] = []
    true_is = {name: rule.true_is for name, rule in bundle.settings.inputs.items() if rule.true_is}
    for case, old in zip(cases, bundle.calls, strict=True):
        scores = {name: dataclasses.replace(score, error=0.0) for name, score in old.scores.items()}
        stored = StoredCase("", scores, bundle.golden.unstable if bundle.golden else {}, true_is)
        against = StoredOutputs(folder / bundle.expected.file, len(calls), stored)
        calls.append(run.attempt(stored_trial, case, against, fresh=not calls))
        if calls[-1].failed:
            break
    return calls
