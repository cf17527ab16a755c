"""Compute precisions: how finely each one rounds."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# The largest relative error of one rounding, from the finest precision to the coarsest.
# fp32 counts as 18 bits, not 23: the rest is room for the order of long sums and for fast exp and erf.
ROUNDOFF = {"fp32": 2.0**-19, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 2.0**-7, "fp8": 2.0**-5}
QUANTIZED = ("int8", "fp8")
HALVES = ("fp16", "bf16")
DEFAULT = "tf32"
FLOAT16_MAX = 65504.0
_SPELLINGS = {"half": "fp16", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Step:
    """A node that computes with floats, and the types that it does so in: "fp16", "bf16", or "" for float32."""

    key: tuple[object, ...]
    """What stays the same when a model is converted, or exported again."""
    result: str
    operands: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """What an engine, or a file that it may have been made from, shows of how it computes."""

    precisions: frozenset[str] = frozenset()
    """The reduced ones. An INT8 engine's floats have one too."""
    steps: tuple[Step, ...] = ()
    """From a graph that has half-precision types."""
    float32_nodes: frozenset[str] = frozenset()
    """From a plan's layers: the names of the ONNX nodes that it keeps in float32."""
    quantized_tensors: frozenset[str] = frozenset()
    """From a graph. Their scales are left out, since those must not excuse their own error."""
    is_dynamic: bool = False
    """It takes its scales from each call's values."""
    quantizes: Literal["activations", "weights", "4-bit weights"] | None = None
    """From a graph."""

    @property
    def has_weights_alone_quantized(self) -> bool:
        return self.quantizes in ("weights", "4-bit weights")


@dataclass(frozen=True)
class EnginePrecision:
    name: str
    source: str = ""
    """What tells it, for people to read."""
    shown: Arithmetic = field(default_factory=Arithmetic)
    float32: str = DEFAULT
    """How the nodes that stay in float32 compute: "tf32" or "fp32"."""
    outputs: Mapping[str, str] = field(default_factory=dict)
    """The precision of each output that the engine gives in half precision."""

    @property
    def floats(self) -> str:
        """The precision of what is not quantized. Between quantized layers an engine takes FP16 as it sees fit."""
        if self.name not in QUANTIZED:
            return self.name
        usual = self.float32 if self.shown.has_weights_alone_quantized else "fp16"
        return coarsest(self.shown.precisions & set(HALVES)) or usual

    def __str__(self) -> str:
        return f"{self.name} ({self.source})"


def coarsest(precisions: Iterable[str]) -> str | None:
    return max(precisions, key=list(ROUNDOFF).index, default=None)


def combined(signs: Collection[Arithmetic]) -> Arithmetic:
    """All their precisions. Of the details, those of the first that has any."""
    graphs = [sign for sign in signs if sign.steps]
    # A plan or a name that says INT8 does not say what is quantized. A graph does.
    quantized = [sign for sign in signs if sign.quantizes]
    return Arithmetic(
        precisions=frozenset(precision for sign in signs for precision in sign.precisions),
        steps=graphs[0].steps if graphs else (),
        float32_nodes=frozenset(name for sign in signs for name in sign.float32_nodes),
        quantizes=quantized[0].quantizes if quantized else None,
        quantized_tensors=quantized[0].quantized_tensors if quantized else frozenset(),
        is_dynamic=any(sign.is_dynamic for sign in signs),
    )


def name_parts(stem: str) -> tuple[str, ...]:
    return tuple(re.split(r"[._\- ]+", stem.casefold()))


def is_triton(path: Path) -> bool:
    """Triton keeps `<model>/<version>/model.plan`."""
    return path.stem.lower() == "model" and path.parent.name.isdigit()


def from_file_name(path: Path) -> str | None:
    """The reduced precision in a name such as `model.fp16`. "fp32" says nothing: TF32 is on by default."""
    name = path.parent.parent.name if is_triton(path) else path.stem
    # DeepStream puts the build's batch, device and precision after the whole name of the model's file.
    name = re.split(r"_b\d+_(?:gpu|dla)\d+_", name)[-1]
    named = {_SPELLINGS.get(part, part) for part in name_parts(name)}
    return coarsest(named & set(ROUNDOFF) - {"fp32", "tf32"})
