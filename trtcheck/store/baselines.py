"""Timings, and their baselines: `<golden folder>/<engine>/timings-<GPU model>.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcheck.core import Layer, Timing
from trtcheck.store import goldens, storage
from trtcheck.store.folder import Folder
from trtcheck.store.storage import Format


@dataclass(frozen=True)
class Baseline:
    engine: str
    gpu: str
    environment: dict[str, str]
    engine_bytes: int
    device_memory_bytes: int
    timings: tuple[Timing, ...]
    layers: dict[str, tuple[Layer, ...]] = field(default_factory=dict)
    """They go by the profile's bounds."""


TIMING_FIELDS = "corner call profile method median p5 p95 p99 enqueue samples steady clock_mhz power_limit_w"
LAYER_FIELDS = "name node block precision milliseconds"
_FIELDS = {
    Baseline: "engine gpu environment engine_bytes device_memory_bytes timings layers",
    Timing: TIMING_FIELDS,
    Layer: LAYER_FIELDS,
}
# Version 1 lacked `layers`, and a timing of it may lack `power_limit_w`. Both have defaults, so it needs no migration.
FORMAT = Format("timings", Baseline, _FIELDS, version=2)


def _path_of(root: Path, engine: str, gpu: str) -> Path:
    return goldens.folder_of(root, engine) / f"timings-{storage.safe_name(gpu.replace(' ', '-'))}.json"


def read(root: Path, engine: str, gpu: str) -> Baseline | None:
    path = _path_of(root, engine, gpu)
    return FORMAT.read(path) if path.exists() else None


def other_gpus(root: Path, engine: str) -> list[str]:
    return sorted(path.stem.removeprefix("timings-") for path in goldens.folder_of(root, engine).glob("timings-*.json"))


def write(root: Path, new: Baseline, profiles: Sequence[str]) -> None:
    """Replaces the timings of the profiles in `new`, and keeps those of the engine's other `profiles`."""
    folder = Folder(root, FORMAT.wrote)
    name = _path_of(Path(), new.engine, new.gpu)
    others = set(profiles) - {timing.profile for timing in new.timings}
    with folder.locked():
        old = FORMAT.read_unless_damaged(root / name) or new
        timings = [timing for timing in old.timings if timing.profile in others] + list(new.timings)
        timings.sort(key=lambda timing: timing.profile)
        layers = {key: own for key, own in old.layers.items() if key in others} | new.layers
        merged = replace(new, timings=tuple(timings), layers=dict(sorted(layers.items())))
        folder.write({str(name): FORMAT.encode(merged)})
