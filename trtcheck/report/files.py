"""The folder that --trt-report writes."""

from __future__ import annotations

from pathlib import Path

from trtcheck.records import results, storage
from trtcheck.records.results import Report


def write_report(report: Report, folder: Path) -> None:
    storage.write_file(folder / "report.json", results.FORMAT.encode(report))
