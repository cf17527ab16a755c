"""The verdict on a call's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtcheck.compare.output import Comparison, OutOfRange
from trtcheck.compare.tolerance import Evidence, Opinions, Pooled, pool
from trtcheck.config.settings import OutputRule
from trtcheck.core import dtypes
from trtcheck.core.dtypes import Tensors
from trtcheck.core.facts import OutputFact
from trtcheck.core.precision import ROUNDOFF
from trtcheck.core.verdict import Finding, Verdict


class Judge:
    """`against` is what messages call the expected outputs."""

    def __init__(
        self,
        precision: str,
        rules: Mapping[str, OutputRule],
        facts: Mapping[str, OutputFact],
        roundoff: float | None = None,
        against: str = "reference",
    ) -> None:
        self.precision, self.rules, self.facts, self.against = precision, rules, facts, against
        self.roundoff = roundoff or ROUNDOFF[precision]
        self.pooled: dict[str, Pooled] = {}

    def calibrate(self, runs: Sequence[tuple[Tensors, Tensors]]) -> dict[str, Pooled]:
        """The pooled floors, from pairs of exact and rounded outputs."""
        return {
            name: pool(
                [(exact[name], rounded[name]) for exact, rounded in runs],
                self.roundoff,
                self._fact(name).can_jump,
            )
            for name, value in (runs[0][0].items() if runs else ())
            if dtypes.is_float(value)
        }

    def compare(
        self, actual: Tensors, expected: Tensors, opinions: Opinions | None = None, thorough: bool = False
    ) -> Verdict:
        """`thorough` measures the case's own floor even if the outputs pass without it."""
        verdict = Verdict(shapes={name: value.shape for name, value in actual.items()})
        evidence = Evidence(opinions)
        for name in expected:
            rule = self.rules.get(name, OutputRule())
            if rule.ignore:
                continue
            if name not in actual:
                verdict.findings.append(Finding("missing", name, f"the engine gave only {', '.join(actual)}"))
                continue
            comparison = Comparison(
                name, actual[name], expected[name], rule, self._fact(name), self.pooled.get(name, Pooled()),
                evidence, self.precision, self.roundoff, self.against, thorough,
            )  # fmt: skip
            try:
                if finding := comparison.run():
                    verdict.findings.append(finding)
            except OutOfRange as reason:
                verdict.unchecked, verdict.reason = "out of range", f"{name!r}: {reason}"
            else:
                if comparison.score:
                    verdict.scores[name] = comparison.score
        if all(self.rules.get(name, OutputRule()).ignore for name in expected):
            verdict.unchecked, verdict.reason = "out of range", "no output is left to compare"
        return verdict

    def _fact(self, name: str) -> OutputFact:
        return self.facts.get(name, OutputFact())
