"""trtcheck history"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.core import ConfigError, RecordError, absolute, counted, files, nearby
from trtcheck.report import html
from trtcheck.report.history import History, Run, runs_in
from trtcheck.report.terminal import table
from trtcheck.report.written import is_our_page, sealed
from trtcheck.store import reports, storage


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=absolute, nargs="+", metavar="PATH", help="a report, or a folder to search")
    writer = common.output(lambda path: is_our_page(path, "history"))
    parser.add_argument("--html", type=writer, metavar="FILE", help="write the history as a page too")


def run(args: argparse.Namespace) -> int:
    paths: list[Path] = []
    for path in args.paths:
        if not path.exists():
            raise ConfigError(f"{nearby(path)} {files.missing(path)}")
        paths += filter(_may_be_a_report, files.walk(path)) if path.is_dir() else [path]
    with ProcessPoolExecutor() as processes:
        read = list(processes.map(_read, dict.fromkeys(paths), chunksize=8))
    problems = [problem for _, problem in read if problem]
    for problem in problems:
        say(f"Passed over: {problem}")
    runs = [run for own, _ in read for run in own]
    if not runs:
        where = ", ".join(map(nearby, args.paths))
        raise ConfigError(f"There is no report with results in {where}. Keep the report.json of each --trt-report.")

    history = History(runs, problems)
    span = f"from {history.first:%Y-%m-%d} to {history.last:%Y-%m-%d}"
    rows = []
    for subject in history.subjects:
        states = map(subject.state, history.gpus)
        rows.append([subject.name, *(runs[-1].mark + history.lapse(runs[-1]) if runs else "-" for runs in states)])
    say(f"{counted(len(read) - len(problems), 'report')}, {span}.", "")
    show(table(["engine", *history.gpus], rows))
    lines = [f"{subject.name}, {event}" for subject in history.subjects for event in subject.events]
    say(*lines or ["No figure has stepped or crept."])
    if args.html:
        args.html(sealed(html.history_page(history)))
    return 0


def _may_be_a_report(path: Path) -> bool:
    """Other JSON files lie beside reports. One that has a report's name is one, however damaged it is."""
    return path.name == reports.NAME or (path.suffix == ".json" and path.is_file() and reports.FORMAT.wrote(path))


def _read(path: Path) -> tuple[list[Run], str]:
    """Gives its runs, or else what is wrong with it."""
    try:
        return list(runs_in(reports.FIGURES.read(path))), ""
    except (ValueError, OverflowError) as error:
        return [], str(storage.damaged(path, str(error)))
    except RecordError as error:
        return [], str(error)
