"""The grid of engines and checks, and the remarks under it, as every view shows them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from trtcheck.core import Report, Result, Timing, counted, milliseconds, percent
from trtcheck.core.results import CheckTraits

T = TypeVar("T")
# Of several results in one cell of the grid, the one that comes first here is shown.
MARKS = {
    "failed": "FAIL",
    "unchecked": "UNCHECKED",
    "known": "known",
    "inconclusive": "unsure",
    "passed": "ok",
    "skipped": "skip",
    "unchanged": "unchanged",
}


def detected(size: float | None) -> str:
    """Spells the smallest error that would have failed."""
    if size is None or math.isinf(size):
        return "nothing"
    return percent(size) if size else "any"


def column_of(result: Result) -> str:
    return "own tests" if result.is_own else result.check


def shortened(text: str, most: int) -> str:
    """Cuts out the middle, since names differ at either end, and a call's line ends with its error."""
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]} … {text[-half:]}"


def grouped(pairs: Iterable[tuple[T, str]]) -> dict[T, dict[str, None]]:
    """Gives each key with its distinct values, in the order in which they came."""
    groups: dict[T, dict[str, None]] = {}
    for key, value in pairs:
        groups.setdefault(key, {})[value] = None
    return groups


def _listed(names: dict[str, None], most: int, noun: str) -> str:
    return ", ".join(names) if len(names) <= most else counted(len(names), noun)


def _outcome(result: Result) -> str:
    return "unchecked" if result.outcome == "failed" and result.is_unchecked else result.outcome


def _sizes(result: Result) -> str:
    """Spells the share of sizes that were tried, for the dimension with the smallest share."""
    share = min(entry.share for entry in result.coverage.sizes.values())
    if 0 < share < 0.01:
        return "<1%"
    return "all" if share >= 1 else f"{min(share, 0.99):.0%}"


class Overview:
    def __init__(self, report: Report, registry: Mapping[str, CheckTraits]) -> None:
        self.report = report
        self._registry = registry
        present = dict.fromkeys(map(column_of, sorted(report.results, key=lambda result: result.is_own)))
        # Another host may have a check that this one lacks.
        self.checks = [name for name in {**registry, **present} if name in present]
        self.subjects = report.subjects
        self.head = ["engine", *self.checks, "precision", "cases", "sizes", "error", "detects", "opt ms"]
        self.failures = [result for result in report.results if result.outcome == "failed"]
        self.is_red = bool(self.failures or report.problems or report.interrupted)

    def having(self, results: Iterable[Result], *traits: str) -> list[Result]:
        """Gives the results of the checks that have all these traits."""
        return [
            result
            for result in results
            if all(getattr(self._registry.get(result.check), trait, False) for trait in traits)
        ]

    def row(self, results: Mapping[str, Result]) -> list[str]:
        every = list(results.values())
        marks = grouped((column_of(result), mark(result)) for result in every)
        timing = timing_at_opt(every)
        return [
            every[0].subject,
            *(min(marks[check], key=list(MARKS.values()).index) if check in marks else "-" for check in self.checks),
            next((result.precision_name for result in every if result.precision_name), "-"),
            str(sum(result.counts.get("ok", 0) for result in every)),
            next((_sizes(result) for result in every if result.coverage.sizes), "-"),
            self._error(every),
            next((detected(result.coverage.least_sensitive) for result in every if result.coverage.detects), "-"),
            milliseconds(timing.median) if timing else "-",
        ]

    def _error(self, results: list[Result]) -> str:
        for result in self.having(results, "needs_reference", "searches"):
            if result.outcome == "passed" and result.largest:
                return percent(result.largest.error) + (" median" if result.coverage.has_medians else "")
        return "-"

    def runtimes(self) -> list[str]:
        lines = [f"engines on {result.runtime}" for result in self.report.results if result.runtime]
        lines += [f"reference on {result.reference}" for result in self.report.results if result.reference]
        return list(dict.fromkeys(lines))

    def precisions(self) -> list[str]:
        """Gives each precision with the sign that decided it, and its engines."""
        engines = grouped((result.precision, result.engine) for result in self.report.results)
        return [
            f"precision {text}: {_listed(names, 3, 'engine')}"
            for text, names in engines.items()
            if text and "(recorded)" not in text
        ]

    def remarks(self) -> list[str]:
        """Gives what was skipped, not checked or worth a note, and where. Equal remarks are joined."""
        results = self.report.results
        remarks = [*doubts_on(results), *notes_on(results)]
        places = grouped(((column_of(result), text), result.subject) for result, text in remarks)
        return [
            f"{check}, {_listed(places[check, text], 2, 'profile')}: {text}"
            for check, text in sorted(places, key=lambda key: self.checks.index(key[0]))
        ]

    def closing_lines(self) -> list[str]:
        """Gives what a reader must know before trusting the grid."""
        report = self.report
        settled = {
            result.engine
            for result in report.results
            if result.is_compared or result.outcome in ("failed", "known", "unchanged")
        }
        lines = []
        if same := dict.fromkeys(result.engine for result in report.results if result.outcome == "unchanged"):
            lines.append(f"Not run, since they are unchanged from their last full run: {', '.join(same)}")
        if bare := dict.fromkeys(result.engine for result in report.results if result.engine not in settled):
            lines.append(f"No values were compared with a reference or a golden: {', '.join(bare)}")
        if report.interrupted:
            lines.append("The run stopped early: what is not listed was not checked.")
        return lines + report.problems

    def headline(self) -> str:
        counts = Counter(map(_outcome, self.report.results))
        order = ("failed", "unchecked", "passed", "known", "inconclusive", "skipped", "unchanged")
        tally = ", ".join(f"{counts[kind]} {kind}" for kind in order if kind in counts) or "nothing ran"
        if self.failures or not self.is_red:
            return tally
        return f"the run {'failed' if self.report.problems else 'stopped early'} ({tally})"


def timing_at_opt(results: Iterable[Result]) -> Timing | None:
    """Gives the time of a plain call, at another corner if there is none at opt."""
    timings = (timing for result in results for timing in result.speed.timings if timing.method != "graph")
    return min(timings, key=lambda timing: timing.corner != "opt", default=None)


def mark(result: Result) -> str:
    return MARKS[_outcome(result)]


def doubts_on(results: Iterable[Result]) -> Iterator[tuple[Result, str]]:
    """Gives the reasons why a check that ran says less than it seems to."""
    for result in results:
        if result.outcome == "inconclusive":
            yield result, f"inconclusive: {' '.join(result.message.split())}"
        for reason in result.known:
            yield result, f"known failure: {reason}"
        for text in result.coverage.unexercised:
            yield result, f"never exercised: {text}"


def notes_on(results: Iterable[Result]) -> Iterator[tuple[Result, str]]:
    for result in results:
        if result.outcome == "skipped":
            yield result, f"skipped: {' '.join(result.message.split())}"
        for text in result.not_checked:
            yield result, f"not checked: {text}"
        for text in result.notes:
            yield result, text
