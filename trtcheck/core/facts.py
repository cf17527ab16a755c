"""What a comparison needs to know about an output."""

from __future__ import annotations

from dataclasses import dataclass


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
