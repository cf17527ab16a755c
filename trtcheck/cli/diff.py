"""trtcheck diff"""

import argparse
from pathlib import Path

from trtcheck.checks import registry
from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.config.settings import PLAN_SUFFIXES, Defaults
from trtcheck.core import ConfigError, Report, counted
from trtcheck.report import changes, html, slowdown
from trtcheck.report.terminal import table
from trtcheck.report.written import is_our_page, sealed
from trtcheck.store.reports import read_report


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a report.json, or its folder")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument(
        "--threshold",
        type=common.positive(float),
        default=Defaults.timing_threshold,
        help="the slowdown that is a regression (default: 0.05)",
    )
    writer = common.output(lambda path: is_our_page(path, "what changed"))
    parser.add_argument("--html", type=writer, metavar="FILE", help="write the comparison as a page too")


def _read(path: Path) -> Report:
    if path.is_file() and path.suffix.lower() in (".html", ".md", ".onnx", *PLAN_SUFFIXES):
        raise ConfigError(
            f"{path} is no report.json. Pass the folder that --trt-report wrote, "
            "or time two engines with `trtcheck bench OLD NEW`."
        )
    report = read_report(path)
    if not report.results:
        raise ConfigError(f"{path} has no results, so there is nothing to compare. Run pytest again.")
    for problem in report.problems:
        say(f"{path}: {problem}")
    return report


def run(args: argparse.Namespace) -> int:
    old, new = map(_read, (args.old, args.new))
    found = changes.changes(old, new, args.threshold, registry())
    surroundings = changes.environment_changes(old, new)
    say(*(surroundings or ["The environment is the same."]), "")
    show(table(changes.HEAD, [change.row for change in found]))
    for change in found:
        for text in (*change.regressions, *change.remarks):
            say(f"{change.subject}: {text}")
        for text in slowdown.lines(change.parts, change.corner):
            say(f"  {text}")
    count = sum(bool(change.regressions) for change in found)
    conclusions = [f"Regressions in {count} of {counted(len(found), 'profile')}."] if count else []
    for side, report in (("old", old), ("new", new)):
        if report.interrupted:
            conclusions.append(f"The {side} run stopped early, so a regression may be missing. Run it to its end.")
    if set(new.problems) - set(old.problems):
        conclusions.append("The new run has failed for more than its results.")
    conclusion = " ".join(conclusions)
    say(conclusion or "No regression.")
    if args.html:
        args.html(sealed(html.diff_page(found, surroundings, conclusion)))
    return int(bool(conclusion))
