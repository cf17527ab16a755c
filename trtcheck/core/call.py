"""One call of an engine, from its case to its verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtcheck.core.case import Case, Standing
from trtcheck.core.dtypes import Tensors
from trtcheck.core.specs import Shape
from trtcheck.core.verdict import Status, Verdict


@dataclass(frozen=True)
class Call:
    case: Case
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    """Empty until the engine has run, and if it gave none."""
    expected: Tensors = field(default_factory=dict)
    """What the outputs are compared with: the reference's, a golden's or another call's."""
    verdict: Verdict = field(default_factory=Verdict)
    description: str = ""
    """The inputs, for people to read."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Of the outputs."""
    standing: Standing = "ordinary"

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def is_too_coarse(self) -> bool:
        """Whether it fails only by errors that rounding explains."""
        return self.failed and all(finding.kind == "coarse" for finding in self.verdict.findings)

    @property
    def reached_engine(self) -> bool:
        return self.status not in ("rejected", "over budget")

    def with_verdict(self, verdict: Verdict) -> Call:
        return dataclasses.replace(self, verdict=verdict)

    def judged(self, verdict: Verdict, expected: Tensors) -> Call:
        """Add the verdict on its values. A memory fault comes first, and explains the wrong values that it causes."""
        faults = self.verdict.findings
        blamed = {finding.tensor for finding in faults}
        findings = [*faults, *(finding for finding in verdict.findings if finding.tensor not in blamed)]
        return dataclasses.replace(self, expected=expected, verdict=dataclasses.replace(verdict, findings=findings))

    def lightened(self) -> Call:
        """As it leaves the worker: only a failure takes its tensors along, for its bundle."""
        return self if self.failed else dataclasses.replace(self, inputs={}, outputs={}, expected={})


def first_failure(calls: Sequence[Call]) -> int:
    return next(number for number, call in enumerate(calls) if call.failed)
