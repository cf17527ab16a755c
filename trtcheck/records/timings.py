"""Timings, and their baselines: `<golden folder>/<engine>/timings-<GPU model>.json`."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtcheck.errors import RecordError
from trtcheck.records import golden, storage
from trtcheck.records.storage import Format, NewerFormat

FORMAT = Format("timings", 1)
ROUNDS = 5
_NOISE_FACTOR = 3


@dataclass(frozen=True)
class Timing:
    """Times are in milliseconds."""

    corner: str
    call: str
    """The inputs' dtypes and shapes."""
    profile: str
    """The profile's bounds, which stay the same when profiles are reordered."""
    method: str
    """queued, graph, blocking or cpu."""
    median: float
    p5: float
    p95: float
    p99: float
    enqueue: float
    samples: tuple[float, ...]
    steady: bool = True
    clock_mhz: int | None = None
    power_limit_w: int | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.profile, self.call, self.method

    @property
    def noise(self) -> float:
        """How much the median moves from one stretch of the measurement to the next."""
        size = max(len(self.samples) // ROUNDS, 1)
        medians = [statistics.median(self.samples[start : start + size]) for start in range(0, len(self.samples), size)]
        return statistics.pstdev(medians) if medians else 0.0

    def is_slower(self, baseline: Timing, threshold: float) -> bool:
        gain = self.median - baseline.median
        return gain > threshold * baseline.median and gain > _NOISE_FACTOR * (self.noise**2 + baseline.noise**2) ** 0.5


@dataclass(frozen=True)
class Baseline:
    engine: str
    gpu: str
    environment: dict[str, str]
    engine_bytes: int
    device_memory_bytes: int
    timings: tuple[Timing, ...]


def path_of(root: Path, engine: str, gpu: str) -> Path:
    return golden.folder_of(root, engine) / f"timings-{storage.safe_name(gpu.replace(' ', '-'))}.json"


def read(root: Path, engine: str, gpu: str) -> Baseline | None:
    path = path_of(root, engine, gpu)
    return FORMAT.read(Baseline, path) if path.exists() else None


def other_gpus(root: Path, engine: str) -> list[str]:
    return sorted(path.stem.removeprefix("timings-") for path in golden.folder_of(root, engine).glob("timings-*.json"))


def write(root: Path, new: Baseline, profiles: Sequence[str]) -> None:
    """Replace the timings of the profiles in `new`, and keep those of the engine's other `profiles`."""
    with storage.locked(golden.folder_of(root, new.engine)):
        try:
            old = read(root, new.engine, new.gpu)
        except NewerFormat:
            raise
        except RecordError:
            old = None
        others = set(profiles) - {timing.profile for timing in new.timings}
        timings = [
            *(timing for timing in (old.timings if old else ()) if timing.profile in others),
            *new.timings,
        ]
        merged = dataclasses.replace(new, timings=tuple(sorted(timings, key=lambda timing: timing.profile)))
        storage.write_file(path_of(root, new.engine, new.gpu), FORMAT.encode(merged))
