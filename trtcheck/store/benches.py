"""What `trtcheck bench --json` writes."""

from dataclasses import dataclass
from pathlib import Path

from trtcheck.core import Layer, Shape, Timing
from trtcheck.store.baselines import LAYER_FIELDS, TIMING_FIELDS
from trtcheck.store.storage import Format


@dataclass(frozen=True)
class BenchTensor:
    shape: Shape
    dtype: str


@dataclass(frozen=True, kw_only=True)
class BenchTiming(Timing):
    mean: float
    min: float
    max: float
    device_memory_bytes: int | None
    tensors: dict[str, BenchTensor]
    layers: tuple[Layer, ...] = ()


@dataclass(frozen=True)
class Bench:
    engine: str
    environment: dict[str, str]
    engine_bytes: int
    measurements: list[BenchTiming]


@dataclass(frozen=True, kw_only=True)
class PairTiming:
    corner: str
    call: str
    profile: str
    method: str
    old: tuple[float, ...]
    """It has the milliseconds of each round."""
    new: tuple[float, ...]
    ratio: float
    low: float
    high: float
    threshold: float
    verdict: str


@dataclass(frozen=True)
class BenchPair:
    old: str
    new: str
    old_environment: dict[str, str]
    new_environment: dict[str, str]
    measurements: list[PairTiming]


_FIELDS = {
    Bench: "engine environment engine_bytes measurements",
    BenchTiming: f"{TIMING_FIELDS} mean min max device_memory_bytes tensors layers",
    Layer: LAYER_FIELDS,
    BenchTensor: "shape dtype",
    BenchPair: "old new old_environment new_environment measurements",
    PairTiming: "corner call profile method old new ratio low high threshold verdict",
}
# Version 1 lacked a measurement's `layers`. That has a default, so it needs no migration.
FORMAT = Format("bench", Bench, _FIELDS, version=2)
PAIR_FORMAT = Format("bench-pair", BenchPair, _FIELDS)


def is_ours(path: Path) -> bool:
    return FORMAT.wrote(path) or PAIR_FORMAT.wrote(path)
