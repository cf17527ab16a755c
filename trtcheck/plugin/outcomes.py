"""Results from pytest's own reports, which have the last word on how a test has ended."""

from dataclasses import dataclass, field
from typing import Any

import pytest

from trtcheck.core import Result, counted
from trtcheck.plugin import ids

_LINES, _NAMED = 20, 10


@dataclass
class _Test:
    result: Result | None
    """None for a test that has nothing to do with engines."""
    gates: bool = True
    has_run: bool = False
    """The result is the check's own."""
    has_passed: bool = False
    skip: str | None = None
    failures: list[list[str]] = field(default_factory=list)
    """The lines of each that the result does not tell yet."""
    has_failed: bool = False


class Outcomes:
    def __init__(self) -> None:
        self._tests: dict[tuple[str, object], _Test] = {}
        self._first_failures: dict[str, str] = {}
        """Of the tests that another plugin has run again."""

    def add(self, report: pytest.TestReport, found: Result | None = None, *, gates: bool = True) -> None:
        """`found` is what the check gave, if it came to its end in this phase."""
        key = report.nodeid, getattr(report, "node", None)
        if str(report.outcome) == "rerun":
            self._first_failures.setdefault(report.nodeid, (found and found.headline) or _lines(report)[0])
            self._tests.pop(key, None)
            return
        test = self._tests.setdefault(key, _Test(None))
        test.result = test.result or _blank(report)
        if found:
            test.result, test.gates, test.has_run = found, gates, True
        if report.failed:
            test.has_failed = True
            if not (found and found.outcome == "failed"):
                test.failures.append(_lines(report))
        elif report.skipped and not hasattr(report, "context"):  # That of a subtest leaves the test as it is.
            test.skip = _reason(report)
        test.has_passed |= report.when == "call" and report.passed

    def add_collection(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._tests[report.nodeid or "the collection", None] = _Test(None, has_failed=True)

    def results(self) -> list[Result]:
        """Of the tests that have ended. Ask once."""
        ended = []
        for (nodeid, _), test in self._tests.items():
            if test.result and (test.has_failed or test.has_passed or test.skip is not None):
                _settle(test.result, test, nodeid)
                if nodeid in self._first_failures and not test.has_failed:
                    test.result.notes.append(
                        f"It passed only when it was run again. At first: {self._first_failures[nodeid]}"
                    )
                ended.append(test.result)
        return ended

    @property
    def count(self) -> int:
        """Of the tests that have begun."""
        return len(self._tests)

    @property
    def has_checked(self) -> bool:
        return any(test.result and test.gates and (test.has_passed or test.has_failed) for test in self._tests.values())

    def other_failures(self) -> list[str]:
        names = [nodeid for (nodeid, _), test in self._tests.items() if test.has_failed and not test.result]
        rest = [f"So did {counted(len(names) - _NAMED, 'more test')}."] if len(names) > _NAMED else []
        return [f"{name} failed." for name in names[:_NAMED]] + rest


def _blank(report: pytest.TestReport) -> Result | None:
    """The report of a worker's death has only the test's id."""
    if subject := getattr(report, "trtcheck_subject", None):
        return Result(subject["engine"], subject["profile"], subject["check"], is_compared=subject["is_compared"])
    parts = ids.parts_of(report.nodeid)
    return Result(*parts) if parts else None


def _settle(result: Result, test: _Test, nodeid: str) -> None:
    for headline, *details in test.failures:
        result.fail(headline, *details, f"test     {nodeid}")
    if test.has_failed:
        return
    if test.skip is not None and not (test.has_run and result.outcome in ("skipped", "inconclusive")):
        result.message = f"{test.skip}: {result.headline}" if result.headline else test.skip
        result.outcome, result.is_compared = "skipped", False
    elif test.skip is None and result.outcome != "passed":
        result.notes.append(
            f"Another plugin or a hook passed it, although it had not: {result.headline or result.message}"
        )
        result.outcome = "passed"


def _lines(report: pytest.TestReport) -> list[str]:
    crash: Any = getattr(report.longrepr, "reprcrash", None)
    first, *rest = (crash.message if crash else report.longreprtext).strip().splitlines() or ["it failed"]
    phase = f"its {report.when} failed: " if report.when in ("setup", "teardown") else ""
    return [phase + first.removeprefix("Failed: "), *rest[:_LINES]]


def _reason(report: pytest.TestReport) -> str:
    if (expected := vars(report).get("wasxfail")) is not None:
        return f"expected to fail ({expected})" if expected else "expected to fail"
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return text.removeprefix("Skipped: ")
