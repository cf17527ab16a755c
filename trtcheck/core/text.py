"""Text for a terminal and a shell. Names come from users' files, and stay text."""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")
_PATH_START = re.compile(r"""(?<![^\s'"=(\[,`])(/|[A-Z]:\\)\S""")
_PATH_END = re.compile(r"""[/\\\s'"`,.:;)\]]|$""")


def printable(text: str) -> str:
    """Spells out control characters, so that a name can move no cursor and set no colour."""
    return "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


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


def command(*words: str | Path) -> str:
    texts = [nearby(word) if isinstance(word, Path) else word for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def size(count: float) -> str:
    return f"{count / 2**20:.1f} MB" if count >= 2**19 else f"{math.ceil(count / 2**10)} kB"


def milliseconds(value: float) -> str:
    """Gives digits enough to show a few percent of a call that takes microseconds."""
    return f"{value:.3f}" if value >= 0.1 else f"{value:.4f}"


def percent(share: float) -> str:
    """Gives two significant digits."""
    return f"{float(f'{100 * share:.2g}'):.12f}".rstrip("0").rstrip(".") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
