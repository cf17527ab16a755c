"""Writes that a check asks for, as plain data, so that they can travel to pytest's controller."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtcheck.core.schema import parse
from trtcheck.records import bundle as bundles
from trtcheck.records import examples, timings
from trtcheck.records import golden as goldens

Delivery = dict[str, Any]


@dataclass(frozen=True)
class Places:
    golden: Path = Path("golden")
    examples: Path = Path(".trtcheck/examples")
    failures: Path = Path(".trtcheck/failures")


def golden(manifest: goldens.Golden, files: Mapping[str, bytes]) -> Delivery:
    return {
        "kind": "golden",
        "engine": manifest.engine,
        "manifest": goldens.FORMAT.encode(manifest),
        "files": dict(files),
    }


def baseline(new: timings.Baseline, profiles: Sequence[str]) -> Delivery:
    return {"kind": "baseline", "baseline": dataclasses.asdict(new), "profiles": list(profiles)}


def bundle(name: str, files: Mapping[str, bytes]) -> Delivery:
    return {"kind": "bundle", "name": name, "files": dict(files)}


def example(test: str, calls: str) -> Delivery:
    return {"kind": "example", "test": test, "calls": calls}


def deliver(delivery: Delivery, places: Places) -> None:
    match delivery["kind"]:
        case "golden":
            goldens.write(places.golden, delivery["engine"], delivery["manifest"], delivery["files"])
        case "baseline":
            timings.write(places.golden, parse(timings.Baseline, delivery["baseline"]), delivery["profiles"])
        case "bundle":
            bundles.write(places.failures / Path(delivery["name"]).name, delivery["files"])
        case "example":
            examples.remember(places.examples, delivery["test"], delivery["calls"])
