"""The ways to write a path: whole, from a folder, or from here."""

import contextlib
import dataclasses
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")
_PATH_START = re.compile(r"""(?<![^\s'"=(\[,`])(/|[A-Z]:\\)\S""")
_PATH_END = re.compile(r"""[/\\\s'"`,.:;)\]]|$""")


def from_home(path: str | Path) -> Path:
    """`~name` stays as it is where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute(path: str | Path) -> Path:
    """Links stay as they are: a link's name is the engine's name."""
    return Path(os.path.normpath(from_home(path).absolute()))


def relative(path: str | Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # It is on another drive.
        return Path(path).as_posix()


def nearby(path: Path) -> str:
    """Gives the path from here if it lies below, in a form that no command takes for an option."""
    text = os.fspath(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f".{os.sep}{text}" if text.startswith("-") else text


def with_relative_paths(value: T) -> T:
    """Writes each absolute path in a text, or a record of texts, from here. Reports and bundles are shared."""
    if isinstance(value, str):
        return cast(T, _in_text(value))
    if isinstance(value, list | tuple):
        return cast(T, type(value)(map(with_relative_paths, value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: with_relative_paths(part) for name, part in vars(value).items()})
    return value


def _in_text(text: str) -> str:
    """Only the disk can tell a path from the name of a node, and whether a space ends it."""
    for start in reversed([match.start() for match in _PATH_START.finditer(text)]):
        rest = text[start:].partition("\n")[0]
        path = Path()
        for end in _PATH_END.finditer(rest, 1):
            if os.path.lexists(rest[: end.start()]):
                path, length = Path(rest[: end.start()]), end.start()
            elif end[0] in "/\\":
                break
        # A node may be called /usr/Conv.
        if len(path.parts) > 2 or (len(path.parts) == 2 and Path.cwd().is_relative_to(path)):
            with contextlib.suppress(ValueError):  # It is on another drive.
                text = text[:start] + os.path.relpath(path) + text[start + length :]
    return text
