"""Known failures: which entries hold for a check, and the cases that make them show."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from trtcheck.checks.run import CheckRun
from trtcheck.config.settings import Known
from trtcheck.core import HEADLINES, Case, ConfigError, suggest


def tensorrt_version(environment: Mapping[str, str]) -> str:
    """Gives its numbers, or "" for a candidate."""
    match = re.search(r"\d+(\.\d+)*", environment.get("tensorrt", ""))
    return match[0] if match else ""


def entries_for(run: CheckRun) -> Iterator[tuple[int, Known]]:
    """Gives the check's own entries on this GPU and version, and those of `accuracy`, whose faults others meet too."""
    environment = run.description.environment
    version = tensorrt_version(environment)
    recording = {"golden": run.options.update_golden, "timing": run.options.update_timings}
    for key, entry in enumerate(run.settings.known):
        _require_names(run, entry)
        if recording.get(entry.check):  # It is about what was recorded before, and must not hide a refusal to record.
            continue
        if entry.tensorrt and not (version and SpecifierSet(entry.tensorrt).contains(version)):
            continue
        if entry.gpu and not fnmatch.fnmatchcase(environment.get("gpu", ""), entry.gpu):
            continue
        if entry.check == run.check.name or (entry.check == "accuracy" and run.check.plain_calls):
            yield key, entry
        elif entry.check == "accuracy" and (entry.error or entry.kind not in (None, "value")):
            # Two runs of the engine that are each that far off can differ by twice as much.
            yield key, replace(entry, error=entry.error and 2 * entry.error)


def _require_names(run: CheckRun, entry: Known) -> None:
    signature = run.signature
    choices = {"check": run.options.checks, "output": {**signature.outputs, **signature.inputs}, "kind": HEADLINES}
    for key, names in choices.items():
        if (name := getattr(entry, key)) not in (None, *names):
            raise ConfigError(f"{run.target.where('known', key)} cannot be {name!r}. {suggest(name, names)}")


def cases_at_the_ends(run: CheckRun) -> Iterator[Case]:
    """Gives the smallest and the largest sizes of each entry, so that a failure at a rare size shows in every run."""
    space = run.space()
    for entry in run.session.known.values():
        for end in (0, 1):
            sizes = {dim.name: entry.sizes[dim.name][end] for dim in space.free if dim.name in entry.sizes}
            if sizes:
                yield space.case(space.corner("opt", **sizes), run.seed)


def is_general(entry: Known) -> bool:
    """Tells whether it says nothing of calls, and so covers a failure that has none, as a slowdown has."""
    return not (entry.output or entry.sizes or entry.kind or entry.values) and entry.error is None
