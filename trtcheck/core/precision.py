"""Compute precisions: how finely each one rounds."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

# This is the largest relative error of one rounding, from the finest precision to the coarsest.
# fp32 counts as 18 bits, not 23: the rest is room for the order of long sums and for fast exp and erf.
ROUNDOFF = {"fp32": 2.0**-19, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 2.0**-7, "fp8": 2.0**-5}
QUANTIZED = ("int8", "fp8")
HALVES = ("fp16", "bf16")
DEFAULT = "tf32"
FLOAT16_MAX = 65504.0
_SPELLINGS = {"half": "fp16", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Step:
    """Describes a node by the float types that it computes in: "fp16", "bf16", or "" for float32."""

    key: tuple[object, ...]
    """It stays the same when a model is converted, or exported again."""
    result: str
    operands: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """Holds what an engine, or a file that it may have been made from, shows of how it computes."""

    precisions: frozenset[str] = frozenset()
    """These are the reduced ones. An INT8 engine's floats have one too."""
    steps: tuple[Step, ...] = ()
    """They come from a graph that has half-precision types."""
    float32_nodes: frozenset[str] = frozenset()
    """It names the ONNX nodes that a plan's layers keep in float32."""
    quantized_tensors: frozenset[str] = frozenset()
    """They come from a graph. Their scales are left out, since those must not excuse their own error."""
    is_dynamic: bool = False
    """It takes its scales from each call's values."""
    quantizes: Literal["activations", "weights", "4-bit weights"] | None = None
    """Only a graph tells this. A plan or a name that says INT8 does not."""

    @property
    def has_weights_alone_quantized(self) -> bool:
        return self.quantizes in ("weights", "4-bit weights")


@dataclass(frozen=True)
class EnginePrecision:
    name: str
    source: str = ""
    """It says what tells the precision, for people to read."""
    shown: Arithmetic = field(default_factory=Arithmetic)
    float32: str = DEFAULT
    """The nodes that stay in float32 compute in this: "tf32" or "fp32"."""
    outputs: Mapping[str, str] = field(default_factory=dict)
    """It has the precision of each output that the engine gives in half precision."""

    @property
    def floats(self) -> str:
        """Gives the precision of what is not quantized. Between quantized layers an engine may take FP16."""
        if self.name not in QUANTIZED:
            return self.name
        usual = self.float32 if self.shown.has_weights_alone_quantized else "fp16"
        return coarsest(self.shown.precisions & set(HALVES)) or usual

    def __str__(self) -> str:
        return f"{self.name} ({self.source})"


def coarsest(precisions: Iterable[str]) -> str | None:
    return max(precisions, key=list(ROUNDOFF).index, default=None)


def combined(signs: Collection[Arithmetic]) -> Arithmetic:
    """Gives all their precisions, with the steps and the quantized tensors of the first that has any."""
    return replace(
        next((sign for sign in signs if sign.quantizes), Arithmetic()),
        precisions=frozenset(precision for sign in signs for precision in sign.precisions),
        steps=next((sign.steps for sign in signs if sign.steps), ()),
        float32_nodes=frozenset(name for sign in signs for name in sign.float32_nodes),
        is_dynamic=any(sign.is_dynamic for sign in signs),
    )


def name_parts(stem: str) -> tuple[str, ...]:
    return tuple(re.split(r"[._\- ]+", stem.casefold()))


def is_triton(path: Path) -> bool:
    """Triton keeps `<model>/<version>/model.plan`."""
    return path.stem.lower() == "model" and path.parent.name.isdigit()


def from_file_name(path: Path) -> str | None:
    """Gives the reduced precision in a name such as `model.fp16`. "fp32" says nothing: TF32 is on by default."""
    name = path.parent.parent.name if is_triton(path) else path.stem
    # DeepStream puts the build's batch, device and precision after the whole name of the model's file.
    name = re.split(r"_b\d+_(?:gpu|dla)\d+_", name)[-1]
    named = {_SPELLINGS.get(part, part) for part in name_parts(name)}
    return coarsest(named & set(ROUNDOFF) - {"fp32", "tf32"})
