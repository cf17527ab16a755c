"""The part of the plugin that stores and shows results. Under xdist it lives in the controller.

pytest's own reports have the last word on how a test has ended, since a hook or a marker can overrule a check.
"""

import contextlib
import datetime
import signal
from pathlib import Path
from typing import Any

import pytest
from pytest import ExitCode

from trtcheck.checks.run import Options
from trtcheck.core import RecordError, Report, Result, __version__, counted, nearby, printable, with_relative_paths
from trtcheck.core.schema import parse
from trtcheck.plugin.options import CHECK_ID, runs_tests
from trtcheck.plugin.unchanged import forget
from trtcheck.report import html, markdown, terminal, written
from trtcheck.report.overview import Overview, column_of
from trtcheck.store import reports, writes

_NOTHING_CHECKED = "No test that could have failed an engine ran to its end, so nothing was checked."
_MOST_LINES = 20
_MOST_NAMED = 10


class Reporter:
    def __init__(self, config: pytest.Config, options: Options, folder: Path | None) -> None:
        self._config = config
        self._options = options
        self._folder = folder
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self._report = Report(__version__, started, options.seed, False, [])
        self._ended: dict[tuple[str, object], Result] = {}
        """It goes by test and xdist's worker. A test that has nothing to do with engines has the engine ""."""
        self._first_failures: dict[str, str] = {}
        """It has the tests that another plugin has run again."""
        self._last_passes: dict[str, writes.Write] = {}
        """It has what --trt-changed needs of each engine that has had all its checks."""
        self._has_checked = self._is_misconfigured = False

    def pytest_sessionstart(self) -> None:
        """CI ends a job with SIGTERM. As an interrupt, it leaves time to write what there is."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                self._config.add_cleanup(_restore_sigterm)

    def pytest_report_header(self) -> str:
        return f"trtcheck: seed {self._options.seed}"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._ended[report.nodeid, None] = Result("", 0, report.nodeid or "the collection", "failed")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # It is taken off the report, which pytest keeps to the end, since a bundle can be large.
        outcome = vars(report).pop("trtcheck", None)
        found = outcome and self._receive(outcome, report)
        key = report.nodeid, getattr(report, "node", None)
        if str(report.outcome) == "rerun":
            self._first_failures.setdefault(report.nodeid, (found and found.headline) or _lines(report)[0])
            self._ended.pop(key, None)
        elif report.when == "call" or not report.passed:
            result = self._ended[key] = found or self._ended.get(key) or _blank(report)
            _correct(result, report, is_checks_own=bool(found))
            if result.engine and (result.headline or report.failed):  # This cannot wait, since the run may be killed.
                writes.perform(forget(result.engine), self._options.folders)
            if outcome and outcome.get("last_pass"):
                self._last_passes[result.engine] = outcome["last_pass"]
            gates = report.failed or not outcome or outcome["gates"]
            if result.engine and gates and (not report.skipped or result.outcome in ("known", "unchanged")):
                self._has_checked = True

    def _receive(self, outcome: dict[str, Any], report: pytest.TestReport) -> Result:
        """Gives the check's result, and stores its files unless pytest has failed what the check had not."""
        result = parse(Result, outcome["result"])
        if report.failed and result.outcome != "failed":
            result.notes = []
            return result
        try:
            for entry in outcome["writes"]:
                writes.perform(entry, self._options.folders)
        except RecordError as error:
            result.fail("not stored", *error.args)
            result.notes = []
            report.outcome = "failed"
            report.longrepr = printable(result.message)
        self._is_misconfigured |= outcome["is_misconfigured"] and report.failed
        return result

    def _overview(self) -> Overview:
        return Overview(self._report, self._options.checks)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not runs_tests(self._config.option):
            return
        self._collate()
        self._store_passes()
        report = self._report
        status = session.exitstatus
        is_cut_short = session.shouldfail or session.shouldstop or len(self._ended) < session.testscollected
        report.interrupted = bool(is_cut_short) or status in (ExitCode.INTERRUPTED, ExitCode.INTERNAL_ERROR)
        # A project that names its engines in its ini file can still run its other tests by themselves.
        is_wanted = report.results or self._config.getoption("engine_dir") or self._options.strict or self._folder
        if is_wanted and not self._has_checked and not report.interrupted:
            report.problems.append(_NOTHING_CHECKED)
        if status != ExitCode.OK and not self._overview().is_red:
            report.problems.append(f"pytest ended with the exit code {int(status)}. Its output says why.")
        try:
            if self._folder:
                write_report(Overview(with_relative_paths(report), self._options.checks), self._folder)
        except RecordError as error:
            report.problems.append(str(error))
            self._folder = None
        if self._is_misconfigured:
            session.exitstatus = ExitCode.USAGE_ERROR
        elif self._overview().is_red and status == ExitCode.OK:
            session.exitstatus = ExitCode.TESTS_FAILED

    def _store_passes(self) -> None:
        """A test that was run again, or that a marker has kept from failing, is no pass."""
        for (nodeid, _), result in self._ended.items():
            if result.headline or result.outcome == "inconclusive" or nodeid in self._first_failures:
                self._last_passes.pop(result.engine, None)
        for write in self._last_passes.values():
            writes.perform(write, self._options.folders)

    def _collate(self) -> None:
        """Puts the engines' results in the report, and the failures of other tests among its problems."""
        report = self._report
        others = []
        for (nodeid, _), result in self._ended.items():
            if nodeid in self._first_failures and result.outcome != "failed":
                result.notes.append(f"It passed only when it was run again. At first: {self._first_failures[nodeid]}")
            if result.engine:
                report.results.append(result)
            elif result.outcome == "failed":
                others.append(f"{result.check} failed.")
        order = self._overview().checks
        report.results.sort(key=lambda result: (result.engine, result.profile, order.index(column_of(result))))
        report.problems = others[:_MOST_NAMED]
        if len(others) > _MOST_NAMED:
            report.problems.append(f"So did {counted(len(others) - _MOST_NAMED, 'more test')}.")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report.results or _NOTHING_CHECKED in self._report.problems:
            terminalreporter.section("trtcheck")
            terminalreporter.write(terminal.summary(self._overview(), terminalreporter.hasmarkup))
            if self._folder:
                terminalreporter.write_line(printable(f"report: {nearby(self._folder / written.PAGE)}"))


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def write_report(overview: Overview, folder: Path) -> None:
    """Writes all three files or none, since the run fails if one cannot be written, which the others would not say."""
    written.report_folder(folder).write(
        {
            reports.NAME: reports.FORMAT.encode(overview.report),
            written.PAGE: written.sealed(html.report_page(overview)),
            written.SUMMARY: written.sealed(markdown.summary(overview)),
        }
    )


def _blank(report: pytest.TestReport) -> Result:
    """Gives a result for a test that no check has given one."""
    if subject := getattr(report, "trtcheck_subject", None):
        engine, profile, check, is_compared = subject
        return Result(engine, profile, check, is_compared=is_compared)
    # The report of a worker's death has only the test's id.
    if match := CHECK_ID.fullmatch(report.nodeid):
        return Result(match["engine"], int(match["profile"]), match["check"])
    return Result("", 0, report.nodeid)


def _correct(result: Result, report: pytest.TestReport, is_checks_own: bool) -> None:
    """Makes the result agree with one phase of its test. `is_checks_own` says that this phase has given it."""
    has_failed = result.outcome == "failed"
    if report.failed:
        if not (has_failed and is_checks_own):
            result.fail(*_lines(report), f"test     {report.nodeid}")
    elif has_failed and not is_checks_own:
        return  # An earlier phase or a subtest has failed.
    elif report.skipped:
        is_subtest = hasattr(report, "context")
        if result.outcome in ("passed", "failed") and not is_subtest:
            result.message = f"{_reason(report)}: {result.headline}" if result.headline else _reason(report)
            result.outcome = "skipped"
            result.is_compared = False
    elif result.outcome != "passed":
        earlier = result.headline or result.message
        result.notes.append(f"Another plugin or a hook passed it, although it had not: {earlier}")
        result.outcome = "passed"


def _lines(report: pytest.TestReport) -> list[str]:
    crash = getattr(report.longrepr, "reprcrash", None)
    text = crash.message if crash else report.longreprtext
    first, *rest = text.strip().splitlines() or ["it failed"]
    phase = f"its {report.when} failed: " if report.when in ("setup", "teardown") else ""
    return [phase + first.removeprefix("Failed: "), *rest[:_MOST_LINES]]


def _reason(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail ({report.wasxfail})" if report.wasxfail else "expected to fail"
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return text.removeprefix("Skipped: ")
