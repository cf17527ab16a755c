"""Versioned JSON files.

A format lists the fields that it stores of each class, so a field that a class gains changes no file. To store a
new one, list it, raise the version, add a migration unless it has a default, and freeze
 a sample in tests/frozen/.
"""

import contextlib
import dataclasses
import json
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, Generic, TypeVar

from trtcheck.core import RecordError, files
from trtcheck.core.schema import SchemaError, parse
from trtcheck.store.storage import Protected, damaged, not_ours, unless_damaged

T = TypeVar("T")
Document = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    kind: type[T]
    fields: Mapping[type, str]
    """The names that are stored of each class, in order and separated by spaces. `a.b` is stored as `b`."""
    version: int = 1
    migrations: Mapping[int, Callable[[Document], None]] = field(default_factory=dict)
    """Each turns a document of the version before into one of that version, in place. Most only add fields."""
    arrange: Callable[[Document], None] = lambda document: None
    """It puts the stored fields where the classes have them."""

    def encode(self, value: T) -> bytes:
        document = {"format": f"trtcheck-{self.name}", "version": self.version, **self._stored(value)}
        text = json.dumps(document, indent=1, default=self._stored)
        # A list of numbers goes on one line, so that shapes can be read and diffs stay short.
        text = re.sub(r"\[\n[-+.,\deE\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
        return f"{text}\n".encode()

    def read(self, path: Path) -> T:
        document, version = self._open(path)
        try:
            for later, migrate in self.migrations.items():
                if later > version:
                    migrate(document)
            self.arrange(document)
        except (KeyError, TypeError, AttributeError):
            raise damaged(path, f"it lacks part of version {version}") from None
        try:
            return parse(self.kind, document)
        except SchemaError as error:
            raise damaged(path, str(error).rstrip(".")) from None

    def read_unless_damaged(self, path: Path) -> T | None:
        """What a recording is about to replace. Another program's file is refused."""
        if path.is_file() and not self.wrote(path):
            raise not_ours(path, self.name)
        return unless_damaged(lambda: self.read(path)) if path.exists() else None

    def wrote(self, path: Path) -> bool:
        """Whether the file is of this format, even if it is damaged. A power cut may have left only zeros."""
        with path.open("rb") as file:
            head = file.read(4096)
        if not head.strip(b"\0") or re.match(rf'\W*format"\s*:\s*"trtcheck-{self.name}"'.encode(), head):
            return True
        with contextlib.suppress(RecordError):  # A tool may have sorted its keys.
            return bool(self._open(path))
        return False

    def _stored(self, value: object) -> Document:
        return {name.rpartition(".")[2]: operator.attrgetter(name)(value) for name in self.fields[type(value)].split()}

    def _open(self, path: Path) -> tuple[Document, int]:
        try:
            files.require_size(path, files.JSON_BYTES)
            files.require_shallow(document := json.loads(path.read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise RecordError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
        except RecursionError:
            raise damaged(path, files.TOO_DEEP) from None
        except ValueError as error:
            raise damaged(path, str(error)) from None
        if not isinstance(document, dict) or document.pop("format", None) != f"trtcheck-{self.name}":
            raise not_ours(path, self.name)
        version = document.pop("version", None)
        if type(version) is not int or version < 1:
            raise damaged(path, "it has no version")
        if version > self.version:
            raise Protected(
                f"{path}: has {self.name} format {version}, and this trtcheck reads up to {self.version}. "
                "Install a newer trtcheck from its source."
            )
        return document, version
