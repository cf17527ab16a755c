"""The base of every way to compare outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from trtcheck.core import Tensors, Verdict
from trtcheck.judge.output import Output


@dataclass(frozen=True, kw_only=True)
class OutputGroup:
    """Those of a call's outputs that name one metric. The first three fields are public."""

    actual: Tensors
    expected: Tensors
    precision: str
    outputs: Sequence[Output]
    thorough: bool
    """Measure the case's own floor even if the outputs pass without it."""


class Metric(ABC):
    """A comparison that `outputs.NAME.compare` can name. A package adds one as a `trtcheck.metrics` entry point."""

    @abstractmethod
    def compare(self, group: OutputGroup) -> Verdict | None:
        """Return nothing to pass. To fail, return `Verdict.wrong(output, why)` or assert."""
