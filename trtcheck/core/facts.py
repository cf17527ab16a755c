"""What a reference knows of its inputs and outputs, which making cases and comparing need."""

import re
from dataclasses import dataclass

from trtcheck.core.specs import TensorSpec

SURELY_FILL = 1e6  # The most that `OutputFact.fill` is, however large the constant.


@dataclass(frozen=True)
class InputFact:
    reason: str
    kind: str = "values"
    range: tuple[float, float] | None = None
    limit: tuple[str, int] | None = None
    """The input and axis that this input indexes, or is a length along."""


def fact_from_name(spec: TensorSpec) -> InputFact | None:
    """What can be told with no graph at all."""
    rank, name = len(spec.shape or ()), spec.name.lower()
    if rank >= 1 and re.search(r"(^|[^a-z])masks?([^a-z]|$)", name):
        return InputFact("a mask, by its name", "mask")
    if rank <= 1 and spec.dtype in ("int32", "int64") and re.search(r"(^|[^a-z])(seq)?len(gth)?s?([^a-z]|$)", name):
        return InputFact("a length, by its name", "length")
    return None


@dataclass(frozen=True)
class Ranking:
    """The tensor that an output's indices point into."""

    scores: str
    axis: int
    ordered: bool = True


@dataclass(frozen=True)
class OutputFact:
    random: bool = False
    stepped: bool = False
    """It comes after a threshold on floats, so that honest rounding can move it by a step."""
    selected: bool = False
    """It comes after a choice among floats, so that honest rounding can replace it by another value."""
    data_dependent: bool = False
    ranking: Ranking | None = None
    top_counts: frozenset[int | None] = frozenset()
    """The k of each TopK on floats before it, or None where that is no constant."""
    fill: float | None = None
    """Elements this large hold a constant such as a mask's -1e9."""
    converted: bool = False
    """It comes from integers that were made from floats, or by Pow. ONNX leaves open what an overflow gives there."""
    is_constant: bool = False
    """By design it depends on the inputs' shapes at most."""

    @property
    def can_jump(self) -> bool:
        return self.stepped or self.selected
