"""What the checks ask of a reference. A kind that has no graph needs only a `signature` and `run`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from pathlib import Path
from types import MappingProxyType

from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.facts import InputFact, OutputFact
from trtcheck.core.precision import ROUNDOFF, EnginePrecision
from trtcheck.core.specs import Shape, Signature


class Variants:
    """The reference computed in other ways. Each gives None where it cannot be, as all do with no graph."""

    imitates_quantization = False
    problem = ""
    """Why one of them could not be made."""

    def __init__(self, precision: str) -> None:
        self.roundoff = ROUNDOFF[precision]

    def exact(self, inputs: Tensors) -> Tensors | None:
        """On the CPU, with no optimization."""
        return None

    def rounded(self, inputs: Tensors) -> Tensors | None:
        """With weights and results rounded to the engine's precision."""
        return None

    def probe(self, inputs: Tensors, *, salt: int, gain: float, headroom: float = 1.0) -> Tensors | None:
        """With rounding errors `gain` times as large, and overflow `headroom` times as early."""
        return None


class ReferenceSource(ABC):
    """Gives outputs for inputs, and judges nothing."""

    runtime: str
    """What computes it, for people to read."""
    signature: Signature
    precisions: Set[str] = frozenset()
    """The reduced precisions that it is written in."""
    input_facts: Mapping[str, InputFact] | None = None
    """None where there is no graph to read."""
    output_facts: Mapping[str, OutputFact] = MappingProxyType({})

    def __init__(self, path: Path, device: str) -> None:
        """`device` is "auto" or "cpu"."""
        self.path = path

    @classmethod
    def read_signature(cls, path: Path) -> Signature:
        """A kind that can tell it without being able to run should do so."""
        return cls(path, "cpu").signature

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        """All that its results depend on."""
        return [path]

    @abstractmethod
    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Raises RunError for inputs that it rejects."""

    def variants(self, precision: EnginePrecision) -> Variants:
        return Variants(precision.name)

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> int:
        """The size of the outputs and of the largest tensor before them, as far as the inputs' shapes tell."""
        return 0
