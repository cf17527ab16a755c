"""What the stored formats share: safe names, checksums, and what can be wrong with a file."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trtcheck.core import RecordError
from trtcheck.core.files import LFS_POINTER

T = TypeVar("T")
PARTIAL = ".partial"


def is_occupied(path: Path) -> bool:
    """Whether a folder written at `path` would meet anything that is already there."""
    return path.exists() and (path.is_file() or any(path.iterdir()))


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def safe_name(name: str) -> str:
    """A file name that stays in its folder on any system. Different names stay different."""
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
    """What a recording is about to replace. None if it is damaged, since recording mends that."""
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


@dataclasses.dataclass(frozen=True)
class SampleFile:
    """One case in a user's sample, which is stored in place of its tensors."""

    file: str
    """From the folder in which the engine lies."""
    sha256: str
    index: int = 0
    inputs_sha256: str | None = None
    """Of what `preprocess` made of it, if it went through that."""


@dataclasses.dataclass(frozen=True)
class Blob:
    """A file beside a manifest."""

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
        if data.startswith(LFS_POINTER):
            raise RecordError(f"{path}: this is a Git LFS pointer, not the tensors. Run `git lfs pull`.")
        if sha256(data) != self.sha256:
            raise damaged(path, "its checksum does not match")
        return data
