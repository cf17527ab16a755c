"""Writing the views of a run."""

from pathlib import Path

from trtcheck.records.report import FORMAT
from trtcheck.report import html, markdown
from trtcheck.report.folder import JSON, PAGE, SUMMARY, report_folder, sealed
from trtcheck.report.overview import Overview


def write_report(overview: Overview, folder: Path) -> None:
    """All three or none, since the run fails if one cannot be written, which the others would not say."""
    texts = {PAGE: sealed(html.report_page(overview)), SUMMARY: sealed(markdown.summary(overview))}
    report_folder(folder).write({JSON: FORMAT.encode(overview.report), **texts})
