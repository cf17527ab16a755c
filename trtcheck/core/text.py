"""Text for a terminal and a shell. Names come from users' files, and stay text."""

import math
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from trtcheck.core.paths import nearby


def printable(text: str) -> str:
    """Spells out control characters, so that a name can move no cursor and set no colour."""
    return "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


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
