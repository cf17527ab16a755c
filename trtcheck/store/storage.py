"""What the stored formats share: versioned JSON, safe names, checksums, and what can be wrong with a file."""

import contextlib
import hashlib
import json
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from trtcheck.core import RecordError, files
from trtcheck.core.schema import SchemaError, parse

T = TypeVar("T")
Document = dict[str, Any]
PARTIAL = ".partial"


def is_occupied(path: Path) -> bool:
    """Tells whether a folder written at `path` would meet anything that is already there."""
    return path.exists() and (path.is_file() or any(path.iterdir()))


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def safe_name(name: str) -> str:
    """Gives a file name that stays in its folder on any system. Different names stay different."""
    plain = re.sub(r"[^\w.+@-]|^[.-]|\.$", "_", name)[:60] or "_"
    is_reserved = re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", plain, re.IGNORECASE)
    return plain if plain == name and not is_reserved else f"{plain.replace('.', '_')}-{sha256(os.fsencode(name))[:8]}"


class Protected(RecordError):
    """Unlike a damaged file, this one is never recorded over."""


class Foreign(Protected):
    """Another program has written it."""


def not_ours(path: Path, kind: str) -> Foreign:
    return Foreign(f"{path}: this is not a trtcheck {kind} file, and is left as it is. Move it, or use another path.")


def unless_damaged(read: Callable[[], T]) -> T | None:
    """Reads what a recording is about to replace. It gives None if that is damaged, since recording mends it."""
    try:
        return read()
    except Protected:
        raise
    except RecordError:
        return None


class Damaged(RecordError):
    """Recording again mends it."""


def damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"{path}: is damaged ({how}). Restore it from version control, or record it again.")


@dataclass(frozen=True)
class SampleFile:
    """It names one case in a user's sample, and is stored in place of its tensors."""

    file: str
    """The path starts at the folder in which the engine lies."""
    sha256: str
    index: int = 0
    inputs_sha256: str | None = None
    """It is the hash of what `preprocess` made of the file, if it went through that."""


@dataclass(frozen=True)
class Blob:
    """It names a file beside a manifest."""

    file: str
    sha256: str

    def read(self, folder: Path) -> bytes:
        path = folder / self.file
        if safe_name(self.file) != self.file:
            raise damaged(folder, f"it names the file {self.file!r}, which is not in the folder")
        try:
            data = path.read_bytes()
        except OSError as error:
            raise damaged(path, error.strerror or "") from None
        if data.startswith(files.LFS_POINTER):
            raise RecordError(f"{path}: this is a Git LFS pointer, not the tensors. Run `git lfs pull`.")
        if sha256(data) != self.sha256:
            raise damaged(path, "its checksum does not match")
        return data


@dataclass(frozen=True)
class Format(Generic[T]):
    """A format is a kind of versioned JSON file.

    It lists the fields that it stores of each class, so a field that a class gains changes no file. To store a new
    one, list it, raise the version, say beside the format what the older version lacks, migrate it unless the field
    has a default, and freeze a sample in tests/frozen/.
    """

    name: str
    kind: type[T]
    fields: Mapping[type, str]
    """The names that are stored of each class, in order and separated by spaces. `a.b` is stored as `b`."""
    version: int = 1
    migrate: Callable[[Document, int], None] | None = None
    """It turns a document of that version, in place, into what the classes take."""

    def encode(self, value: T) -> bytes:
        document = {"format": f"trtcheck-{self.name}", "version": self.version, **self._stored(value)}
        text = json.dumps(document, indent=1, default=self._stored)
        # A list of numbers goes on one line, so that shapes can be read and diffs stay short.
        text = re.sub(r"\[\n[-+.,\deE\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
        return f"{text}\n".encode()

    def read(self, path: Path) -> T:
        document, version = self._open(path)
        try:
            if self.migrate:
                self.migrate(document, version)
            files.require_shallow(document)
            return parse(self.kind, document)
        except (KeyError, TypeError, AttributeError):
            raise damaged(path, f"it lacks part of version {version}") from None
        except (SchemaError, files.OverLimit) as error:
            raise damaged(path, str(error).rstrip(".")) from None

    def read_unless_damaged(self, path: Path) -> T | None:
        """Reads what a recording is about to replace, if it is there. Another program's file is refused."""
        if path.is_file() and not self.wrote(path):
            raise not_ours(path, self.name)
        return unless_damaged(lambda: self.read(path))

    def wrote(self, path: Path) -> bool:
        """Tells whether the file is of this format, even if it is damaged. A power cut may have left only zeros."""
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
            document = json.loads(path.read_text(encoding="utf-8-sig"))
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
