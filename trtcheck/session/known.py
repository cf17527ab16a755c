"""Which findings of a call a `known` entry excuses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from trtcheck.cases.space import Sizes, Space
from trtcheck.config.settings import Known, Target
from trtcheck.core import Call, Case, ConfigError, Finding, Signature, Tensors, sizes_of, suggest


class Engine(Protocol):
    """A `Session` is one, and so is the worker's `Runner`."""

    target: Target
    known: Mapping[int, Known]
    """These entries hold for the check that is running. They go by their place in the settings."""

    @property
    def signature(self) -> Signature: ...

    def space(self, profile: int) -> Space: ...

    def inputs(self, case: Case) -> Tensors: ...


def kind_of(finding: Finding) -> str:
    return "value" if finding.kind == "coarse" else finding.kind


def dimensions(engine: Engine, case: Case) -> Sizes:
    space = engine.space(case.profile)
    if case.sample:
        return space.resolve(space.sizes_in(sizes_of(engine.signature, engine.inputs(case))))
    return space.resolve(dict(case.sizes))


def excused(engine: Engine, call: Call) -> Call:
    """Gives the call without the findings that an entry covers. Its verdict notes those entries."""
    verdict = call.verdict
    for finding in call.verdict.findings:
        score = call.verdict.scores.get(finding.tensor)
        error = score.relative.error if score else math.inf
        keys = [key for key, entry in engine.known.items() if _covers(engine, entry, call, finding, error)]
        # An entry that need not show gets only what no earlier one covers.
        if found := {key: error for key in keys if key == keys[0] or not engine.known[key].intermittent}:
            verdict = replace(
                verdict,
                findings=[other for other in verdict.findings if other != finding],
                scores={name: score for name, score in verdict.scores.items() if name != finding.tensor},
                true_errors={},
                known=verdict.known | found,
            )
    return call.with_verdict(verdict)


def _covers(engine: Engine, entry: Known, call: Call, finding: Finding, error: float) -> bool:
    case = call.case
    kind = entry.kind or ("value" if entry.error is not None else None)
    narrowing = [(kind, kind_of(finding)), (entry.output, finding.tensor), (entry.profile, case.profile)]
    if not case.category:  # A pinned bundle does not tell what its values were.
        narrowing.append((entry.values, call.category))
    if any(wanted not in (None, seen) for wanted, seen in narrowing):
        return False
    # On extreme values, one fault gives errors of any size.
    if entry.error is not None and error > entry.error and call.category != "extreme":
        return False
    sizes = dimensions(engine, case) if entry.sizes else {}
    for name in entry.sizes.keys() - sizes.keys():
        where = engine.target.where("known", "sizes")
        raise ConfigError(f"{where}: there is no dimension {name!r}. {suggest(name, sizes)}")
    return all(low <= sizes[name] <= high for name, (low, high) in entry.sizes.items())
