"""Tables for a terminal."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtcheck.core import one_line
from trtcheck.report.overview import Overview

_COLOURS = {
    "ok": "green",
    "FAIL": "bold red",
    "skip": "yellow",
    "unsure": "yellow",
    "UNCHECKED": "bold red",
    "REGRESSION": "bold red",
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]], colour: bool = False) -> str:
    """Cells are Text, so that brackets in a name are no markup."""
    grid = Table(
        *head,
        box=box.SIMPLE_HEAD,
        safe_box=True,
        pad_edge=False,
        show_edge=False,
        collapse_padding=True,
        padding=(0, 1, 0, 0),
    )
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        grid.add_row(*(Text(one_line(cell), _COLOURS.get(cell, "")) for cell in row))
    console = Console(
        file=(text := io.StringIO()), width=10_000, force_terminal=colour, color_system="standard" if colour else None
    )
    console.print(grid)
    # Rules in ASCII, since CI logs and Windows pipes are not always UTF-8.
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().replace("─", "-").splitlines())


def summary(overview: Overview, colour: bool) -> str:
    report = overview.report
    rows = [overview.row(results) for results in overview.subjects]
    lines = [*overview.runtimes(), *overview.precisions(), *(f"{where}: {text}" for where, text in overview.remarks())]
    lines += overview.closing_lines()
    if rows:
        lines.append(f"Repeat this run with --trt-seed={report.seed}")
    return (table(overview.head, rows, colour=colour) if rows else "") + "".join(
        f"{one_line(line)}\n" for line in lines
    )
