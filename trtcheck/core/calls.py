"""One call of an engine: its case, its tensors and its verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trtcheck.core.dtypes import Tensors
from trtcheck.core.specs import Shape

Category = Literal["sample", "ordinary", "extreme"]
"""It says how much is excused. A user's sample always counts, and so do ordinary values that give a finite result.
Extreme values count only if the reference stands up to the engine's rounding on them."""


@dataclass(frozen=True)
class Case:
    profile: int
    sizes: tuple[tuple[str, int], ...] = ()
    """They are those of the dimensions that do not follow from others."""
    values: tuple[tuple[str, str], ...] = ()
    """It names the distribution of each input that does not have its ordinary one."""
    seed: int = 0
    offset: float = 0.0
    """It is added to float inputs, to steer the size of a data-dependent output."""
    sample: str | None = None
    """This file holds the inputs, in place of all the above."""
    sample_index: int = 0
    category: Category | None = None
    """Only stored inputs that are not a user's sample have one."""
    cold: bool = False
    """A context that it opens compiles its own kernels, and shares no runtime cache."""
    median_of: str = ""
    """The case has the median error of this output of a quantized engine."""
    pool: int | None = None
    """If the profile is heavy, the seed only picks the case's rows from the few that have this number."""
    label: str = field(default="", compare=False)

    @property
    def is_users_sample(self) -> bool:
        return bool(self.sample) and not self.category

    def resized(self, sizes: Mapping[str, int]) -> Case:
        return replace(self, sizes=tuple(sizes.items()), label="")


Status = Literal["ok", "failed", "out of range", "rejected", "over budget"]
# How a headline says each kind of finding, given the tensor's name.
HEADLINES = {
    "value": "{} is wrong",
    "coarse": "{} is wrong, since this precision is too coarse for the model",
    "nan": "{} has NaN",
    "infinity": "{} has infinity",
    "shape": "{} has the wrong shape",
    "missing": "{} is missing",
    "unwritten": "{} has elements that were never written",
    "out_of_bounds": "the engine wrote out of bounds of {}",
    "input_modified": "the engine modified its input {}",
    "nondeterministic": "{} changes between equal calls",
    "assertion": "an assertion does not hold",
    "unjudged": "{} cannot be judged on this sample",
    "unchecked": "too few cases could be checked",
    "refused": "the engine refused a valid input",
    "crash": "the engine crashed",
    "hang": "the engine hung",
    "cuda_error": "the engine caused a CUDA error",
    "out_of_memory": "the engine ran out of memory",
}
FATAL = ("crash", "hang", "cuda_error", "out_of_memory")


@dataclass(frozen=True)
class Finding:
    kind: str
    tensor: str
    summary: str
    worst: str = ""
    hint: str = ""
    log: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        return HEADLINES[self.kind].format(repr(self.tensor))


@dataclass(frozen=True)
class Score:
    """Says how far a float output was from the reference, and how far it could have been."""

    error: float
    """It is relative and in the L2 norm, as is `allowed`."""
    allowed: float
    allowed_peak: float
    """One element could have been off by this much."""
    unit: float = field(default=1.0, compare=False)
    """This is the output's size over how much it varies. Files go by its size, which needs no other case."""
    spread: float = field(default=0.0, compare=False)
    """This is how much one element varies."""

    @property
    def relative(self) -> Score:
        """Gives it relative to how much the output varies, as people are shown it."""
        return Score(self.error * self.unit, self.allowed * self.unit, self.allowed_peak)

    @property
    def used(self) -> float:
        return self.error / self.allowed if self.allowed else 0.0


@dataclass
class Verdict:
    """Holds what a comparison has found. With no arguments it is a pass."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: Status | None = None
    reason: str = ""
    """It says why the case is neither a pass nor a failure."""
    scores: dict[str, Score] = field(default_factory=dict)
    true_errors: dict[str, float] = field(default_factory=dict)
    """Where `scores` are against a golden, it has each output's error against the reference, or the least it can be."""
    figures: dict[str, list[float]] = field(default_factory=dict)
    """It has what a sample has given for each of the `metrics`."""
    ranked: dict[str, list[tuple[float, ...]]] = field(default_factory=dict)
    """For `rank`, it has each row's scores: the reference's, and then the engine's in each run."""
    known: dict[int, float] = field(default_factory=dict)
    """It has the place of each `known` entry that has excused a finding, with that finding's relative error."""

    @classmethod
    def wrong(cls, output: str, why: str) -> Verdict:
        """Gives a failure of the output with this name."""
        return cls([Finding("value", str(output), str(why))])

    @property
    def status(self) -> Status:
        return "failed" if self.findings else self.unchecked or "ok"


@dataclass(frozen=True)
class Call:
    case: Case
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    """It is empty until the engine has run, and if it gave none."""
    expected: Tensors = field(default_factory=dict)
    """The outputs are compared with these: the reference's, a golden's or another call's."""
    verdict: Verdict = field(default_factory=Verdict)
    description: str = ""
    """It describes the inputs, for people to read."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """They are those of the outputs."""
    category: Category = "ordinary"

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def is_too_coarse(self) -> bool:
        """Tells whether it fails only by errors that rounding explains."""
        return self.failed and all(finding.kind == "coarse" for finding in self.verdict.findings)

    @property
    def reached_engine(self) -> bool:
        return self.status not in ("rejected", "over budget")

    def with_verdict(self, verdict: Verdict) -> Call:
        return replace(self, verdict=verdict)

    def not_run(self, status: Status, reason: str) -> Call:
        return self.with_verdict(Verdict(unchecked=status, reason=reason))

    def judged(self, verdict: Verdict, expected: Tensors) -> Call:
        """Adds the verdict on its values. A memory fault comes first, and explains the wrong values that it causes."""
        faults = self.verdict.findings
        blamed = {finding.tensor for finding in faults}
        findings = [*faults, *(finding for finding in verdict.findings if finding.tensor not in blamed)]
        return replace(self, expected=expected, verdict=replace(verdict, findings=findings))

    def lightened(self) -> Call:
        """Gives it as it leaves the worker. Only a failure takes its tensors along, for its bundle."""
        return self if self.failed else replace(self, inputs={}, outputs={}, expected={})


def first_failure(calls: Sequence[Call]) -> int:
    return next(number for number, call in enumerate(calls) if call.failed)
