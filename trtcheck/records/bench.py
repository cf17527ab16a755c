"""What `trtcheck bench --json` writes."""

from dataclasses import dataclass

from trtcheck.core import Shape, Timing
from trtcheck.records.formats import Format
from trtcheck.records.timings import TIMING_FIELDS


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


@dataclass(frozen=True)
class Bench:
    engine: str
    environment: dict[str, str]
    engine_bytes: int
    measurements: list[BenchTiming]


_FIELDS = {
    Bench: "engine environment engine_bytes measurements",
    BenchTiming: f"{TIMING_FIELDS} mean min max device_memory_bytes tensors",
    BenchTensor: "shape dtype",
}
FORMAT = Format("bench", Bench, _FIELDS)
