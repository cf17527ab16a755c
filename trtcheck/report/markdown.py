"""summary.md, for a pull request or a CI job's summary."""

import re
from collections.abc import Sized

from trtcheck.core import one_line, printable
from trtcheck.report.overview import Overview, shortened

# These keep it within the 65,536 characters that GitHub takes in a comment.
_ROWS, _FAILURES, _REMARKS = 100, 15, 30
_MESSAGE, _LINE = 1500, 300


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """As code, a name makes no link, mention or markup."""
    text = one_line(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _block(text: str) -> str:
    text = printable(text)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}\n"


def _failure(message: str) -> str:
    """Each line is cut first, so that a call with many inputs leaves room for the error and the command."""
    if len(message) > _MESSAGE:
        message = "\n".join(shortened(line, _LINE) for line in message.split("\n"))
    return _block(shortened(message, _MESSAGE))


def _more(entries: Sized, shown: int) -> str:
    return f"\n{len(entries) - shown} more are in report.html.\n" if len(entries) > shown else ""


def summary(overview: Overview) -> bytes:
    text = f"## trtcheck: {overview.headline()}\n\n"
    if closing := overview.closing_lines():
        text += _block("\n".join(shortened(one_line(line), _MESSAGE) for line in closing)) + "\n"
    facts = overview.runtimes() + overview.precisions()[:_FAILURES]
    text += f"Seed {overview.report.seed}. {'; '.join(map(_code, facts))}\n\n"
    text += f"| {' | '.join(overview.head)} |\n|{'---|' * len(overview.head)}\n"
    for name, *cells in map(overview.row, overview.subjects[:_ROWS]):
        # In a table, a bar ends the cell even within code, and a backslash before its escape would undo that.
        name = _code(name.replace("\\|", "\\ |")).replace("|", "\\|")
        cells = [f"**{cell}**" if cell in ("FAIL", "UNCHECKED") else cell for cell in cells]
        text += f"| {name} | {' | '.join(cells)} |\n"
    text += _more(overview.subjects, _ROWS)
    if failures := overview.failures:
        text += "\n### Failures\n"
        for result in failures[:_FAILURES]:
            text += "\n" + _failure(result.message)
        text += _more(failures, _FAILURES)
    if remarks := overview.remarks():
        text += "\n### Not checked, and notes\n\n"
        text += _block("\n".join(one_line(line)[:400] for line in remarks[:_REMARKS])) + _more(remarks, _REMARKS)
    return text.encode()
