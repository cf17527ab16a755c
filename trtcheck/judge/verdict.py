"""The verdict on a call's outputs, and which cases count."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from trtcheck.config.settings import OutputRule
from trtcheck.core import (
    Category,
    Finding,
    Mask,
    OutputFact,
    Tensors,
    Verdict,
    all_finite,
    identical,
    is_finite,
    tensors,
)
from trtcheck.judge.floats import Floor, is_plainly_right
from trtcheck.judge.metrics import metric_named
from trtcheck.judge.output import Output
from trtcheck.judge.padding import Padding, valid_rows
from trtcheck.judge.ruler import L2
from trtcheck.judge.tolerance import BF16_CAP, CAP, L2_FACTOR, QUANTIZED_CAP, VACUOUS, Reruns, Usual, Variants


@dataclass(frozen=True)
class Judge:
    """Holds a profile's reference, rules and floors, and hands each output to its metric."""

    variants: Variants
    rules: Mapping[str, OutputRule] = field(default_factory=dict)
    facts: Mapping[str, OutputFact] = field(default_factory=dict)
    usual: Mapping[str, Usual] = field(default_factory=dict)
    max_tolerance: float | None = None
    against: str = "reference"
    """This is what messages call the expected outputs."""
    masks: Mapping[str, Mask] = field(default_factory=dict)
    has_empty_rows: bool = False
    """Ordinary cases have empty rows of attention. Those would widen the floor, so each case is searched for them."""
    replaced: Variants | None = None
    """A judge that goes by the table keeps the reference's variants here, to find the undefined places."""
    _failed: dict[object, Reruns] = field(default_factory=dict, init=False)
    """It keeps the further runs of the last case that failed, which shrinking judges again and again."""

    @property
    def cap(self) -> float:
        if self.max_tolerance is not None:
            return self.max_tolerance
        if self.variants.is_noisy:
            return QUANTIZED_CAP
        return BF16_CAP if self.variants.rounds_to == "bf16" else CAP

    def by_table(self, against: str, usual: Mapping[str, Usual]) -> "Judge":
        """Gives a judge for expected outputs that are not the reference's, of which rounding it would say nothing."""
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
        """Compares outside the padding that the masks show, and if that is no pass, outside all undefined places.

        `thorough` and `medians` are as in `Reruns`.
        """
        actual = valid_rows(actual, self.facts)
        expected = valid_rows(expected, self.facts)

        def compare_outside(padding: Padding) -> Verdict:
            reruns = Reruns(self.variants, inputs, category, padding, medians, thorough)
            key = category, *medians, thorough, bool(padding.undefined)
            if key in self._failed and identical(self._failed[key].inputs, inputs):
                reruns = self._failed[key]
            verdict = self.compare_with(reruns, padding.blanked(actual, like=expected), padding.blanked(expected))
            if verdict.findings:
                reruns.inputs = tensors.copied(inputs)  # The caller may fill its arrays anew.
                self._failed[key] = reruns
            return verdict

        verdict = None
        if not self.has_empty_rows:
            verdict = compare_outside(self._padding(inputs))
            if not verdict.findings and (not verdict.unchecked or is_finite(expected)):
                return verdict

        padding = self.all_padding(inputs)
        if padding.undefined:
            if not all(padding.places(name, value.shape).all() for name, value in expected.items()):
                return compare_outside(padding)
            if category != "sample":
                reason = "every output depends on a query that has nothing to attend to"
                return Verdict(unchecked="out of range", reason=reason)
        return verdict or compare_outside(self._padding(inputs))

    def all_padding(self, inputs: Tensors) -> Padding:
        """It takes further runs of the reference, which most models are spared until a case fails."""
        return self._padding(inputs, (self.replaced or self.variants).undefined_places(inputs))

    def _padding(self, inputs: Tensors, undefined: Tensors | None = None) -> Padding:
        pooled = [name for name, fact in self.facts.items() if not fact.has_tokens]
        return Padding(self.masks, inputs, undefined, pooled)

    def compare_with(self, reruns: Reruns, actual: Tensors, expected: Tensors) -> Verdict:
        """Compares outputs whose padding is blank already. Several verdicts on one case can share its `reruns`."""
        verdict = Verdict()
        groups: dict[str, list[Output]] = {}
        for name in expected:
            if name in self.rules and self.rules[name].ignore:
                continue
            if name not in actual:
                verdict.findings.append(Finding("missing", name, f"the engine gave only {', '.join(actual)}"))
                continue
            output = self.output(name, reruns, actual, expected).unless_it_repeats()
            if reason := _why_out_of_range(output):
                verdict.reason = f"{name!r}: {reason}"
            else:
                groups.setdefault(output.rule.compare, []).append(output)

        for metric, outputs in groups.items():
            part = metric_named(metric)(outputs)
            verdict.scores |= part.scores
            for finding in part.findings:
                if finding.kind == "coarse" and reruns.category == "extreme":  # No engine has to be of use there.
                    verdict.reason = f"{finding.tensor!r}: {self.variants.rounding} swamps it"
                else:
                    verdict.findings.append(finding)
        if verdict.reason:
            verdict.unchecked = "out of range"
        return verdict

    def output(self, name: str, reruns: Reruns, actual: Tensors, expected: Tensors) -> Output:
        rule = self.rules.get(name, OutputRule())
        fact = self.facts.get(name, OutputFact())
        usual = self.usual.get(name, Usual())
        return Output(name, actual[name], expected[name], rule, fact, usual, reruns, self.cap, self.against)


def _why_out_of_range(output: Output) -> str | None:
    """A sample always counts, and so does a finite case that is ordinary or plainly right."""
    reruns = output.reruns
    expected = output.expected
    if reruns.category == "sample":
        return None
    if not output.has_finite_reference and not output.against_exact().has_finite_reference:
        return f"the {output.against} is not finite"
    if output.fact.converted and expected.dtype in (np.int32, np.int64):
        limits = np.iinfo(expected.dtype)  # CPUs give one of these for a value that does not fit.
        if np.isin(expected, (limits.min, limits.max)).any():
            return f"an integer overflows in the {output.against}"

    if reruns.category != "extreme" or is_plainly_right(output) or not reruns.rounded:
        return None
    if _overflows(output, reruns.rounded):
        return f"{output.variants.rounding} overflows"
    if not output.is_float or output.rule.has_tolerance or output.fact.random or output.variants.is_noisy:
        return None
    # A result that cancels to nothing is measured by a little of the output's usual size.
    usual = L2_FACTOR * output.roundoff * output.usual.rms * math.sqrt(expected.size)
    if Floor(output).own()[L2] > max(VACUOUS * output.ruler.size[L2], usual):
        return f"{output.variants.rounding} swamps it"
    return None


def _overflows(output: Output, rounded: Tensors) -> bool:
    if ranking := output.fact.ranking:
        exact = output.reruns.exact or rounded
        return not all_finite(rounded[ranking.scores]) and all_finite(exact[ranking.scores])
    if output.fact.can_jump and not output.fact.random and output.reruns.overflow_changes(output.name):
        return True
    return output.is_float and not all_finite(output.comparable(rounded[output.name]))
