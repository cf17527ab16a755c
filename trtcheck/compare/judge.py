"""The verdict on a call's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from trtcheck.compare.metric import OutputGroup
from trtcheck.compare.metrics import metric_named
from trtcheck.compare.tolerance import PooledFloor, Reruns
from trtcheck.config.settings import OutputRule
from trtcheck.core import Finding, OutputFact, Tensors, Variants, Verdict


@dataclass(frozen=True)
class Judge:
    """A profile's reference, rules and floors. It hands each group of outputs to its metric."""

    precision: str
    variants: Variants
    rules: Mapping[str, OutputRule] = field(default_factory=dict)
    facts: Mapping[str, OutputFact] = field(default_factory=dict)
    floors: Mapping[str, PooledFloor] = field(default_factory=dict)
    against: str = "reference"
    """What messages call the expected outputs."""

    def by_table(self, against: str, floors: Mapping[str, PooledFloor]) -> Judge:
        """For expected outputs that are not the reference's, so that rounding it would say nothing of them."""
        return dataclasses.replace(self, variants=Variants(self.precision), floors=floors, against=against)

    def compare(self, actual: Tensors, expected: Tensors, inputs: Tensors, *, thorough: bool = False) -> Verdict:
        """`thorough` measures the case's own floor even if the outputs pass without it."""
        rules = {name: rule for name in expected if not (rule := self.rules.get(name, OutputRule())).ignore}
        if not rules:
            return Verdict(unchecked="out of range", reason="no output is left to compare")
        given = f"the engine gave only {', '.join(actual)}"
        verdict = Verdict([Finding("missing", name, given) for name in rules if name not in actual])
        reruns = Reruns(self.variants, inputs)
        for metric in dict.fromkeys(rule.compare for name, rule in rules.items() if name in actual):
            names = [name for name, rule in rules.items() if rule.compare == metric and name in actual]
            group = OutputGroup(
                actual={name: actual[name] for name in names},
                expected={name: expected[name] for name in names},
                precision=self.precision,
                against=self.against,
                rules=rules,
                facts=self.facts,
                floors=self.floors,
                reruns=reruns,
                thorough=thorough,
            )
            part = metric_named(metric).compare(group) or Verdict()
            verdict.findings += part.findings
            verdict.scores |= part.scores
            if part.unchecked:
                verdict.unchecked, verdict.reason = part.unchecked, part.reason
        return verdict
