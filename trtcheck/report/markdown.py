"""summary.md, for a pull request or a CI job's summary."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trtcheck.core.result import Report, by_subject
from trtcheck.core.text import one_line, printable
from trtcheck.report import overview

# GitHub takes 65,536 characters in a comment.
_ROWS, _FAILURES, _REMARKS, _MESSAGE = 100, 15, 30, 1500


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """As code, a name makes no link, mention or markup."""
    text = one_line(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _block(text: str) -> str:
    text = printable(text)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _more(count: int, shown: int) -> Iterator[str]:
    if count > shown:
        yield f"\n{count - shown} more are in report.html."


def summary(report: Report) -> bytes:
    return ("\n".join(_lines(report)) + "\n").encode()


def _lines(report: Report) -> Iterator[str]:
    yield f"## trtcheck: {overview.tally(report)}\n"
    if report.interrupted:
        yield "**The run stopped early: what is not listed was not checked.**\n"
    yield f"Seed {report.seed}. {'; '.join(map(_code, overview.runtimes(report)))}\n"
    checks, subjects = overview.checks_in(report), list(by_subject(report.results).values())
    head = overview.head(checks)
    yield f"| {' | '.join(head)} |\n|{'---|' * len(head)}"
    for results in subjects[:_ROWS]:
        name, *cells = overview.row(results, checks)
        # In a table, a bar ends the cell even within code, and a backslash before its escape would undo that.
        name = _code(name.replace("\\|", "\\ |")).replace("|", "\\|")
        yield f"| {name} | {' | '.join('**FAIL**' if cell == 'FAIL' else cell for cell in cells)} |"
    yield from _more(len(subjects), _ROWS)
    if failures := [result for result in report.results if result.outcome == "failed"]:
        yield "\n### Failures"
        yield from (f"\n{_block(result.message[:_MESSAGE])}" for result in failures[:_FAILURES])
        yield from _more(len(failures), _FAILURES)
    if remarks := overview.remarks(report):
        yield "\n### Not checked, and notes\n"
        yield _block("\n".join(one_line(f"{where}: {text}")[:400] for where, text in remarks[:_REMARKS]))
        yield from _more(len(remarks), _REMARKS)
