"""Text for a terminal and a shell. Names come from users' files, and stay text."""

import math
import os
import shlex
import subprocess
import sys
from pathlib import Path


def printable(text: str) -> str:
    """Control characters spelt out, so that a name can move no cursor and set no colour."""
    return "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def nearby(path: Path) -> str:
    """The path from here if it lies below, in a form that no command takes for an option."""
    text = os.fspath(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f".{os.sep}{text}" if text.startswith("-") else text


def command(*words: str | Path) -> str:
    texts = [nearby(word) if isinstance(word, Path) else word for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def size(count: float) -> str:
    return f"{count / 2**20:.1f} MB" if count >= 2**19 else f"{math.ceil(count / 2**10)} kB"


def milliseconds(value: float) -> str:
    """With digits enough to show a few percent of a call that takes microseconds."""
    return f"{value:.3f}" if value >= 0.1 else f"{value:.4f}"


def percent(share: float) -> str:
    return f"{100 * share:.10f}".rstrip("0").rstrip(".") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
