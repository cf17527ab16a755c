"""Users' files: finding them, a first look at them, and the most that is read of them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from trtcheck.core.errors import ConfigError, LoadError, TrtcheckError
from trtcheck.core.text import size

LFS_POINTER = b"version https://git-lfs"
_LARGEST_PREFIX = 1 << 24
BACKSLASH = "Write a path with / between its folders, on Windows too."


def is_dangling(path: Path) -> bool:
    return os.path.lexists(path) and not os.path.exists(path)  # noqa: PTH110


def missing(path: Path) -> str:
    """Says why nothing is there, and what to do."""
    if link := next(filter(is_dangling, (path, *path.parents)), None):
        what = "is a link" if link == path else f"lies in {link}, a link"
        return f"{what} to {link.readlink()}, which is not there. Restore that, or delete the link."
    return "does not exist. " + (BACKSLASH if "\\" in path.as_posix() else "Check the path.")


def walk(folder: Path, *, deep: bool = True) -> Iterator[Path]:
    """Gives the files and dangling links that are not hidden. A folder that links lead to twice is entered once."""

    def unreadable(error: OSError) -> None:
        raise ConfigError(f"{error.filename}: cannot be searched ({error.strerror}). Check its permissions.")

    seen = set()
    for root, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(root).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if deep and not child.startswith("."))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith("."))


@contextmanager
def using_temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = f"The temporary folder {tempfile.tempdir or ''}".rstrip()
        raise TrtcheckError(
            f"{folder} cannot be written ({error.strerror}). Free some space there, or set TMPDIR to another."
        ) from None


@contextmanager
def temporary_folder(contents: Mapping[str, bytes] | None = None) -> Iterator[Path]:
    with ExitStack() as stack:
        with using_temporary_space():
            made = tempfile.TemporaryDirectory(prefix="trtcheck-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
            for name, data in (contents or {}).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        yield folder


def require_content(path: Path) -> None:
    """Refuses a file that is missing, empty or only a pointer to its content."""
    if not os.path.isfile(path):  # noqa: PTH113
        there = os.path.exists(path)  # noqa: PTH110
        raise LoadError(f"{path}: {'is no regular file. Check the path.' if there else missing(path)}")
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
    """Gives where the plan starts, and the JSON object that Ultralytics puts before it, if any."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(4), "little")
        if 2 <= length <= _LARGEST_PREFIX and file.peek(1)[:1] == b"{":
            try:
                return 4 + length, json.loads(file.read(length))
            except (ValueError, RecursionError):
                pass
    return 0, {}


def digest(paths: Iterable[Path]) -> str:
    """Gives the SHA-256 of the files, one after the other."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    return hasher.hexdigest()


TOML_BYTES = 16 << 20
JSON_BYTES = 512 << 20
SAMPLE_BYTES = 4 << 30
DEPTH = 32
FORMULA_LENGTH = 1000
TOO_DEEP = f"it is nested over {DEPTH} levels deep"


class OverLimit(ValueError):
    """Its text completes a sentence about the file."""


def require_size(path: Path, most: int) -> None:
    """A device or a pipe has no size, and may never end."""
    count = path.stat().st_size
    if count > most:
        raise OverLimit(f"it has {size(count)}, and the limit is {size(most)}")
    if not path.is_file():
        raise OverLimit("it is no regular file")


def require_shallow(document: object) -> None:
    """Refuses parsed TOML or JSON that is nested too deeply."""
    level: list[Any] = [document] if isinstance(document, dict | list) else []
    for _ in range(DEPTH):
        parts = (entry.values() if isinstance(entry, dict) else entry for entry in level)
        level = [inner for part in parts for inner in part if isinstance(inner, dict | list)]
    if level:
        raise OverLimit(TOO_DEEP)


_Self = TypeVar("_Self")


class Closing(Protocol):
    """Makes a class with `close` a context manager."""

    def close(self) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
