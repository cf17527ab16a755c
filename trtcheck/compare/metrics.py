"""The built-in metrics, and the registry that adds those of other packages."""

import dataclasses
import functools
from collections.abc import Callable

from trtcheck.compare.metric import Metric, OutputGroup
from trtcheck.compare.output import Comparison, OutOfRange
from trtcheck.core import Finding, Tensors, Verdict, extensions, tensors
from trtcheck.core.errors import ConfigError, suggest


class Ordered(Metric):
    """Element by element, within the measured tolerance."""

    def compare(self, group: OutputGroup) -> Verdict:
        return _each_output(group, lambda output: output.run(output.in_order))


class Unordered(Metric):
    """Row by row, in any order."""

    def compare(self, group: OutputGroup) -> Verdict:
        return _each_output(group, lambda output: output.run(output.in_any_order))


class _Screened(Metric):
    """A user's metric, kept from what would slip through its arithmetic: NaN, and shapes that broadcast."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._ask = functools.partial(extensions.verdict_of, f"The metric {name!r}", metric.compare)

    def compare(self, group: OutputGroup) -> Verdict:
        if (screened := _each_output(group, Comparison.screen)).status != "ok":
            return screened
        verdict = self._ask(_own(group, group.expected))
        # The fast reference has had faults of its own, so no failure rests on it.
        if verdict.findings and (exact := group.reruns.exact):
            return self._ask(_own(group, {name: exact[name] for name in group.expected}))
        return verdict


def _own(group: OutputGroup, expected: Tensors) -> OutputGroup:
    return dataclasses.replace(group, actual=tensors.copied(group.actual), expected=tensors.copied(expected))


BUILT_IN = {"ordered": Ordered(), "unordered": Unordered()}


@functools.cache
def metric_named(name: str) -> Metric:
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = extensions.installed("trtcheck.metrics", BUILT_IN)
    if name not in entries:
        hint = suggest(name, [*BUILT_IN, *entries])
        raise ConfigError(f"there is no metric {name!r}. {hint} Or install the package that adds it.")
    return _Screened(name, extensions.create(entries[name], Metric))  # type: ignore[type-abstract]


def _each_output(group: OutputGroup, compare: Callable[[Comparison], Finding | None]) -> Verdict:
    verdict = Verdict()
    for name in group.expected:
        output = Comparison(group, name)
        try:
            if finding := compare(output):
                verdict.findings.append(finding)
        except OutOfRange as reason:
            verdict.unchecked, verdict.reason = "out of range", f"{name!r}: {reason}"
        else:
            if output.score:
                verdict.scores[name] = output.score
    return verdict
