"""Samples are private, so goldens and bundles name them. This makes such a name, and finds its sample again."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from trtcheck.config.emit import relative
from trtcheck.core import Case, files, tensors
from trtcheck.core.errors import ConfigError, RecordError
from trtcheck.core.text import nearby
from trtcheck.execution.runner import Runner
from trtcheck.records.storage import SampleFile, sha256


def name_of(runner: Runner, case: Case) -> SampleFile | None:
    """None if the case's tensors may be stored."""
    target = runner.engine.target
    if not case.is_users_sample or target.settings.copy_samples:
        return None
    path = Path(str(case.sample))
    inputs = _inputs_digest(runner, case) if target.settings.preprocess else None
    return SampleFile(relative(path, target.engine.parent), files.digest([path]), case.sample_index, inputs)


def case_of(runner: Runner, sample: SampleFile, profile: int, homes: Sequence[Path]) -> Case:
    """Its file is looked for from each of `homes`, and by its name among the engine's samples."""
    paths = [Path(os.path.normpath(home / sample.file)) for home in homes]
    with contextlib.suppress(ConfigError):  # It is this sample that has to be named, and not the pattern.
        paths += [path for path in runner.sample_files[0] if path.name == paths[0].name]
    present = [path for path in paths if path.is_file()]
    if not present:
        raise RecordError(f"The sample {nearby(paths[0])} is missing. Restore it, or name its new folder as `samples`.")
    same = next((path for path in present if files.digest([path]) == sample.sha256), None)
    if not same:
        raise RecordError(f"The sample {nearby(present[0])} has changed. Restore it.")
    case = Case(profile, sample=str(same), sample_index=sample.index, label=same.name)
    is_preprocessed = bool(runner.engine.target.settings.preprocess)
    if sample.inputs_sha256 and not is_preprocessed:
        raise RecordError(
            f"The sample {nearby(same)} went through `preprocess`, which is not given. Name that function."
        )
    if is_preprocessed and sample.inputs_sha256 != _inputs_digest(runner, case):
        raise RecordError(
            f"The sample {nearby(same)} gives other inputs, since `preprocess` has changed or is random. Restore that."
        )
    return case


def _inputs_digest(runner: Runner, case: Case) -> str:
    cases = runner.engine.own_samples(str(case.sample))[case.sample_index :][:1]
    return sha256(tensors.encode(tensors.join([sample.inputs for sample in cases])))
