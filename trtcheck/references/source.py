"""What the checks ask of a reference. A kind that has no graph needs only a `signature` and `run`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from trtcheck.core import Arithmetic, Array, EnginePrecision, InputFact, OutputFact, Shape, Signature, Tensors
from trtcheck.judge.tolerance import Variants

Ranges = Mapping[tuple[str, int], range]
"""It gives, by input and axis, the sizes that a reference takes."""


@dataclass(frozen=True)
class Outline:
    """Holds what a reference says of its inputs, which a graph can tell without being run."""

    signature: Signature
    input_facts: Mapping[str, InputFact] | None
    ranges: Ranges = field(default_factory=dict)
    is_of_a_graph: bool = True


class ReferenceSource(ABC):
    """Gives outputs for inputs, and judges nothing."""

    runtime: str
    """It names what computes it, for people to read."""
    signature: Signature
    arithmetic = Arithmetic()
    """It has the reduced precisions that the reference is written in."""
    input_facts: Mapping[str, InputFact] | None = None
    """It is None where there is no graph to read."""
    output_facts: Mapping[str, OutputFact] = MappingProxyType({})

    ranges: Ranges = MappingProxyType({})
    constant_bytes = 0
    """Unlike `weight_bytes`, this counts equal weights each time, and takes no reading of them."""
    has_graph = False
    """Otherwise it is a user's code or another engine, which is never run beside the engine."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def close(self) -> None:
        return None

    def weight_bytes(self) -> int:
        return 0

    @property
    def outline(self) -> Outline:
        return Outline(self.signature, self.input_facts, self.ranges, self.has_graph)

    @abstractmethod
    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Raises RunError for inputs that it rejects."""

    def variants(self, precision: EnginePrecision) -> Variants:
        return Variants(precision)

    def equations(self, shapes: Mapping[str, Sequence[int | str]]) -> Sequence[tuple[str, str]]:
        """Gives pairs of a size's name and its formula, or of "0" and a formula that has to be zero."""
        return ()

    def untaken_branches(self, calls: Iterable[Tensors]) -> list[str]:
        """Gives the branches that no call takes. It stops reading the calls once all have been taken."""
        return []

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> tuple[int, int]:
        """Gives the size of the outputs with the largest tensor before them, and of all, as far as the shapes tell."""
        return 0, 0
