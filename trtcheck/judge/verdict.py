"""The verdict on a call's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from trtcheck.config.settings import OutputRule
from trtcheck.core import Finding, Mask, OutputFact, ReferenceSource, Standing, Tensors, Variants, Verdict
from trtcheck.judge import counting
from trtcheck.judge.metric import OutputGroup
from trtcheck.judge.metrics import metric_named
from trtcheck.judge.norms import is_finite
from trtcheck.judge.output import Output
from trtcheck.judge.padding import Padding, valid_rows
from trtcheck.judge.tolerance import PooledFloor, Reruns

_ALL_BLIND = "every output depends on a query that has nothing to attend to"


@dataclass(frozen=True)
class Judge:
    """A profile's reference, rules and floors. It hands each group of outputs to its metric."""

    variants: Variants
    rules: Mapping[str, OutputRule] = field(default_factory=dict)
    facts: Mapping[str, OutputFact] = field(default_factory=dict)
    floors: Mapping[str, PooledFloor] = field(default_factory=dict)
    against: str = "reference"
    """What messages call the expected outputs."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    has_blind_queries: bool = False
    """Ordinary cases have them. Their rounding would widen the tolerance, so they are looked for in every case."""
    replaced: Variants | None = None
    """The reference's, in a judge that goes by the table. They still tell the blind places."""

    def by_table(self, against: str, floors: Mapping[str, PooledFloor]) -> Judge:
        """For expected outputs that are not the reference's, so that rounding it would say nothing of them."""
        table = Variants(self.variants.precision)
        return dataclasses.replace(self, variants=table, replaced=self.variants, floors=floors, against=against)

    def at(self, source: ReferenceSource, precision: str) -> Judge:
        """As it would be for an engine of another precision."""
        variants = source.variants(dataclasses.replace(self.variants.precision, name=precision))
        return dataclasses.replace(self, variants=variants, floors={})

    def reruns(self, inputs: Tensors, standing: Standing = "ordinary", *, seen: Tensors | None = None) -> Reruns:
        """A NaN in the outputs that were `seen` may come from a blind query."""
        padding = Padding(self.masks, inputs)
        if self.has_blind_queries or (seen and not is_finite(padding.blanked(seen))):
            padding = self.all_padding(inputs)
        return Reruns(self.variants, inputs, standing, padding)

    def compare(
        self,
        actual: Tensors,
        expected: Tensors,
        inputs: Tensors,
        standing: Standing = "ordinary",
        *,
        thorough: bool = False,
    ) -> Verdict:
        """`thorough` measures the case's own floor even if the outputs pass without it."""
        actual, expected = (valid_rows(outputs, self.facts) for outputs in (actual, expected))

        def outside(padding: Padding) -> Verdict:
            if padding.blind and all(padding.places(name, value.shape).all() for name, value in expected.items()):
                if standing != "sample":
                    return Verdict(unchecked="out of range", reason=_ALL_BLIND)
                padding = Padding(self.masks, inputs)
            got, wanted = padding.blanked(actual, like=expected), padding.blanked(expected)
            return self.compare_with(Reruns(self.variants, inputs, standing, padding), got, wanted, thorough=thorough)

        if self.has_blind_queries:
            return outside(self.all_padding(inputs))
        verdict = outside(Padding(self.masks, inputs))
        is_settled = verdict.status == "ok" or (not verdict.findings and is_finite(expected))
        return verdict if is_settled or not (padding := self.all_padding(inputs)).blind else outside(padding)

    def all_padding(self, inputs: Tensors) -> Padding:
        """It takes further runs of the reference, which most models are spared until a case fails."""
        return Padding(self.masks, inputs, (self.replaced or self.variants).blind_places(inputs))

    def compare_with(self, reruns: Reruns, actual: Tensors, expected: Tensors, *, thorough: bool = False) -> Verdict:
        """For several verdicts on one case, which then share the further runs of the reference."""
        names = [name for name in expected if not self.rules.get(name, OutputRule()).ignore]
        if not names:
            return Verdict(unchecked="out of range", reason="no output is left to compare")
        given = f"the engine gave only {', '.join(actual)}"
        verdict = Verdict([Finding("missing", name, given) for name in names if name not in actual])
        outputs = [self.output(name, reruns, actual, expected) for name in names if name in actual]
        if reruns.standing == "ordinary" and any(map(counting.is_beyond_float16, outputs)):
            return self.compare_with(reruns.as_extreme, actual, expected, thorough=thorough)
        groups: dict[str, list[Output]] = {}
        for output in outputs:
            if reason := counting.why_not(output):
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
        return verdict

    def output(self, name: str, reruns: Reruns, actual: Tensors, expected: Tensors) -> Output:
        return Output(
            name=name,
            actual=actual[name],
            expected=expected[name],
            rule=self.rules.get(name, OutputRule()),
            fact=self.facts.get(name, OutputFact()),
            pooled=self.floors.get(name, PooledFloor()),
            reruns=reruns,
            against=self.against,
        )
