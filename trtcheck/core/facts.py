"""What a reference knows of its inputs and outputs, which making cases and comparing need."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InputFact:
    reason: str
    kind: str = "values"
    range: tuple[float, float] | None = None
    limit: tuple[str, int] | None = None
    """The input and axis that this input indexes, or is a length along."""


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

    @property
    def can_jump(self) -> bool:
        return self.stepped or self.selected
