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
    "known": "yellow",
    "unsure": "yellow",
    "UNCHECKED": "bold red",
    "REGRESSION": "bold red",
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]], colour: bool = False) -> str:
    grid = Table(*head, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        # As Text, brackets in a name are no markup.
        grid.add_row(*(Text(one_line(cell), _COLOURS.get(cell, "")) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, force_terminal=colour, color_system="standard" if colour else None).print(grid)
    # The rule is in ASCII, since CI logs and Windows pipes are not always UTF-8.
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().replace("─", "-").splitlines())


def summary(overview: Overview, colour: bool) -> str:
    lines = overview.runtimes() + overview.precisions() + overview.remarks() + overview.closing_lines()
    grid = ""
    if overview.subjects:
        grid = table(overview.head, map(overview.row, overview.subjects), colour)
        lines.append(f"Repeat this run with --trt-seed={overview.report.seed}")
    return grid + "".join(f"{one_line(line)}\n" for line in lines)
