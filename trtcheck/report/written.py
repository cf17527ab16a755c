"""The files that --trt-report writes. This module is light, since they are removed before anything else is loaded."""

import re
from pathlib import Path

from trtcheck.store import storage
from trtcheck.store.folder import Folder
from trtcheck.store.reports import FORMAT

JSON, SUMMARY, PAGE = "report.json", "summary.md", "report.html"
_SEAL = b"<!-- trtcheck "
_START = re.compile(rb"## trtcheck: .*(\s*\Z|\n\n(```|Seed \d))|(<.*>\n){,6}<title>trtcheck: ")


def sealed(text: bytes) -> bytes:
    """With its own hash at the end. People quote and annotate these texts, which makes them theirs."""
    return text + b"\n" + _SEAL + storage.sha256(text)[:16].encode() + b" -->\n"


def is_our_text(path: Path) -> bool:
    """Whether it is a summary or a page as trtcheck wrote it. Those of the first release have no seal."""
    with path.open("rb") as file:
        if not _START.match(file.read(4096)):
            return False
    data = path.read_bytes()
    text, seal, _ = data.rpartition(b"\n" + _SEAL)
    return not seal or sealed(text) == data


def report_folder(root: Path) -> Folder:
    return Folder(root, lambda path: FORMAT.wrote(path) if path.name == JSON else is_our_text(path))


def clear(root: Path) -> None:
    """Remove an earlier run's report, so that it cannot pass for this one's. Raises RecordError for what is left."""
    refusals = []
    for name in (JSON, SUMMARY, PAGE):
        try:
            report_folder(root).remove(name)
        except storage.Foreign as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
