"""The part of the plugin that collects and runs checks. Under xdist it lives in each worker."""

from __future__ import annotations

import contextlib
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.checks.suite import Suite
from trtcheck.config.discover import discover
from trtcheck.config.settings import code_lines
from trtcheck.core import ConfigError, Result, TrtcheckError, one_line, printable, suggest, with_relative_paths
from trtcheck.plugin.cluster import Node
from trtcheck.plugin.options import CHECK_ID, NAME, get
from trtcheck.plugin.unchanged import LastPass, Passes
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import origins

CHECKER = pytest.StashKey["Checker"]()
_UNCHANGED = "unchanged since its last full run, which passed"


class Checker:
    def __init__(
        self,
        config: pytest.Config,
        node: Node,
        worker: Worker,
        folders: list[Path],
        wanted: list[str],
        budget: float | None,
    ) -> None:
        self._config = config
        self._node = node
        self._worker = worker
        self._folders = folders
        self._wanted = wanted
        self.options = options = node.options
        self._discovery_error = None
        try:
            targets = discover(folders, get(config, "trt_config"), untrusted=get(config, "trt_untrusted"))
            targets = origins.under_recorded_names(targets, options.folders.golden, options.golden_home)
        except TrtcheckError as error:
            if not node.is_worker:
                raise
            self._discovery_error = ConfigError(str(error))  # A worker of xdist can only show it as a failed test.
            targets = []
        self.targets = {target.name: target for target in targets}
        # Only the engines whose checks are collected get loaded. An id with no brackets asks for all of them.
        named = {match and match["engine"] for match in map(CHECK_ID.fullmatch, wanted)}
        self._chosen = [name for name in self.targets if not named or named & {None, one_line(name)}]
        self.opened: dict[str, bool] = {}
        """It has the engines that the present test has asked `trt_engines` for, and whether for a reference too."""
        self._suites: dict[str, Suite] = {}
        self._passes = Passes(options, worker, get(config, "trt_timeout"), targets)
        self._is_recording = options.update_golden or options.update_timings
        self._last_passes: dict[str, LastPass] = {}
        if get(config, "trt_changed") and not self._is_recording:
            lasts = ((name, self._passes.last(self.targets[name])) for name in self._chosen)
            self._last_passes = {name: last for name, last in lasts if last}
        self._missing: dict[str, set[str]] = defaultdict(set)
        """It has each engine's tests that have not run in full, or have failed."""
        worker.show_progress(lambda text: self._say(f"  {text}"))
        self._end = budget and time.monotonic() + budget - node.spent
        self._other_seconds = [0.0]

    def profile_count(self, name: str) -> int | TrtcheckError:
        """Gives the number of the engine's profiles, or the reason why it cannot be loaded."""
        try:
            found = self._node.share_out([*self._chosen, name], self._count_profiles)[name]
        except TrtcheckError as error:
            return error
        if isinstance(found, int):
            return found
        is_misconfigured, *lines = found
        return ConfigError(*lines) if is_misconfigured else TrtcheckError(*lines)

    def _count_profiles(self, name: str) -> object:
        if name in self._last_passes:
            return self._last_passes[name].profiles
        self._worker.task = f"{name}, engine {list(self.targets).index(name) + 1} of {len(self.targets)}"
        try:
            session = self.suite(name).session
            if len(self.targets) > 1 or self._node.is_worker:  # Otherwise its checks come next.
                self._worker.release(session.target.engine)
        except TrtcheckError as error:
            return [isinstance(error, ConfigError), error.summary, *error.details]
        return len(session.description.profiles)

    def suite(self, name: str) -> Suite:
        if name not in self._suites:
            session = Session(self.targets[name], self._worker)
            if self.options.golden_home:  # The controller is on another host, and has not seen this configuration.
                session.notes += code_lines([self.targets[name]])
            self._suites[name] = Suite(session, self.options)
        return self._suites[name]

    def is_unchanged(self, name: str) -> bool:
        last = self._last_passes.get(name)
        return bool(last and last.device == self._passes.device(self.targets[name]))

    def run(self, item: CheckItem) -> CheckRun:
        """Raises TrtcheckError if the engine cannot be loaded, although another of xdist's workers could."""
        check = item.check
        with self._node.gpu_turn(alone=check.needs_gpu_alone and not self.targets[item.engine].is_candidate):
            suite = self.suite(item.engine)
            siblings = self._selected[item.engine]
            suite.wants_cold = {other.profile for other in siblings if other.check.name == "sequence"}
            self._worker.show_progress(lambda text: self._say(f"  {item.name}: {text}"))
            run = suite.run(check, item.profile, deadline=self._deadline(check))
            if not run.is_cut_short and run.result.outcome != "failed":
                self._missing[item.engine].discard(item.name)
            if not (self._missing[item.engine] or self._is_recording):
                item.outcome["last_pass"] = self._passes.note(suite.session)
            try:
                if item in siblings[-1:]:  # An engine's last check also answers for freeing it.
                    suite.session.release()
            except TrtcheckError as error:
                run.result.fail("the engine cannot be freed", *error.args)
        if not check.searches:
            self._others_left -= 1
            self._other_seconds.append(run.result.seconds)
        return run

    def _deadline(self, check: BaseCheck) -> float | None:
        """Gives a search an even share of what is left, once the checks of fixed length have had theirs."""
        if not (self._end and check.searches):
            return None
        now = time.monotonic()
        reserved = max(self._others_left, 0) * statistics.fmean(self._other_seconds)
        share = (self._end - now - reserved) / max(self._searches_left, 1)
        self._searches_left -= 1
        return now + share

    def _say(self, line: str) -> None:
        terminal, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal and not self._node.is_worker:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(one_line(line))
                terminal.flush()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        """Names the code that the configuration runs. A header would not do, since -q hides it."""
        for line in code_lines(list(self.targets.values())):
            self._say(f"trtcheck: {line}")

    def tests(self) -> Iterator[tuple[BaseCheck, str, int, TrtcheckError | None]]:
        """Gives each test's check, engine and profile, and the reason if the engine cannot be loaded."""
        options = self.options
        for name in self._chosen:
            count = self.profile_count(name)
            for check in options.checks.values():
                if isinstance(count, TrtcheckError):
                    yield check, name, 0, count
                elif check.applies_to(self.targets[name]):
                    yield from ((check, name, profile, None) for profile in range(count))
        if self._discovery_error:
            yield options.checks["signature"], "engines", 0, self._discovery_error
        else:
            gone = origins.vanished(options.folders.golden, self.targets, self._folders, options.golden_home)
            yield from ((options.checks["golden"], name, 0, problem) for name, problem in gone.items())

    def _collect(self, session: pytest.Session) -> list[CheckItem]:
        collector = CheckCollector.from_parent(session, name=NAME, nodeid=NAME)
        items = _checks_in(session.genitems(collector))
        for item in items:
            self._missing[item.engine].add(item.name)
        for wanted in self._wanted:
            if not any(item.is_selected_by(wanted) for item in items):
                match = CHECK_ID.fullmatch(wanted)
                if match and not items:
                    hint = suggest(match["engine"], self.targets)
                else:
                    hint = suggest(wanted, [item.nodeid for item in items])
                message = printable(f"There is no test {wanted}. {hint}")
                if not self._node.is_worker:
                    raise pytest.UsageError(message)
                self._config.hook.pytest_collectreport(report=pytest.CollectReport(wanted, "failed", message, []))
        return [item for item in items if not self._wanted or any(map(item.is_selected_by, self._wanted))]

    def _arranged(self, items: list[pytest.Item]) -> Iterator[pytest.Item]:
        """Gives the tests that are to run, in their order. An `accuracy` may come several times."""
        accuracy = {(item.engine, item.profile): item for item in _checks_in(items) if item.check.name == "accuracy"}
        firsts: dict[str, CheckItem] = {}
        for item in items:
            if isinstance(item, CheckItem):
                # An engine that cannot be loaded fails once, under whichever of its tests was selected first.
                if item.problem and firsts.setdefault(item.engine, item) is not item:
                    self._config.hook.pytest_deselected(items=[item])
                    continue
                # However another plugin has ordered them, a cause that fails several checks is red under the same one.
                if not item.problem and item.check.name != "signature":
                    yield accuracy.get((item.engine, item.profile), item)
            yield item

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Iterator[None]:
        items[:0] = self._collect(session)
        yield
        items[:] = dict.fromkeys(self._arranged(items))
        checks = [item for item in _checks_in(items) if not item.problem]
        self._selected: dict[str, list[CheckItem]] = defaultdict(list)
        for item in checks:
            self._selected[item.engine].append(item)
        if not checks:
            self._worker.close()
        busy = min(self._node.workers, len(self.targets)) or 1
        self._searches_left: float = sum(item.check.searches for item in checks) / busy
        self._others_left: float = len(checks) / busy - self._searches_left

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem):
            vars(report).update(trtcheck_subject=(item.engine, item.profile, item.check.name, False))
            if "result" in item.outcome:
                vars(report).update(trtcheck=item.outcome)
            item.outcome = {}
            if suite := self._suites.get(item.engine):
                if report.failed:
                    suite.note_failure(item.check, item.profile)
                elif report.when == "call":
                    suite.note_no_failure(item.check, item.profile)
        return report


def _checks_in(items: Iterable[pytest.Item]) -> list[CheckItem]:
    return [item for item in items if isinstance(item, CheckItem)]


class CheckCollector(pytest.Collector):
    def collect(self) -> Iterator[CheckItem]:
        for check, engine, profile, problem in self.config.stash[CHECKER].tests():
            yield CheckItem.from_parent(self, check=check, engine=engine, profile=profile, problem=problem)


class CheckItem(pytest.Item):
    def __init__(
        self, parent: CheckCollector, check: BaseCheck, engine: str, profile: int, problem: TrtcheckError | None
    ) -> None:
        name = f"test_{check.name}[{one_line(engine)}-p{profile}]"
        super().__init__(name, parent, nodeid=f"{NAME}::{name}")
        self.check = check
        self.engine = engine
        self.profile = profile
        self.problem = problem
        self.outcome: dict[str, Any] = {}
        """It travels to the `Reporter` with the test's report, so it holds only plain data."""
        self.add_marker(pytest.mark.trtcheck(engine=engine, profile=profile))

    def runtest(self) -> None:
        checker = self.config.stash[CHECKER]
        self.outcome = {"writes": [], "is_misconfigured": False, "gates": True}
        try:
            if self.problem:
                raise self.problem
            if checker.is_unchanged(self.engine):
                result = Result(self.engine, self.profile, self.check.name, "unchanged", message=_UNCHANGED)
            else:
                run = checker.run(self)
                result = run.result
                self.outcome |= {"writes": run.writes, "is_misconfigured": run.is_misconfigured}
                self.outcome["gates"] = self.check.gates(run.target)
        except TrtcheckError as error:
            is_misconfigured = isinstance(error, ConfigError)
            headline = "the engine cannot be loaded" if self.engine in checker.targets else "the engine is not there"
            result = Result(self.engine, self.profile, self.check.name)
            result.fail("the configuration is wrong" if is_misconfigured else headline, *error.args)
            self.outcome["is_misconfigured"] = is_misconfigured
        result = with_relative_paths(result)
        self.outcome["result"] = asdict(result)
        self.user_properties += _properties(result)
        if result.outcome == "failed":
            pytest.fail(printable(result.message), pytrace=False)
        if result.outcome == "known":
            pytest.xfail(printable(result.message))
        if result.outcome != "passed":
            raise pytest.skip.Exception(printable(result.message), _use_item_location=True)

    def is_selected_by(self, wanted: str) -> bool:
        # An engine that cannot be loaded has one test for all of its profiles.
        if self.problem and re.sub(r"-p\d+\]$", "-p0]", wanted) == self.nodeid:
            return True
        return wanted in (self.nodeid, self.nodeid.partition("[")[0])

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name


def _properties(result: Result) -> list[tuple[str, object]]:
    """Gives the figures for --junitxml."""
    figures = {name: getattr(result, name) for name in ("runtime", "reference", "precision")}
    figures |= {f"cases_{status.replace(' ', '_')}": count for status, count in result.counts.items()}
    if largest := result.largest:
        figures |= {"error": f"{largest.error:.3g}", "allowed": f"{largest.allowed:.3g}"}
    if result.coverage.detects:
        figures["detects"] = f"{result.coverage.least_sensitive:.3g}"
    figures |= {f"{timing.corner}_{timing.method}_ms": timing.median for timing in result.speed.timings}
    figures |= {f"{timing.corner}_{timing.method}_baseline_ms": timing.median for timing in result.speed.baselines}
    return [(name, value) for name, value in figures.items() if value != ""]
