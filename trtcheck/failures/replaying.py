"""Making a bundle's calls again."""

import functools
from dataclasses import replace
from pathlib import Path

from trtcheck.core import Case, Category, ConfigError, InputError, RecordError, nearby, sizes_of, tensors, tightest
from trtcheck.failures.failure import Replay
from trtcheck.session.session import Session
from trtcheck.session.stored import StoredOutputs
from trtcheck.store import storage
from trtcheck.store.bundles import MANIFEST, WARM_CACHE, Bundle
from trtcheck.store.goldens import StoredCase

# A call that failed has counted once, and nothing may excuse it now.
_CATEGORIES: dict[str, Category] = {"ok": "ordinary", "failed": "sample"}


def cases_of(session: Session, folder: Path, bundle: Bundle) -> list[Case]:
    """Gives a case for each call, on the profile with the bounds that it had, or else the tightest that takes it."""
    path = folder / bundle.inputs.file
    profiles = session.description.profiles
    stored = tensors.split(tensors.decode(path.read_bytes(), path))
    held = [index for index, call in enumerate(bundle.calls) if not call.sample]
    if held != [index for index, inputs in enumerate(stored) if inputs]:
        raise storage.damaged(folder / MANIFEST, "its calls do not fit its inputs")
    is_warm = WARM_CACHE.items() <= bundle.environment.items()
    cases = []
    for index, call in enumerate(bundle.calls):
        is_unchecked = any(finding.kind == "unchecked" for finding in call.findings)
        category = "extreme" if is_unchecked else _CATEGORIES.get(call.status, "extreme")
        case = Case(call.profile, sample=str(path), sample_index=index, category=category, label=folder.name)
        same = [profile for profile in profiles if dict(profile.bounds) == bundle.profiles[call.profile]]
        same.sort(key=lambda profile: profile.index != call.profile)
        try:
            if call.sample:
                case = session.named_sample(call.sample, call.profile, Path(bundle.engine_path).parent)
            sizes = sizes_of(session.description.signature, session.inputs(case))
            profile = same[0] if same else tightest(profiles, sizes)
        except RecordError as error:
            raise RecordError(f"{nearby(folder)}: {error}") from None
        except InputError as error:
            raise RecordError(f"{folder}: call {index + 1} does not fit {session.target.engine}. {error}") from None
        cases.append(replace(case, profile=profile.index, median_of=call.median_of, cold=not is_warm))
    return cases


def by_stored_outputs(session: Session, folder: Path, bundle: Bundle) -> Replay | None:
    """Gives the way to judge the calls by the bundle's outputs, if what they failed against is now only there."""
    if not (bundle.golden or (bundle.onnx_path and not session.target.reference)):
        return None
    if bundle.names_samples and not bundle.golden:
        raise ConfigError(
            f"{nearby(folder)} holds no outputs on its sample, and so needs the reference {bundle.onnx_path}. "
            "Pass --reference FILE."
        )
    true_is = {name: rule.true_is for name, rule in bundle.settings.inputs.items() if rule.true_is}
    outputs = []
    for index, old in enumerate(bundle.calls):
        scores = {name: replace(score, error=0.0) for name, score in old.scores.items()}
        stored = StoredCase("", scores, bundle.golden.unstable if bundle.golden else {}, true_is)
        if bundle.golden and old.findings:
            stored = replace(stored, shapes=bundle.golden.shapes)
        outputs.append(StoredOutputs(folder / bundle.expected.file, index, stored))
    return functools.partial(session.replay_stored, outputs=outputs)
