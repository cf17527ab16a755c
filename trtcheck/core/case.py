"""A case is a recipe for one call's inputs: small to send, to store and to shrink."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Standing = Literal["sample", "ordinary", "extreme"]
"""How much is excused. A user's sample always counts, and so do ordinary values that give a finite result.
Extreme values count only if the reference stands up to the engine's rounding on them."""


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
    standing: Standing | None = None
    """Of stored inputs that are not a user's sample."""
    cold: bool = False
    """A context that it opens compiles its own kernels, and shares no runtime cache."""
    median_of: str = ""
    """The output of a quantized engine whose median error this case has."""
    label: str = field(default="", compare=False)

    @property
    def is_users_sample(self) -> bool:
        return bool(self.sample) and not self.standing

    def resized(self, sizes: Mapping[str, int]) -> Case:
        return dataclasses.replace(self, sizes=tuple(sizes.items()), label="")
