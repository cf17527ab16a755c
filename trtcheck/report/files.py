"""The folder that --trt-report writes."""

from __future__ import annotations

from pathlib import Path

from trtcheck.core.result import Report
from trtcheck.records import storage
from trtcheck.records.report import FORMAT, NAME
from trtcheck.report import html, markdown


def write_report(report: Report, folder: Path) -> None:
    storage.write_file(folder / NAME, FORMAT.encode(report))
    storage.write_file(folder / "summary.md", markdown.summary(report))
    storage.write_file(folder / "report.html", html.report_page(report))
