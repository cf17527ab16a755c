"""What one run leaves for the next, in a Hypothesis example database. It is only a cache."""

import contextlib
import json
from pathlib import Path
from typing import TypeVar

from hypothesis.database import DirectoryBasedExampleDatabase

from trtcheck.core.schema import SchemaError, parse

T = TypeVar("T")


def _key(name: str) -> bytes:
    return f"trtcheck 1 {name}".encode(errors="backslashreplace")


def recall(kind: type[T], folder: Path, name: str) -> T | None:
    """Gives the remembered value. What cannot be read is passed over."""
    for value in sorted(DirectoryBasedExampleDatabase(folder).fetch(_key(name))):
        with contextlib.suppress(ValueError, SchemaError):
            return parse(kind, json.loads(value))
    return None


def remember(folder: Path, name: str, text: str) -> None:
    """The value replaces the last one. So a failure stays after it stops showing, since it may come and go."""
    database = DirectoryBasedExampleDatabase(folder)
    key = _key(name)
    database.save(key, text.encode())
    for value in set(database.fetch(key)) - {text.encode()}:
        database.delete(key, value)
