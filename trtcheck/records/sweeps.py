"""How far the sweeps of earlier runs have come. Like earlier failures, it is a cache."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from trtcheck.records import examples, writes

TURNS = 1 << 16
"""A seed's remainder by this is its turn, which says where a sweep starts."""
_KEPT_SEEDS = 100


@dataclass(frozen=True)
class Progress:
    engine: str = ""
    """The digest of the engine that `tried` is about, with its runtime."""
    tried: dict[str, tuple[int, ...]] = field(default_factory=dict)
    levels: dict[str, int] = field(default_factory=dict)
    """By seed, how many levels there was time for."""


def recall(folder: Path, subject: str) -> Progress:
    return next(iter(examples.recall_as(Progress, folder, f"sweep {subject}")), Progress())


def remember(subject: str, progress: Progress) -> writes.Write:
    recent = dataclasses.replace(progress, levels=dict(list(progress.levels.items())[-_KEPT_SEEDS:]))
    return writes.example(f"sweep {subject}", json.dumps(dataclasses.asdict(recent)))


def next_turn(folder: Path, engine_folder: Path) -> int | None:
    return next(iter(examples.recall_as(int, folder, f"turn {engine_folder.name}")), None)


def end_turn(engine_folder: Path, seed: int) -> writes.Write:
    return writes.example(f"turn {engine_folder.name}", str((seed + 1) % TURNS))
