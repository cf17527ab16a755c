"""summary.md, for a pull request or a CI job's summary."""

import re
from collections.abc import Iterator

from trtcheck.core import one_line, printable
from trtcheck.report.overview import Overview

# GitHub takes 65,536 characters in a comment.
_ROWS, _FAILURES, _REMARKS, _MESSAGE = 100, 15, 30, 1500
_LINE = 300


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """As code, a name makes no link, mention or markup."""
    text = one_line(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _block(text: str) -> str:
    text = printable(text)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _failure(message: str) -> str:
    """Each line is cut first, so that a call with many inputs leaves room for the error and the command."""
    if len(message) > _MESSAGE:
        message = "\n".join(Overview.shortened(line, _LINE) for line in message.split("\n"))
    return _block(Overview.shortened(message, _MESSAGE))


def _more(count: int, shown: int) -> Iterator[str]:
    if count > shown:
        yield f"\n{count - shown} more are in report.html."


def summary(overview: Overview) -> bytes:
    return ("\n".join(_lines(overview)) + "\n").encode()


def _lines(overview: Overview) -> Iterator[str]:
    report, head, subjects = overview.report, overview.head, overview.subjects
    yield f"## trtcheck: {overview.headline()}\n"
    if closing := overview.closing_lines():
        yield _block("\n".join(overview.shortened(one_line(line), _MESSAGE) for line in closing)) + "\n"
    yield f"Seed {report.seed}. {'; '.join(map(_code, [*overview.runtimes(), *overview.precisions()[:_FAILURES]]))}\n"
    yield f"| {' | '.join(head)} |\n|{'---|' * len(head)}"
    for results in subjects[:_ROWS]:
        name, *cells = overview.row(results)
        # In a table, a bar ends the cell even within code, and a backslash before its escape would undo that.
        name = _code(name.replace("\\|", "\\ |")).replace("|", "\\|")
        yield f"| {name} | {' | '.join(f'**{cell}**' if cell in ('FAIL', 'UNCHECKED') else cell for cell in cells)} |"
    yield from _more(len(subjects), _ROWS)
    if failures := overview.failures:
        yield "\n### Failures"
        yield from (f"\n{_failure(result.message)}" for result in failures[:_FAILURES])
        yield from _more(len(failures), _FAILURES)
    if remarks := overview.remarks():
        yield "\n### Not checked, and notes\n"
        yield _block("\n".join(one_line(f"{where}: {text}")[:400] for where, text in remarks[:_REMARKS]))
        yield from _more(len(remarks), _REMARKS)
