"""Writes that a check asks for, as plain data, so that they can travel to pytest's controller."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trtcheck.core import RecordError
from trtcheck.core.schema import parse
from trtcheck.store import baselines, bundles, examples, goldens, origins
from trtcheck.store.folder import Folder

Write = dict[str, Any]


@dataclass(frozen=True)
class Folders:
    golden: Path = Path("golden")
    examples: Path = Path(".trtcheck/examples")
    failures: Path = Path(".trtcheck/failures")


def golden(new: goldens.Golden, files: Mapping[str, bytes]) -> Write:
    return {"kind": "golden", "engine": new.engine, "manifest": goldens.FORMAT.encode(new), "files": dict(files)}


def baseline(new: baselines.Baseline, profiles: Sequence[str]) -> Write:
    return {"kind": "baseline", "baseline": asdict(new), "profiles": profiles}


def origin(engine: str, new: origins.Origin) -> Write:
    return {"kind": "origin", "engine": engine, "origin": origins.FORMAT.encode(new)}


def bundle(name: str, files: Mapping[str, bytes]) -> Write:
    return {"kind": "bundle", "name": name, "files": dict(files)}


def example(name: str, value: object) -> Write:
    return {"kind": "example", "name": name, "text": json.dumps(value)}


def perform(write: Write, folders: Folders) -> None:
    match write["kind"]:
        case "golden":
            goldens.write(folders.golden, write["engine"], write["manifest"], write["files"])
        case "baseline":
            baselines.write(folders.golden, parse(baselines.Baseline, write["baseline"]), write["profiles"])
        case "origin":
            origins.write(folders.golden, write["engine"], write["origin"])
        case "bundle":
            bundles.write(folders.failures, write["name"], write["files"])
        case "example":
            with contextlib.suppress(RecordError):  # It is a cache, and a read-only checkout is no fault of an engine.
                Folder(folders.examples.parent).hide_from_git()
                examples.remember(folders.examples, write["name"], write["text"])
