"""The grid of engines and checks, and the remarks under it, as every view shows them."""

import math
from collections.abc import Iterable, Iterator, Mapping

from trtcheck.core import Report, Result, counted, percent
from trtcheck.core.results import CheckTraits, by_subject
from trtcheck.core.text import milliseconds

MARKS = {"passed": "ok", "failed": "FAIL", "skipped": "skip", "inconclusive": "unsure"}
OWN = "own tests"
_WORST_FIRST = ("FAIL", "UNCHECKED", "unsure", "ok", "skip")


def detected(size: float | None) -> str:
    """The smallest error that would have failed."""
    return "nothing" if size is None or math.isinf(size) else percent(size) if size else "any"


def column_of(result: Result) -> str:
    return OWN if result.is_own else result.check


def _sizes(result: Result) -> str:
    """Of the dimension that had the least of its sizes tried."""
    share = min(entry.share for entry in result.coverage.sizes.values())
    if 0 < share < 0.01:
        return "<1%"
    return "all" if share >= 1 else f"{min(share, 0.99):.0%}"


class Overview:
    def __init__(self, report: Report, registry: Mapping[str, CheckTraits]) -> None:
        self.report, self._registry = report, registry
        present = dict.fromkeys(map(column_of, sorted(report.results, key=lambda result: result.is_own)))
        # Another host may have a check that this one lacks.
        self.checks = [name for name in dict.fromkeys([*registry, *present]) if name in present]
        self.subjects = list(by_subject(report.results).values())
        self.head = ["engine", *self.checks, "precision", "cases", "sizes", "error", "detects", "opt ms"]
        self.failures = [result for result in report.results if result.outcome == "failed"]

    @staticmethod
    def mark(result: Result) -> str:
        return "UNCHECKED" if result.outcome == "failed" and result.is_unchecked else MARKS[result.outcome]

    def having(self, results: Iterable[Result], *traits: str) -> list[Result]:
        """The results of the checks that have all these traits."""
        known = (result for result in results if result.check in self._registry)
        return [result for result in known if all(getattr(self._registry[result.check], trait) for trait in traits)]

    def row(self, results: Mapping[str, Result]) -> list[str]:
        every = list(results.values())
        compared = (
            result for result in self.having(every, "needs_reference", "searches") if result.outcome == "passed"
        )
        measured = next((result for result in compared if result.largest), None)
        error = percent(measured.largest.error) if measured and measured.largest else "-"
        timings = [timing for result in every for timing in result.speed.timings if timing.method != "graph"]
        timing = next((timing for timing in timings if timing.corner == "opt"), timings[0] if timings else None)
        marks = ([self.mark(result) for result in every if column_of(result) == check] for check in self.checks)
        return [
            every[0].subject,
            *(min(found, key=_WORST_FIRST.index, default="-") for found in marks),
            next((result.precision_name for result in every if result.precision_name), "-"),
            str(sum(result.counts.get("ok", 0) for result in every)),
            next((_sizes(result) for result in every if result.coverage.sizes), "-"),
            f"{error} median" if measured and measured.coverage.has_medians else error,
            next((detected(result.coverage.least_sensitive) for result in every if result.coverage.detects), "-"),
            milliseconds(timing.median) if timing else "-",
        ]

    @staticmethod
    def shortened(text: str, most: int) -> str:
        """Without its middle: names differ at either end, and a call's line ends with its error."""
        half = (most - 3) // 2
        return text if len(text) <= most else f"{text[:half]} … {text[-half:]}"

    def runtimes(self) -> list[str]:
        found = {("engines on", result.runtime): None for result in self.report.results}
        found |= {("reference on", result.reference): None for result in self.report.results}
        return [f"{role} {name}" for role, name in found if name]

    def precisions(self) -> list[str]:
        """Each with the sign that decided it, and its engines."""
        engines: dict[str, dict[str, None]] = {}
        for result in self.report.results:
            if result.precision and "(recorded)" not in result.precision:
                engines.setdefault(result.precision, {})[result.engine] = None
        named = {
            text: ", ".join(names) if len(names) <= 3 else counted(len(names), "engine")
            for text, names in engines.items()
        }
        return [f"precision {text}: {names}" for text, names in named.items()]

    @staticmethod
    def doubts_on(results: Iterable[Result]) -> Iterator[tuple[Result, str]]:
        """Why a check that ran says less than it seems to."""
        for result in results:
            if result.outcome == "inconclusive":
                yield result, f"inconclusive: {' '.join(result.message.split())}"
            yield from ((result, f"never exercised: {text}") for text in result.coverage.unexercised)

    @staticmethod
    def notes_on(results: Iterable[Result]) -> Iterator[tuple[Result, str]]:
        for result in results:
            if result.outcome == "skipped":
                yield result, f"skipped: {' '.join(result.message.split())}"
            yield from ((result, f"not checked: {text}") for text in result.not_checked)
            yield from ((result, text) for text in result.notes)

    def remarks(self) -> list[tuple[str, str]]:
        """What was skipped, not checked or worth a note: where, and what. Equal remarks are joined."""
        places: dict[tuple[str, str], dict[str, None]] = {}
        for result, text in (*self.doubts_on(self.report.results), *self.notes_on(self.report.results)):
            places.setdefault((column_of(result), text), {})[result.subject] = None
        return [
            (f"{check}, {', '.join(subjects) if len(subjects) <= 2 else counted(len(subjects), 'profile')}", text)
            for (check, text), subjects in sorted(places.items(), key=lambda item: self.checks.index(item[0][0]))
        ]

    def closing_lines(self) -> list[str]:
        """What a reader must know before trusting the grid."""
        report = self.report
        settled = {result.engine for result in report.results if result.is_compared or result.outcome == "failed"}
        bare = [name for name in dict.fromkeys(result.engine for result in report.results) if name not in settled]
        lines = [f"No values were compared with a reference or a golden: {', '.join(bare)}"] if bare else []
        if report.interrupted:
            lines.append("The run stopped early: what is not listed was not checked.")
        return lines + report.problems

    @property
    def is_red(self) -> bool:
        return bool(self.failures or self.report.problems or self.report.interrupted)

    def headline(self) -> str:
        if self.failures or not self.is_red:
            return self.tally()
        return f"the run {'failed' if self.report.problems else 'stopped early'} ({self.tally()})"

    def tally(self) -> str:
        outcomes = [
            "unchecked" if self.mark(result) == "UNCHECKED" else result.outcome for result in self.report.results
        ]
        order = ("failed", "unchecked", "passed", "inconclusive", "skipped")
        return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in order if kind in outcomes) or "nothing ran"
