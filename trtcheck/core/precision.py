"""Compute precisions: how finely each one rounds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# The largest relative error of one rounding, from the finest precision to the coarsest.
# fp32 counts as 18 bits, not 23: the rest is room for the order of long sums and for fast exp and erf.
ROUNDOFF = {"fp32": 2.0**-19, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 2.0**-7, "fp8": 2.0**-5}
QUANTIZED = ("int8", "fp8")
DEFAULT = "tf32"
_SPELLINGS = {"half": "fp16", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class EnginePrecision:
    name: str
    source: str = ""
    """What tells it, for people to read."""
    seen: frozenset[str] = frozenset()
    """Every reduced precision that the engine shows. An INT8 engine's floats have one too."""
    ranges: Ranges = field(default_factory=dict)
    """What each quantized tensor can hold, where its calibration is known."""


def coarsest(precisions: Iterable[str]) -> str | None:
    return max(precisions, key=list(ROUNDOFF).index, default=None)


def name_parts(stem: str) -> tuple[str, ...]:
    return tuple(re.split(r"[._\- ]+", stem.casefold()))


def from_file_name(stem: str) -> str | None:
    """The reduced precision in a name such as `model.fp16`. "fp32" says nothing: TF32 is on by default."""
    named = {_SPELLINGS.get(part, part) for part in name_parts(stem)}
    return coarsest(named & set(ROUNDOFF) - {"fp32", "tf32"})
