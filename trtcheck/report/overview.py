"""The grid of engines and checks, and the remarks under it, as every view shows them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from trtcheck.checks import CHECKS
from trtcheck.core.result import Report, Result
from trtcheck.core.text import counted, milliseconds

MARKS = {"passed": "ok", "failed": "FAIL", "skipped": "skip", "inconclusive": "unsure"}


def checks_in(report: Report) -> list[str]:
    present = {result.check for result in report.results}
    return [check for check in CHECKS if check in present]


def head(checks: Sequence[str]) -> list[str]:
    return ["engine", *checks, "precision", "cases", "error/allowed", "opt ms"]


def row(results: Mapping[str, Result], checks: Sequence[str]) -> list[str]:
    every = list(results.values())
    closest = results["accuracy"].closest if "accuracy" in results else None
    timings = [timing for result in every for timing in result.timings if timing.method != "graph"]
    timing = next((timing for timing in timings if timing.corner == "opt"), timings[0] if timings else None)
    return [
        every[0].subject,
        *(MARKS[results[check].outcome] if check in results else "-" for check in checks),
        next((result.precision_name for result in every if result.precision), "-"),
        str(sum(result.counts.get("ok", 0) for result in every)),
        f"{closest.error:.0e}/{closest.allowed:.0e}" if closest else "-",
        milliseconds(timing.median) if timing else "-",
    ]


def runtimes(report: Report) -> list[str]:
    found = {("engines on", result.runtime): None for result in report.results}
    found |= {("reference on", result.reference): None for result in report.results}
    return [f"{role} {name}" for role, name in found if name]


def remarks_on(results: Iterable[Result]) -> Iterator[tuple[Result, str]]:
    for result in results:
        if result.outcome in ("skipped", "inconclusive"):
            yield result, f"{result.outcome}: {' '.join(result.message.split())}"
        yield from ((result, f"not checked: {text}") for text in result.not_checked)
        yield from ((result, text) for text in result.notes)


def remarks(report: Report) -> list[tuple[str, str]]:
    """What was skipped, not checked or worth a note: where, and what. Equal remarks are joined."""
    places: dict[tuple[str, str], list[str]] = {}
    for result, text in remarks_on(report.results):
        places.setdefault((result.check, text), []).append(result.subject)
    return [
        (f"{check}, {', '.join(subjects) if len(subjects) <= 2 else counted(len(subjects), 'profile')}", text)
        for (check, text), subjects in sorted(places.items(), key=lambda item: CHECKS.index(item[0][0]))
    ]


def tally(report: Report) -> str:
    outcomes: list[str] = [result.outcome for result in report.results]
    order = ("failed", "passed", "inconclusive", "skipped")
    return (
        ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in order if outcome in outcomes) or "nothing ran"
    )
