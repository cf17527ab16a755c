"""The part of the plugin that stores and shows results. Under xdist it lives in the controller."""

import datetime
import signal
import threading
from pathlib import Path
from typing import Any

import pytest

from trtcheck.core import Report, Result, __version__
from trtcheck.core.errors import RecordError
from trtcheck.core.schema import parse
from trtcheck.core.text import nearby, printable
from trtcheck.harness.suite import Options
from trtcheck.records import writes
from trtcheck.report import files, terminal
from trtcheck.report.overview import Overview


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Reporter:
    def __init__(self, config: pytest.Config, options: Options, folder: Path | None) -> None:
        self._config, self._options, self._folder = config, options, folder
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self._report = Report(__version__, started, options.seed, False, [])
        self._misconfigured = self._anything_passed = False
        self._problems: list[str] = []

    def pytest_sessionstart(self) -> None:
        """CI ends a job with SIGTERM. As an interrupt, it leaves time to write what there is."""
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(_restore_sigterm)

    def pytest_report_header(self) -> str:
        return f"trtcheck: seed {self._options.seed}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._anything_passed |= report.when == "call" and report.passed
        # Taken off the report, which pytest keeps to the end: a bundle can be large.
        if not (outcome := vars(report).pop("trtcheck", None)):
            return
        result = parse(Result, outcome["result"])
        self._misconfigured |= outcome["misconfigured"]
        for entry in outcome["writes"]:
            try:
                writes.perform(entry, self._options.folders)
            except RecordError as error:
                result.fail("not stored", *error.args)
                result.notes = []
                report.outcome, report.longrepr = "failed", printable(result.message)
        self._report.results.append(result)

    def _overview(self) -> Overview:
        return Overview(self._report, self._options.checks)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        report = self._report
        order = self._overview().checks
        report.results.sort(key=lambda result: (result.engine, result.profile, order.index(result.check)))
        report.interrupted = exitstatus == pytest.ExitCode.INTERRUPTED or bool(session.shouldfail or session.shouldstop)
        if self._folder and not self._config.getoption("collectonly"):
            try:
                files.write_report(self._overview(), self._folder)
            except RecordError as error:
                self._problems.append(str(error))
        if report.results and not self._anything_passed and exitstatus == pytest.ExitCode.OK:
            self._problems.append("Every test was skipped, so nothing was checked.")
        if self._misconfigured:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._problems and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._report.results:
            return
        terminalreporter.section("trtcheck")
        terminalreporter.write(terminal.summary(self._overview(), terminalreporter.hasmarkup))
        if self._folder and not self._problems:
            terminalreporter.write_line(printable(f"report: {nearby(self._folder / 'report.html')}"))
        for problem in self._problems:
            terminalreporter.write_line(printable(problem), red=True)
