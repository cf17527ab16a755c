"""The folder that --trt-report writes."""

from __future__ import annotations

from pathlib import Path

from trtcheck.records import results, storage
from trtcheck.records.results import Report
from trtcheck.report import html, markdown


def write_report(report: Report, folder: Path) -> None:
    storage.write_file(folder / "report.json", results.FORMAT.encode(report))
    storage.write_file(folder / "summary.md", markdown.summary(report))
    storage.write_file(folder / "report.html", html.report_page(report))
