"""The files that --trt-report writes. This module is light, since they are removed before anything else is loaded."""

import re
from contextlib import ExitStack
from pathlib import Path

from trtcheck.store import storage
from trtcheck.store.folder import Folder
from trtcheck.store.reports import FORMAT, NAME

SUMMARY = "summary.md"
PAGE = "report.html"
_SEAL = b"\n<!-- trtcheck "
_START = re.compile(rb"## trtcheck: .*(\s*\Z|\n\n(```|Seed \d))|(<.*>\n){,6}<title>trtcheck: ")


def sealed(text: bytes) -> bytes:
    """Gives the text with its own hash at the end. People quote and annotate these texts, which makes them theirs."""
    return text + _SEAL + storage.sha256(text)[:16].encode() + b" -->\n"


def is_our_text(path: Path) -> bool:
    """Tells whether it is a summary or a page as trtcheck wrote it. Those of the first release have no seal."""
    with path.open("rb") as file:
        if not _START.match(file.read(4096)):
            return False
    data = path.read_bytes()
    text, seal, _ = data.rpartition(_SEAL)
    return not seal or sealed(text) == data


def is_our_page(path: Path, title: str) -> bool:
    return is_our_text(path) and f"<title>trtcheck: {title}<".encode() in path.read_bytes()


def report_folder(root: Path) -> Folder:
    return Folder(root, lambda path: FORMAT.wrote(path) if path.name == NAME else is_our_text(path))


def clear(root: Path) -> None:
    """Removes an earlier run's report, so that it cannot pass for this one's."""
    # The stack removes each file even if another is refused, and then raises for what is left.
    with ExitStack() as removals:
        for name in (NAME, SUMMARY, PAGE):
            removals.callback(report_folder(root).remove, name)
