"""The part of the plugin that stores and shows results. Under xdist it lives in the controller."""

import datetime
import signal
import threading
from pathlib import Path
from typing import Any

import pytest

from trtcheck.checks.run import Options
from trtcheck.core import RecordError, Report, Result, __version__, nearby, printable
from trtcheck.core.schema import parse
from trtcheck.core.text import with_relative_paths
from trtcheck.plugin.options import runs_tests
from trtcheck.plugin.outcomes import Outcomes
from trtcheck.report import html, markdown, terminal
from trtcheck.report.overview import Overview, column_of
from trtcheck.report.written import JSON, PAGE, SUMMARY, report_folder, sealed
from trtcheck.store import writes
from trtcheck.store.reports import FORMAT

_EARLY_ENDS = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
_NOTHING_CHECKED = "No test that could have failed an engine ran to its end, so nothing was checked."


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Reporter:
    def __init__(self, config: pytest.Config, options: Options, folder: Path | None) -> None:
        self._config, self._options, self._folder = config, options, folder
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self._report = Report(__version__, started, options.seed, False, [])
        self._outcomes = Outcomes()
        self._misconfigured = self._is_written = False

    def pytest_sessionstart(self) -> None:
        """CI ends a job with SIGTERM. As an interrupt, it leaves time to write what there is."""
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(_restore_sigterm)

    def pytest_report_header(self) -> str:
        return f"trtcheck: seed {self._options.seed}"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._outcomes.add_collection(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off the report, which pytest keeps to the end: a bundle can be large.
        if not (outcome := vars(report).pop("trtcheck", None)):
            self._outcomes.add(report)
            return
        result = parse(Result, outcome["result"])
        is_overruled = report.failed and result.outcome != "failed"
        result.notes = [] if is_overruled else result.notes
        try:
            for entry in () if is_overruled else outcome["writes"]:
                writes.perform(entry, self._options.folders)
        except RecordError as error:
            result.fail("not stored", *error.args)
            result.notes = []
            report.outcome, report.longrepr = "failed", printable(result.message)
        self._misconfigured |= outcome["is_misconfigured"] and report.failed
        self._outcomes.add(report, result, gates=outcome["gates"] or result.outcome == "failed")

    def _overview(self) -> Overview:
        return Overview(self._report, self._options.checks)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not runs_tests(self._config.option):
            return
        report, status = self._report, session.exitstatus
        report.results = self._outcomes.results()
        order = self._overview().checks
        report.results.sort(key=lambda result: (result.engine, result.profile, order.index(column_of(result))))
        is_cut_short = session.shouldfail or session.shouldstop or self._outcomes.count < session.testscollected
        report.interrupted = status in _EARLY_ENDS or bool(is_cut_short)
        report.problems = self._outcomes.other_failures()
        # A project that names its engines in its ini file can still run its other tests by themselves.
        is_wanted = report.results or self._config.getoption("engine_dir") or self._options.strict or self._folder
        if is_wanted and not self._outcomes.has_checked and not report.interrupted:
            report.problems.append(_NOTHING_CHECKED)
        if status != pytest.ExitCode.OK and not self._overview().is_red:
            report.problems.append(f"pytest ended with the exit code {int(status)}. Its output says why.")
        self._write()
        if self._misconfigured:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._overview().is_red and status == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write(self) -> None:
        try:
            if self._folder:
                write_report(Overview(with_relative_paths(self._report), self._options.checks), self._folder)
                self._is_written = True
        except RecordError as error:
            self._report.problems.append(str(error))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._report.results and _NOTHING_CHECKED not in self._report.problems:
            return
        terminalreporter.section("trtcheck")
        terminalreporter.write(terminal.summary(self._overview(), terminalreporter.hasmarkup))
        if self._folder and self._is_written:
            terminalreporter.write_line(printable(f"report: {nearby(self._folder / PAGE)}"))


def write_report(overview: Overview, folder: Path) -> None:
    """All three or none, since the run fails if one cannot be written, which the others would not say."""
    texts = {PAGE: sealed(html.report_page(overview)), SUMMARY: sealed(markdown.summary(overview))}
    report_folder(folder).write({JSON: FORMAT.encode(overview.report), **texts})
