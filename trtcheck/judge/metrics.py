"""The ways to compare outputs: the built-in ones, and the metrics of other packages."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtcheck.core import ConfigError, Finding, Score, Tensors, Verdict, extensions, suggest, tensors
from trtcheck.judge import rows
from trtcheck.judge.draws import compare_draws
from trtcheck.judge.floats import compare_by_rule, compare_floats
from trtcheck.judge.output import Output
from trtcheck.judge.ties import compare_integers, compare_whole


@dataclass(frozen=True)
class OutputGroup:
    """Holds those of a call's outputs that name one metric."""

    actual: Tensors
    expected: Tensors
    precision: str


class Metric(ABC):
    """A comparison that `outputs.NAME.compare` can name. A package adds one as a `trtcheck.metrics` entry point."""

    @abstractmethod
    def compare(self, group: OutputGroup) -> Verdict | None:
        """Return nothing to pass. To fail, return `Verdict.wrong(output, why)` or assert."""


def _screen(output: Output, *, any_length: bool = False) -> Finding | None:
    """Finds what is wrong by any metric: the shape, NaN and infinity."""
    fact = output.fact
    may_differ = fact.data_dependent and (any_length or fact.random) and output.actual.ndim == output.expected.ndim
    if not output.has_expected_shape and not may_differ:
        return output.wrong_shape()
    if not output.has_finite_reference:
        advice = "Correct the sample, or set `non_finite` for this output if that is meant."
        return Finding("unjudged", output.name, f"the {output.against} has NaN or infinity", hint=advice)
    return output.non_finite()


def _ordered(outputs: Sequence[Output]) -> Verdict:
    """Compares element by element. Ties excuse an order, so where they can change it, rows are matched as well."""
    verdict = Verdict()
    by_rows = []
    for output in outputs:
        finding, score = _compare_elements(output)
        if finding and output.reruns.exact:
            output = output.against_exact()
            finding, score = _compare_elements(output)
            if finding and _may_have_other_rows(output, finding):
                by_rows.append(output)
                continue
        if score:
            verdict.scores[output.name] = score
        if finding:
            verdict.findings.append(finding)
        elif output.fact.top_counts and not (output.fact.random or output.rule.has_tolerance) and output.reruns.rounded:
            by_rows.append(output)
    verdict.findings += _compare_rows(by_rows)
    return verdict


def _compare_elements(output: Output) -> tuple[Finding | None, Score | None]:
    if finding := _screen(output):
        return finding, None
    if output.fact.random:
        return compare_draws(output), None
    if output.rule.has_tolerance:
        return compare_by_rule(output)
    if not output.is_float:
        return compare_integers(output), None
    finding, score = compare_floats(output)
    if not finding or finding.kind == "coarse":
        finding = compare_whole(output) or finding
    return finding, score


def _may_have_other_rows(output: Output, finding: Finding) -> bool:
    if finding.kind == "shape":
        return rows.has_possible_length(output)
    # One row more and a later one fewer shifts all between them, at the same shape.
    is_of_values = finding.kind in ("value", "coarse") and not output.rule.has_tolerance
    return is_of_values and rows.varying_axis(output) is not None


def _unordered(outputs: Sequence[Output]) -> Verdict:
    """Compares row by row, in any order."""
    findings, by_rows = [], []
    for output in outputs:
        if finding := _screen(output):
            output = output.against_exact()
            finding = _screen(output)
        if finding and not (finding.kind == "shape" and rows.has_possible_length(output)):
            findings.append(finding)
        elif not output.fact.random:
            by_rows.append(output)
        elif finding := compare_draws(output):
            findings.append(finding)
    return Verdict(findings + _compare_rows(by_rows))


def _compare_rows(outputs: Sequence[Output]) -> list[Finding]:
    unscreened = (output.non_finite() for output in outputs if not output.has_expected_shape)
    if findings := list(filter(None, unscreened)):
        return findings
    findings = rows.compare_rows(outputs)
    if findings and outputs[0].reruns.exact:
        return rows.compare_rows([output.against_exact() for output in outputs])
    return findings


def _added(name: str, metric: Metric, outputs: Sequence[Output]) -> Verdict:
    """Asks a user's metric, but not about what would slip through its arithmetic: NaN, and shapes that broadcast."""
    confirmed = (
        _screen(output.against_exact(), any_length=True) for output in outputs if _screen(output, any_length=True)
    )
    if findings := list(filter(None, confirmed)):
        return Verdict(findings)

    def ask(members: Sequence[Output]) -> Verdict:
        actual = tensors.copied({output.name: output.actual for output in members})
        expected = tensors.copied({output.name: output.expected for output in members})
        group = OutputGroup(actual, expected, members[0].variants.precision.name)
        return extensions.verdict_of(f"The metric {name!r}", metric.compare, group)

    verdict = ask(outputs)
    if verdict.findings and outputs[0].reruns.exact:
        return ask([output.against_exact() for output in outputs])
    return verdict


BUILT_IN = {"ordered": _ordered, "unordered": _unordered}


@functools.cache
def metric_named(name: str) -> Callable[[Sequence[Output]], Verdict]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = extensions.installed("trtcheck.metrics", BUILT_IN)
    if name not in entries:
        hint = suggest(name, [*BUILT_IN, *entries])
        raise ConfigError(f"there is no metric {name!r}. {hint} Or install the package that adds it.")
    return functools.partial(_added, name, extensions.create(entries[name], Metric))  # type: ignore[type-abstract]
