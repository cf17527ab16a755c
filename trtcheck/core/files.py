"""A first look at model files, before any library is handed them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtcheck.core.errors import LoadError

LFS_POINTER = b"version https://git-lfs"
_LARGEST_PREFIX = 1 << 24


def require_content(path: Path) -> None:
    """Refuse a file that is missing, empty or only a pointer to its content."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise LoadError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if not head:
        raise LoadError(f"{path}: the file is empty. Copy or build it again.")
    if head.startswith(LFS_POINTER):
        raise LoadError(f"{path}: this is a Git LFS pointer, not the model. Run `git lfs pull`.")


def plan_prefix(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the plan starts, and the JSON object that Ultralytics puts before it, if any."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(4), "little")
        if 2 <= length <= _LARGEST_PREFIX and file.peek(1)[:1] == b"{":
            try:
                return 4 + length, json.loads(file.read(length))
            except ValueError:
                pass
    return 0, {}


def digest(paths: Iterable[Path]) -> str:
    """The SHA-256 of the files, one after the other."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    return hasher.hexdigest()
