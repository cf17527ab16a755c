"""The ways to compare outputs: the built-in ones, and the metrics of other packages."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtcheck.core import ConfigError, Finding, Score, Tensors, Verdict, extensions, suggest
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


Comparison = Callable[[Sequence[Output]], Verdict]


def _screen(output: Output, *, any_length: bool = False) -> Finding | None:
    """Finds what is wrong by any metric: the shape, NaN and infinity."""
    if not output.has_expected_shape:
        if not output.fact.data_dependent or output.actual.ndim != output.expected.ndim:
            return output.wrong_shape()
        if not (any_length or output.fact.random):  # A tie may yet excuse its length, but not a NaN.
            return output.non_finite() or output.wrong_shape()
    if not output.has_finite_reference:
        advice = "Correct the sample, or set `non_finite` for this output if that is meant."
        return Finding("unjudged", output.name, f"the {output.against} has NaN or infinity", hint=advice)
    return output.non_finite()


def _confirmed(compare: Comparison, outputs: Sequence[Output]) -> Verdict:
    """Compares, and lets a failure stand only if the exact run shows it too."""
    verdict = compare(outputs)
    if verdict.findings and outputs[0].reruns.exact:
        return compare([output.against_exact() for output in outputs])
    return verdict


def _elements_and_rows(outputs: Sequence[Output]) -> Verdict:
    """Compares element by element, and matches the rows wherever a setting or a tie allows another order."""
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
        elif not output.fact.random and (output.is_unordered or _ties_excuse_its_order(output)):
            by_rows.append(output)
    verdict.findings += _confirmed(rows.compare_rows, by_rows).findings
    return verdict


def _compare_elements(output: Output) -> tuple[Finding | None, Score | None]:
    if finding := _screen(output):
        return finding, None
    if output.fact.random:
        return compare_draws(output), None
    if output.is_unordered:
        return None, None
    if output.rule.has_tolerance:
        return compare_by_rule(output)
    if not output.is_float:
        return compare_integers(output), None
    finding, score = compare_floats(output)
    if not finding or finding.kind == "coarse":
        finding = compare_whole(output) or finding
    return finding, score


def _ties_excuse_its_order(output: Output) -> bool:
    return bool(output.fact.top_counts and not output.rule.has_tolerance and output.reruns.rounded)


def _may_have_other_rows(output: Output, finding: Finding) -> bool:
    if finding.kind == "shape":
        return rows.has_possible_length(output)
    # One row more and a later one fewer shifts all between them, at the same shape.
    is_of_values = finding.kind in ("value", "coarse") and not (output.rule.has_tolerance or output.is_unordered)
    return is_of_values and rows.varying_axis(output) is not None


def _added(name: str, metric: Metric, outputs: Sequence[Output]) -> Verdict:
    """Asks a user's metric, but not about what would slip through its arithmetic: NaN, and shapes that broadcast."""
    if findings := [finding for output in outputs if (finding := _screen(output, any_length=True))]:
        return Verdict(findings)
    actual = {output.name: output.actual.copy() for output in outputs}
    expected = {output.name: output.expected.copy() for output in outputs}
    group = OutputGroup(actual, expected, outputs[0].variants.precision.name)
    return extensions.verdict_of(f"The metric {name!r}", metric.compare, group)


BUILT_IN = {"ordered": _elements_and_rows, "unordered": _elements_and_rows}


@functools.cache
def metric_named(name: str) -> Comparison:
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = extensions.installed("trtcheck.metrics", BUILT_IN)
    if name not in entries:
        hint = suggest(name, [*BUILT_IN, *entries])
        raise ConfigError(f"there is no metric {name!r}. {hint} Or install the package that adds it.")
    metric = extensions.create(entries[name], Metric)  # type: ignore[type-abstract]
    return functools.partial(_confirmed, functools.partial(_added, name, metric))
