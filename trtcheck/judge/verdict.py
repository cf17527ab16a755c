"""The verdict on a call's outputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from trtcheck.config.settings import OutputRule
from trtcheck.core import Category, Finding, Mask, OutputFact, Tensors, Verdict, dtypes
from trtcheck.core.arrays import is_finite, norms
from trtcheck.judge.floats import Floor
from trtcheck.judge.metrics import OutputGroup, metric_named
from trtcheck.judge.output import Output
from trtcheck.judge.padding import Padding, valid_rows
from trtcheck.judge.ruler import L2
from trtcheck.judge.tolerance import L2_FACTOR, VACUOUS, Reruns, Usual, Variants, default_cap

_ALL_UNDEFINED = "every output depends on a query that has nothing to attend to"


@dataclass(frozen=True)
class Judge:
    """A profile's reference, rules and floors. It hands each group of outputs to its metric."""

    variants: Variants
    rules: Mapping[str, OutputRule] = field(default_factory=dict)
    facts: Mapping[str, OutputFact] = field(default_factory=dict)
    usual: Mapping[str, Usual] = field(default_factory=dict)
    max_tolerance: float | None = None
    against: str = "reference"
    """What messages call the expected outputs."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    has_empty_rows: bool = False
    """Ordinary cases have them. Their rounding would widen the tolerance, so they are looked for in every case."""
    replaced: Variants | None = None
    """The reference's, in a judge that goes by the table. They still give the undefined places."""

    @property
    def cap(self) -> float:
        return default_cap(self.variants) if self.max_tolerance is None else self.max_tolerance

    def by_table(self, against: str, usual: Mapping[str, Usual]) -> Judge:
        """For expected outputs that are not the reference's, so that rounding it would say nothing of them."""
        table = Variants(self.variants.precision)
        return replace(self, variants=table, replaced=self.variants, usual=usual, against=against)

    def reruns(
        self,
        inputs: Tensors,
        category: Category = "ordinary",
        *,
        seen: Tensors | None = None,
        medians: Collection[str] = (),
    ) -> Reruns:
        """A NaN in the outputs that were `seen` may come from an empty row of attention."""
        padding = self._padding(inputs)
        if self.has_empty_rows or (seen and not is_finite(padding.blanked(seen))):
            padding = self.all_padding(inputs)
        return Reruns(self.variants, inputs, category, padding, medians)

    def compare(
        self,
        actual: Tensors,
        expected: Tensors,
        inputs: Tensors,
        category: Category = "ordinary",
        *,
        thorough: bool = False,
        medians: Collection[str] = (),
    ) -> Verdict:
        """`thorough` measures the case's own floor even if the outputs pass without it."""
        actual, expected = (valid_rows(outputs, self.facts) for outputs in (actual, expected))

        def outside(padding: Padding) -> Verdict:
            if padding.undefined and all(padding.places(name, value.shape).all() for name, value in expected.items()):
                if category != "sample":
                    return Verdict(unchecked="out of range", reason=_ALL_UNDEFINED)
                padding = self._padding(inputs)
            reruns = Reruns(self.variants, inputs, category, padding, medians)
            got, wanted = padding.blanked(actual, like=expected), padding.blanked(expected)
            return self.compare_with(reruns, got, wanted, thorough=thorough)

        if self.has_empty_rows:
            return outside(self.all_padding(inputs))
        verdict = outside(self._padding(inputs))
        if verdict.status == "ok" or (not verdict.findings and is_finite(expected)):
            return verdict
        padding = self.all_padding(inputs)
        return outside(padding) if padding.undefined else verdict

    def all_padding(self, inputs: Tensors) -> Padding:
        """It takes further runs of the reference, which most models are spared until a case fails."""
        return self._padding(inputs, (self.replaced or self.variants).undefined_places(inputs))

    def _padding(self, inputs: Tensors, undefined: Tensors | None = None) -> Padding:
        return Padding(
            self.masks, inputs, undefined, [name for name, fact in self.facts.items() if not fact.has_tokens]
        )

    def compare_with(self, reruns: Reruns, actual: Tensors, expected: Tensors, *, thorough: bool = False) -> Verdict:
        """For several verdicts on one case, which then share the further runs of the reference."""
        names = [name for name in expected if not self.rules.get(name, OutputRule()).ignore]
        given = f"the engine gave only {', '.join(actual)}"
        verdict = Verdict([Finding("missing", name, given) for name in names if name not in actual])
        outputs = [self.output(name, reruns, actual, expected).unless_it_repeats() for name in names if name in actual]
        groups: dict[str, list[Output]] = {}
        for output in outputs:
            if reason := _why_it_does_not_count(output):
                verdict.unchecked, verdict.reason = "out of range", f"{output.name!r}: {reason}"
            else:
                groups.setdefault(output.rule.compare, []).append(output)
        for metric, members in groups.items():
            group = OutputGroup(
                actual={output.name: output.actual for output in members},
                expected={output.name: output.expected for output in members},
                precision=self.variants.precision.name,
                outputs=members,
                thorough=thorough,
            )
            part = metric_named(metric).compare(group) or Verdict()
            verdict.findings += part.findings
            verdict.scores |= part.scores
        for finding in [finding for finding in verdict.findings if finding.kind == "coarse"]:
            if reruns.category == "extreme":  # No engine is asked to be of use there.
                verdict.findings.remove(finding)
                verdict.unchecked, verdict.reason = "out of range", f"{finding.tensor!r}: {_rounding(reruns)} swamps it"
        return verdict

    def output(self, name: str, reruns: Reruns, actual: Tensors, expected: Tensors) -> Output:
        return Output(
            name=name,
            actual=actual[name],
            expected=expected[name],
            rule=self.rules.get(name, OutputRule()),
            fact=self.facts.get(name, OutputFact()),
            usual=self.usual.get(name, Usual()),
            max_tolerance=self.cap,
            reruns=reruns,
            against=self.against,
        )


def _rounding(reruns: Reruns) -> str:
    return f"honest {reruns.variants.rounds_to.upper()} rounding"


def _why_it_does_not_count(output: Output) -> str | None:
    """The reference alone settles that. A sample always counts, and so does an ordinary case that is finite."""
    reruns, expected = output.reruns, output.expected
    if reruns.category == "sample":
        return None
    if not output.has_finite_reference and not output.against_exact().has_finite_reference:
        return f"the {output.against} is not finite"
    # CPUs give the lowest or the highest integer for a value that does not fit.
    is_wide = output.fact.converted and expected.dtype.kind == "i" and expected.itemsize >= 4
    if is_wide and np.isin(expected, (np.iinfo(expected.dtype).min, np.iinfo(expected.dtype).max)).any():
        return f"an integer overflows in the {output.against}"
    if reruns.category != "extreme" or not reruns.rounded:
        return None
    if _overflows(output, reruns.rounded):
        return f"{_rounding(reruns)} overflows"
    if not output.is_float or output.rule.has_tolerance or output.fact.random or reruns.variants.is_noisy:
        return None
    # A result that cancels to nothing is measured by a little of the output's usual size.
    usual = L2_FACTOR * output.roundoff * output.usual.rms * math.sqrt(expected.size)
    is_swamped = Floor(output).own()[L2] > max(VACUOUS * output.ruler.size[L2], usual)
    return f"{_rounding(reruns)} swamps it" if is_swamped else None


def _overflows(output: Output, rounded: Tensors) -> bool:
    if ranking := output.fact.ranking:
        scores, exact = rounded[ranking.scores], (output.reruns.exact or rounded)[ranking.scores]
        return dtypes.is_float(scores) and math.isinf(norms(scores)[0]) and math.isfinite(norms(exact)[0])
    if output.fact.can_jump and not output.fact.random and output.reruns.overflow_changes(output.name):
        return True
    return output.is_float and math.isinf(norms(output.comparable(rounded[output.name]))[0])
