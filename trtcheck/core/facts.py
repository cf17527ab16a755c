"""What a reference knows of its inputs and outputs, which making cases and comparing need."""

import re
from dataclasses import dataclass
from typing import Literal

from trtcheck.core.dtypes import DTYPES, WIDE_INTEGERS
from trtcheck.core.specs import TensorSpec

SURELY_FILL = 1e6  # This is the most that one of `OutputFact.fills` is, however large the constant.
MASKED = 5e3  # A score this large has been masked. It is half of the mildest mask in common use.


Range = tuple[float, float]
Extent = int | tuple[str, int]
"""It is a size, or the input and axis that have it."""
TrueIs = Literal["padding", "keep"]
UNIT = (0.0, 1.0)
STEPS = (0.0, 1000.0)
PIXELS = (0.0, 1024.0)
IMAGE_SIZES = (64, 1280)
GUESSED = "safe as an index, with no graph to tell"
_NAMED = "by its name"


@dataclass(frozen=True)
class Mask:
    keep: float = 1
    pad: float = 0
    is_sure: bool = True
    """Otherwise the two values may be the other way round."""

    @classmethod
    def with_padding(cls, pad: int, *, is_sure: bool = True) -> "Mask":
        return cls(1 - pad, pad, is_sure)

    @classmethod
    def where_true_is(cls, meaning: TrueIs) -> "Mask":
        return cls.with_padding(int(meaning == "padding"))

    @property
    def true_is(self) -> TrueIs:
        return "keep" if self.keep else "padding"


@dataclass(frozen=True)
class Domain:
    """Says which values an input takes, whatever its size."""

    reason: str = ""
    kind: str = "values"
    """It is values, mask, length, offsets, positions, boxes or shape."""
    range: Range | None = None
    other_range: Range | None = None
    """This is a second reading, where the first is not certain."""
    is_whole: bool = False
    values: tuple[float, ...] = ()
    """The input takes only these."""
    constants: tuple[float, ...] = ()
    """The graph looks for these, among the other values that it takes."""


@dataclass(frozen=True)
class InputFact(Domain):
    limit: Extent | None = None
    """The input indexes this, or is a length along it."""
    span: Extent = 1
    """An index takes up this many places, all of which have to lie within the limit."""
    mask: Mask | None = None
    area: tuple[Extent, ...] = ()
    """These are the width and the height of the map that boxes lie on. `range` is then that of one of its cells."""


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_named(name: str, pattern: str) -> bool:
    """Tells whether the pattern matches whole words of a name in snake case or camel case."""
    return bool(re.search(f"(^|[^a-z])({pattern})([^a-z]|$)", snake_case(name)))


def is_small(spec: TensorSpec) -> bool:
    """Such an input is a setting of the call, or one for each row."""
    return spec.shape is not None and all(size == 1 for size in spec.shape[1:]) and max(spec.shape, default=1) <= 8


def names_positions(spec: TensorSpec) -> bool:
    words = "pos(ition)?_?ids?|positions|cache_position|input_pos"
    return spec.dtype in WIDE_INTEGERS and bool(spec.shape) and is_named(spec.name, words)


def fact_from_name(spec: TensorSpec) -> InputFact | None:
    name = spec.name
    shape = spec.shape or ()
    is_float = DTYPES[spec.dtype].is_float
    is_integer = spec.dtype in WIDE_INTEGERS
    if is_named(name, "masks?") and shape not in ((), (1,)):
        return _mask_from_name(spec, len(shape), is_float)
    if not (is_float or is_integer):
        return None
    if is_integer and len(shape) <= 1 and is_named(name, "(seq)?len(gth)?s?"):
        return InputFact(_NAMED, "length")
    if names_positions(spec):
        return InputFact(_NAMED, "positions")
    if is_small(spec) and is_named(name, "time_?steps?"):
        return InputFact(_NAMED, range=UNIT, other_range=STEPS) if is_float else InputFact(_NAMED, range=(0, 999))
    if shape[-1:] == (2,) and len(shape) <= 2 and is_named(name, "sizes?|shapes?|hw|wh"):
        return InputFact(_NAMED, range=IMAGE_SIZES, is_whole=True)
    if is_float and shape[-1:] == (4,) and is_named(name, "b?box(es)?|rois?"):
        return InputFact(_NAMED, "boxes", UNIT, PIXELS)
    if is_float and shape[-1:] == (2,) and is_named(name, "coords?|coordinates|(key)?points?"):
        return InputFact(_NAMED, range=UNIT, other_range=PIXELS)
    return None


def _mask_from_name(spec: TensorSpec, rank: int, is_float: bool) -> InputFact | None:
    if is_float and rank != 2:
        return None
    if rank > 2 and not is_named(spec.name, "attention|attn|pad|padding"):
        return None if spec.dtype == "bool" else InputFact(_NAMED, values=(0, 1))
    # PyTorch's masks are true on padding, and those of transformers where a token is kept.
    is_padding = is_named(spec.name, "pad|padding")
    mask = Mask.with_padding(int(is_padding), is_sure=not is_padding and spec.dtype != "bool")
    return InputFact(_NAMED, "mask", mask=mask)


def guess(spec: TensorSpec) -> InputFact | None:
    """Gives what can be told with no graph at all."""
    safe = InputFact(GUESSED, range=(0, 1)) if spec.dtype in WIDE_INTEGERS else None
    return fact_from_name(spec) or safe


@dataclass(frozen=True)
class Ranking:
    """Names the tensor that an output's indices point into."""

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
    """It has the k of each TopK on floats before it, or None where that is no constant."""
    fills: tuple[float, ...] = ()
    """Beyond each of these rising sizes, an element may hold a constant such as a mask's -1e9."""
    has_tokens: bool = True
    """It may have a place for each token. Otherwise none of it is padding, whatever its shape."""
    converted: bool = False
    """It comes from integers that were made from floats, or by Pow. ONNX leaves open what an overflow gives there."""
    is_constant: bool = False
    """By design it depends on the inputs' shapes at most."""
    counted_by: str | None = None
    """It names the output that says how many of each batch entry's rows are valid."""

    @property
    def can_jump(self) -> bool:
        return self.stepped or self.selected
