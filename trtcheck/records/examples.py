"""Earlier failures, kept in a Hypothesis example database so that the next run tries them first."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from hypothesis.database import DirectoryBasedExampleDatabase

from trtcheck.core import Case
from trtcheck.core.schema import SchemaError, parse

T = TypeVar("T")


def _key(test: str) -> bytes:
    return f"trtcheck 1 {test}".encode(errors="backslashreplace")


def encode(calls: Sequence[Case]) -> str:
    return json.dumps([dataclasses.asdict(case) for case in calls])


def recall(folder: Path, test: str) -> list[tuple[Case, ...]]:
    return recall_as(tuple[Case, ...], folder, test)


def recall_as(kind: type[T], folder: Path, key: str) -> list[T]:
    """It is a cache: what cannot be read is passed over."""
    found = []
    for value in sorted(DirectoryBasedExampleDatabase(folder).fetch(_key(key))):
        try:
            found.append(parse(kind, json.loads(value)))
        except (ValueError, SchemaError):
            continue
    return found


def remember(folder: Path, test: str, calls: str) -> None:
    """A failure stays after it stops showing, since it may come and go; the next one replaces it."""
    database = DirectoryBasedExampleDatabase(folder)
    database.save(_key(test), calls.encode())
    for value in list(database.fetch(_key(test))):
        if value != calls.encode():
            database.delete(_key(test), value)
