"""The verdict on one call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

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
    """How far a float output was from the reference, and how far it could have been."""

    error: float
    """Relative, in the L2 norm, as is `allowed`."""
    allowed: float
    allowed_peak: float
    """The largest difference that one element could have had."""
    unit: float = field(default=1.0, compare=False)
    """The output's size over how much it varies. Files have the figures by its size, which needs no other case."""

    @property
    def relative(self) -> Score:
        """To how much the output varies, as people are shown it."""
        return Score(self.error * self.unit, self.allowed * self.unit, self.allowed_peak)

    @property
    def used(self) -> float:
        return self.error / self.allowed if self.allowed else 0.0


@dataclass
class Verdict:
    """With no arguments, a pass."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: Status | None = None
    reason: str = ""
    """Why the case is neither a pass nor a failure."""
    scores: dict[str, Score] = field(default_factory=dict)
    true_errors: dict[str, float] = field(default_factory=dict)
    """When `scores` are against a golden: each output's error against the reference, or the least it can be."""
    figures: dict[str, list[float]] = field(default_factory=dict)
    """By each of the `metrics`, what a sample has given."""

    @classmethod
    def wrong(cls, output: str, why: str) -> Verdict:
        """A failure of the output with this name."""
        return cls([Finding("value", str(output), str(why))])

    @property
    def status(self) -> Status:
        return "failed" if self.findings else self.unchecked or "ok"
