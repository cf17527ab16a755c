"""The part of the plugin that collects and runs checks. Under xdist it lives in each worker."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from trtcheck.checks.accuracy import Accuracy
from trtcheck.checks.golden import GoldenCheck
from trtcheck.checks.run import BaseCheck
from trtcheck.checks.sequence import SequenceCheck
from trtcheck.checks.signature import SignatureCheck
from trtcheck.checks.suite import Suite
from trtcheck.config.settings import Target, code_lines
from trtcheck.core import ConfigError, Result, TrtcheckError, one_line, printable, suggest
from trtcheck.plugin import head_start, ids, own_tests
from trtcheck.plugin.cluster import Node
from trtcheck.plugin.items import CheckItem, Done
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store.origins import vanished

CHECKER = pytest.StashKey["Checker"]()
PROGRESS_SECONDS = 15.0


class Checker:
    def __init__(
        self,
        config: pytest.Config,
        targets: Sequence[Target],
        folders: Sequence[Path],
        node: Node,
        *,
        wanted: Sequence[str],
        timeout: float,
        budget: float | None,
    ) -> None:
        self._config, self._folders, self._node = config, folders, node
        self.options = node.options
        self.targets = {target.name: target for target in targets}
        self._wanted = wanted
        named = {parts and parts[0] for parts in map(ids.parts_of, wanted)}
        self.chosen = [name for name in self.targets if not named or named & {None, one_line(name)}]
        """The engines whose checks are collected."""
        self.opened: dict[str, bool] = {}
        """What a test has asked `trt_engines` for, and whether for its reference too."""
        self._counts: dict[str, int | TrtcheckError] = {}
        self._worker = Worker(timeout, config.stash.get(head_start.PROCESS, None))
        config.add_cleanup(self._worker.close)
        self._suites: dict[str, Suite] = {}
        self._last_items: dict[str, CheckItem] = {}
        self._wants_cold: dict[str, set[int]] = defaultdict(set)
        self._end = None if budget is None else time.monotonic() + budget - node.spent
        self._searches_left, self._others_left, self._other_seconds = 0.0, 0.0, [0.0]
        self._last_heard = time.monotonic()

    def profile_count(self, name: str) -> int | TrtcheckError:
        """Or why the engine cannot be loaded."""
        if name not in self._counts:
            names = [other for other in dict.fromkeys([*self.chosen, name]) if other not in self._counts]
            try:
                found = self._node.share_out(names, self._count_profiles)
            except TrtcheckError as error:
                return error
            self._counts |= {
                other: entry if isinstance(entry, int) else (ConfigError if entry[0] else TrtcheckError)(*entry[1:])
                for other, entry in found.items()
            }
        return self._counts[name]

    def _count_profiles(self, name: str) -> int | list[object]:
        self._progress(f"loading {name}, engine {list(self.targets).index(name) + 1} of {len(self.targets)}")
        try:
            count = len(self._suite(name).session.description.profiles)
            if len(self.targets) > 1 or self._node.is_worker:  # Otherwise its checks come next.
                self._worker.release(self.targets[name].engine)
        except TrtcheckError as error:
            return [isinstance(error, ConfigError), error.summary, *error.details]
        return count

    def settled(self, name: str) -> Target:
        """A fixture asks for it, so that it has the reference and the precision that the checks have."""
        session = self._suite(name).session
        session.settle()
        session.release()
        return session.target

    def _suite(self, name: str) -> Suite:
        if name not in self._suites:
            self._suites[name] = Suite(Session(self.targets[name], self._worker), self.options)
            if self._node.is_on_another_host:  # The controller has not seen this configuration.
                self._suites[name].session.notes += code_lines([self.targets[name]])
        return self._suites[name]

    def absentees(self) -> dict[str, tuple[BaseCheck, TrtcheckError]]:
        """What should be here and is not, with the check that fails for it."""
        if self._node.problem:
            return {"engines": (SignatureCheck(), ConfigError(self._node.problem))}
        gone = vanished(self.options.folders.golden, self.targets, self._folders, self.options.golden_home)
        return {name: (GoldenCheck(), problem) for name, problem in gone.items()}

    def run(self, item: CheckItem) -> Done:
        check = item.check
        if item.problem:
            return self._unloadable(item, item.problem)
        with self._node.gpu_turn(alone=check.needs_gpu_alone and not self.targets[item.engine].is_candidate):
            try:
                suite = self._suite(item.engine)
            except TrtcheckError as error:  # Another of xdist's workers could load it.
                return self._unloadable(item, error)
            self._last_heard, suite.wants_cold = time.monotonic(), self._wants_cold[item.engine]
            progress = functools.partial(self._progress, f"{item.name}: ")
            run = suite.run(check, item.profile, deadline=self._deadline(check), progress=progress)
            try:
                if self._last_items.get(item.engine) is item:  # An engine's last check also answers for freeing it.
                    suite.session.release()
            except TrtcheckError as error:
                run.result.fail("the engine cannot be freed", *error.args)
        if not check.searches:
            self._others_left -= 1
            self._other_seconds.append(run.result.seconds)
        return Done(run.result, run.writes, run.is_misconfigured, gates=check.gates(run.target))

    def _unloadable(self, item: CheckItem, problem: TrtcheckError) -> Done:
        result, is_misconfigured = Result(item.engine, item.profile, item.check.name), isinstance(problem, ConfigError)
        headline = "the engine cannot be loaded" if item.engine in self.targets else "the engine is not there"
        result.fail("the configuration is wrong" if is_misconfigured else headline, *problem.args)
        return Done(result, [], is_misconfigured)

    def _deadline(self, check: BaseCheck) -> float | None:
        """An even share of what is left, once the checks of fixed length have had theirs."""
        if self._end is None or not check.searches:
            return None
        now = time.monotonic()
        reserved = max(self._others_left, 0) * sum(self._other_seconds) / len(self._other_seconds)
        share = (self._end - now - reserved) / max(self._searches_left, 1)
        self._searches_left -= 1
        return now + share

    def _progress(self, *parts: str) -> None:
        if time.monotonic() - self._last_heard < PROGRESS_SECONDS:
            return
        self._last_heard = time.monotonic()
        plugins = self._config.pluginmanager
        terminal, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
        if terminal and not self._node.is_worker:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(f"  {one_line(''.join(parts))}")
                terminal.flush()

    def _collect(self, session: pytest.Session) -> list[CheckItem]:
        collector = CheckCollector.from_parent(session, name=ids.NAME, nodeid=ids.NAME, checker=self)
        items = [item for item in session.genitems(collector) if isinstance(item, CheckItem)]
        for wanted in self._wanted:
            if not any(item.is_selected_by(wanted) for item in items):
                parts = ids.parts_of(wanted)
                hint = (
                    suggest(wanted, [item.nodeid for item in items])
                    if items or not parts
                    else suggest(parts[0], self.targets)
                )
                message = printable(f"There is no test {wanted}. {hint}")
                if not self._node.is_worker:
                    raise pytest.UsageError(message)
                self._config.hook.pytest_collectreport(report=pytest.CollectReport(wanted, "failed", message, []))
        return [item for item in items if not self._wanted or any(map(item.is_selected_by, self._wanted))]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        items[:0] = self._collect(session)
        yield
        # An engine that cannot be loaded fails once, under whichever of its tests was selected first.
        firsts: dict[str, CheckItem] = {}
        repeats = [
            item
            for item in items
            if isinstance(item, CheckItem) and item.problem and firsts.setdefault(item.engine, item) is not item
        ]
        if repeats:
            self._config.hook.pytest_deselected(items=repeats)
            dropped = set(repeats)
            items[:] = [item for item in items if item not in dropped]
        items[:] = _accuracy_first(items)
        self._last_items = {item.engine: item for item in items if isinstance(item, CheckItem)}
        for item in items:
            if isinstance(item, CheckItem) and isinstance(item.check, SequenceCheck):
                self._wants_cold[item.engine].add(item.profile)
        if not self._last_items:
            self._worker.close()
        checks = [item.check for item in items if isinstance(item, CheckItem) and not item.problem]
        searches, busy = (sum(check.searches for check in checks), max(min(self._node.workers, len(self.targets)), 1))
        self._searches_left, self._others_left = searches / busy, (len(checks) - searches) / busy

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem) and (suite := self._suites.get(item.engine)):
            if report.failed:
                suite.note_failure(item.check, item.profile)
            elif report.when == "call":
                suite.note_no_failure(item.check, item.profile)
        if isinstance(item, CheckItem) and item.outcome:
            report.trtcheck, item.outcome = item.outcome, None  # type: ignore[attr-defined]
        if subject := _subject_of(item, self.opened):
            report.trtcheck_subject = subject  # type: ignore[attr-defined]
        if report.when == "teardown":
            self.opened = {}
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        own_tests.parametrize(metafunc, list(self.targets), self.profile_count)


def _subject_of(item: pytest.Item, opened: Mapping[str, bool]) -> dict[str, object] | None:
    if isinstance(item, CheckItem):
        return {"engine": item.engine, "profile": item.profile, "check": item.check.name, "is_compared": False}
    return own_tests.subject_of(item, opened)


def _accuracy_first(items: Sequence[pytest.Item]) -> Iterator[pytest.Item]:
    """However another plugin has ordered them, a cause that fails several checks is red under the same one."""
    ours = [item for item in items if isinstance(item, CheckItem) and not isinstance(item.check, SignatureCheck)]
    leaders = {(item.engine, item.profile): item for item in ours if isinstance(item.check, Accuracy)}
    before: dict[pytest.Item, CheckItem | None] = {item: leaders.get((item.engine, item.profile)) for item in ours}
    yield from dict.fromkeys(entry for item in items for entry in (before.get(item), item) if entry)


class CheckCollector(pytest.Collector):
    def __init__(self, *, checker: Checker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.checker = checker

    def collect(self) -> Iterable[pytest.Item]:
        registry = self.checker.options.checks.values()
        for name in self.checker.chosen:
            target = self.checker.targets[name]
            count = self.checker.profile_count(name)
            if isinstance(count, TrtcheckError):
                yield from self._items(name, registry, 1, count)
            else:
                yield from self._items(name, [check for check in registry if check.applies_to(target)], count)
        for name, (check, problem) in self.checker.absentees().items():
            yield from self._items(name, [check], 1, problem)

    def _items(
        self, engine: str, checks: Iterable[BaseCheck], profiles: int, problem: TrtcheckError | None = None
    ) -> Iterator[CheckItem]:
        for check in checks:
            for profile in range(profiles):
                name = f"test_{check.name}[{one_line(engine)}-p{profile}]"
                what = {"check": check, "engine": engine, "profile": profile, "problem": problem}
                yield CheckItem.from_parent(
                    self, name=name, nodeid=f"{ids.NAME}::{name}", perform=self.checker.run, **what
                )
