"""The folder that --trt-report writes."""

from pathlib import Path

from trtcheck.records import storage
from trtcheck.records.report import FORMAT, NAME
from trtcheck.report import html, markdown
from trtcheck.report.overview import Overview


def write_report(overview: Overview, folder: Path) -> None:
    storage.write_file(folder / NAME, FORMAT.encode(overview.report))
    storage.write_file(folder / "summary.md", markdown.summary(overview))
    storage.write_file(folder / "report.html", html.report_page(overview))
