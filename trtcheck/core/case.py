"""A case is a recipe for one call's inputs: small to send, to store and to shrink."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    profile: int
    sizes: tuple[tuple[str, int], ...] = ()
    """Of the dimensions that do not follow from others."""
    values: tuple[tuple[str, str], ...] = ()
    """The distribution of each input that does not have its ordinary one."""
    seed: int = 0
    offset: float = 0.0
    """Added to float inputs, to steer the size of a data-dependent output."""
    sample: str | None = None
    """A file that holds the inputs, in place of all the above."""
    sample_index: int = 0
    label: str = field(default="", compare=False)

    def resized(self, sizes: Mapping[str, int]) -> Case:
        return dataclasses.replace(self, sizes=tuple(sizes.items()), label="")
