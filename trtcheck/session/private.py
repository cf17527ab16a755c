"""Samples are private, so goldens and bundles name them. This makes such a name, and finds its sample again."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from trtcheck.cases.samples import find_samples
from trtcheck.config.emit import relative
from trtcheck.config.settings import Target
from trtcheck.core import Call, Case, ConfigError, RecordError, Tensors, files, nearby, tensors
from trtcheck.store.storage import SampleFile, sha256


def name_of(target: Target, call: Call) -> SampleFile | None:
    """Gives None if the call's tensors may be stored."""
    if not call.case.is_users_sample or target.settings.copy_samples:
        return None
    path = Path(str(call.case.sample))
    inputs = _digest(call.inputs) if target.settings.preprocess else None
    return SampleFile(relative(path, target.engine.parent), files.digest([path]), call.case.sample_index, inputs)


def case_of(target: Target, sample: SampleFile, profile: int, home: Path, read: Callable[[Case], Tensors]) -> Case:
    """Its file is looked for from `home`, from the engine's folder, and by its name among the engine's samples."""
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
