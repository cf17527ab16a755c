"""What the checks ask of a reference. A kind that has no graph needs only a `signature` and `run`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.facts import InputFact, OutputFact
from trtcheck.core.precision import QUANTIZED, ROUNDOFF, Arithmetic, EnginePrecision
from trtcheck.core.specs import Shape, Signature

Ranges = Mapping[tuple[str, int], range]
"""By input and axis, the sizes that a reference takes."""


class Variants:
    """The reference computed in other ways. Each gives None where it cannot be, as all do with no graph."""

    imitates_quantization = False
    """It quantizes activations as the engine does, although the reference does not."""
    is_quantized = False
    """The reference quantizes activations itself."""
    is_quick = False
    """One core runs the reference in milliseconds. It is known after the first `exact`."""
    tells_overflow = True
    """Its rounded run shows which extreme values the engine's precision cannot take."""
    problem = ""
    """Why one of them could not be made."""

    def __init__(self, precision: EnginePrecision) -> None:
        self.precision = precision
        self.rounds_to = precision.floats if precision.shown.has_weights_alone_quantized else precision.name
        self.roundoff = ROUNDOFF[self.rounds_to]

    @property
    def is_noisy(self) -> bool:
        """Whether quantization is part of the floor, which makes single cases a matter of luck."""
        return self.is_quantized or self.rounds_to in QUANTIZED

    def exact(self, inputs: Tensors) -> Tensors | None:
        """On the CPU, with no optimization."""
        return None

    def rounded(self, inputs: Tensors, *, overflow: bool = False) -> Tensors | None:
        """With each node rounded as the engine's is. Without `overflow`, what float16 cannot hold stays as it is."""
        return None

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        """With rounding errors `gain` times as large."""
        return None

    def blind_places(self, inputs: Tensors) -> Tensors | None:
        """By output, true where it depends on a query that has nothing to attend to."""
        return None


@dataclass(frozen=True)
class Outline:
    """What a reference says of its inputs, which a graph can tell without being run."""

    signature: Signature
    input_facts: Mapping[str, InputFact] | None
    ranges: Ranges = field(default_factory=dict)
    is_of_a_graph: bool = True


class ReferenceSource(ABC):
    """Gives outputs for inputs, and judges nothing."""

    runtime: str
    """What computes it, for people to read."""
    signature: Signature
    arithmetic = Arithmetic()
    """The reduced precisions that it is written in."""
    input_facts: Mapping[str, InputFact] | None = None
    """None where there is no graph to read."""
    output_facts: Mapping[str, OutputFact] = MappingProxyType({})

    ranges: Ranges = MappingProxyType({})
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
        """What the named sizes have to meet: a name and its formula, or "0" and a formula that has to be zero."""
        return ()

    def untaken_branches(self, calls: Iterable[Tensors]) -> list[str]:
        """Those that none of these inputs takes. It stops reading them once all have been taken."""
        return []

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> int:
        """The size of the outputs and of the largest tensor before them, as far as the inputs' shapes tell."""
        return 0
