"""The ways to compare outputs: the base of them all, the built-in ones, and those of other packages."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtcheck.core import ConfigError, Finding, Score, Tensors, Verdict, extensions, suggest, tensors
from trtcheck.judge import rows
from trtcheck.judge.discrete import compare_integers, compare_whole
from trtcheck.judge.draws import compare_draws
from trtcheck.judge.floats import compare_by_rule, compare_floats
from trtcheck.judge.output import Output


@dataclass(frozen=True, kw_only=True)
class OutputGroup:
    """Those of a call's outputs that name one metric. The first three fields are public."""

    actual: Tensors
    expected: Tensors
    precision: str
    outputs: Sequence[Output]
    thorough: bool
    """Measure the case's own floor even if the outputs pass without it."""


class Metric(ABC):
    """A comparison that `outputs.NAME.compare` can name. A package adds one as a `trtcheck.metrics` entry point."""

    @abstractmethod
    def compare(self, group: OutputGroup) -> Verdict | None:
        """Return nothing to pass. To fail, return `Verdict.wrong(output, why)` or assert."""


class Ordered(Metric):
    """Element by element, within the measured tolerance. Ties excuse an order, so rows are then matched as well."""

    def compare(self, group: OutputGroup) -> Verdict:
        verdict, picked = Verdict(), []
        for output in group.outputs:
            finding, score = _in_order(output, probing=False, thorough=group.thorough)
            if finding and output.reruns.exact:
                output = output.against_exact()
                finding, score = _in_order(output, probing=True, thorough=group.thorough)
                # One row more and a later one fewer shifts all between them, at the same shape.
                if finding and _has_other_rows(output, finding):
                    picked.append(output)
                    continue
            is_settled = finding or output.fact.random or output.rule.has_tolerance
            if output.fact.top_counts and not is_settled and output.reruns.rounded:
                picked.append(output)
            verdict.findings += filter(None, [finding])
            verdict.scores |= {output.name: score} if score else {}
        verdict.findings += _in_any_order(picked)
        return verdict


class Unordered(Metric):
    """Row by row, in any order."""

    def compare(self, group: OutputGroup) -> Verdict:
        verdict, fitting = Verdict(), []
        for output in group.outputs:
            output = output.against_exact() if _screened(output) else output
            if (finding := _screened(output)) and not (finding.kind == "shape" and rows.has_possible_length(output)):
                verdict.findings.append(finding)
            elif output.fact.random:
                verdict.findings += filter(None, [compare_draws(output)])
            else:
                fitting.append(output)
        verdict.findings += _in_any_order(fitting)
        return verdict


class _Added(Metric):
    """A user's metric, kept from what would slip through its arithmetic: NaN, and shapes that broadcast."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._ask = functools.partial(extensions.verdict_of, f"The metric {name!r}", metric.compare)

    def compare(self, group: OutputGroup) -> Verdict:
        suspects = [output.against_exact() for output in group.outputs if _screened(output, any_length=True)]
        if findings := [finding for output in suspects if (finding := _screened(output, any_length=True))]:
            return Verdict(findings)
        verdict = self._ask(_own(group, group.expected))
        if verdict.findings and group.outputs[0].reruns.exact:
            return self._ask(_own(group, {output.name: output.against_exact().expected for output in group.outputs}))
        return verdict


def _own(group: OutputGroup, expected: Tensors) -> OutputGroup:
    return replace(group, actual=tensors.copied(group.actual), expected=tensors.copied(expected))


def _screened(output: Output, *, any_length: bool = False) -> Finding | None:
    """What is wrong by any metric."""
    actual, expected, fact = output.actual, output.expected, output.fact
    may_differ = fact.data_dependent and (any_length or fact.random) and actual.ndim == expected.ndim
    if actual.shape != expected.shape and not may_differ:
        return output.wrong_shape()
    if not output.has_finite_reference:
        advice = "Correct the sample, or set `non_finite` for this output if that is meant."
        return Finding("unjudged", output.name, f"the {output.against} has NaN or infinity", hint=advice)
    return output.non_finite()


def _in_order(output: Output, *, probing: bool, thorough: bool) -> tuple[Finding | None, Score | None]:
    if finding := _screened(output):
        return finding, None
    if output.fact.random:
        return compare_draws(output), None
    if output.rule.has_tolerance:
        return compare_by_rule(output)
    if not output.is_float:
        return compare_integers(output, probing=probing), None
    finding, score = compare_floats(output, probing=probing, thorough=thorough)
    is_explained = not finding or finding.kind == "coarse"
    return (is_explained and compare_whole(output, probing=probing)) or finding, score


def _has_other_rows(output: Output, finding: Finding) -> bool:
    if finding.kind == "shape":
        return rows.has_possible_length(output)
    return (
        finding.kind in ("value", "coarse") and not output.rule.has_tolerance and rows.varying_axis(output) is not None
    )


def _in_any_order(outputs: list[Output]) -> list[Finding]:
    lost = [
        finding
        for output in outputs
        if output.actual.shape != output.expected.shape and (finding := output.non_finite())
    ]
    if lost or not (findings := list(rows.compare_rows(outputs))) or not outputs[0].reruns.exact:
        return lost or findings
    exact = [output.against_exact() for output in outputs]
    return list(rows.compare_rows(exact))


BUILT_IN = {"ordered": Ordered(), "unordered": Unordered()}


@functools.cache
def metric_named(name: str) -> Metric:
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = extensions.installed("trtcheck.metrics", BUILT_IN)
    if name not in entries:
        hint = suggest(name, [*BUILT_IN, *entries])
        raise ConfigError(f"there is no metric {name!r}. {hint} Or install the package that adds it.")
    return _Added(name, extensions.create(entries[name], Metric))  # type: ignore[type-abstract]
