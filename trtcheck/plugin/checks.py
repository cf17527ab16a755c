"""The part of the plugin that collects and runs checks. Under xdist it lives in each worker."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from trtcheck.checks import SEARCHES
from trtcheck.config.settings import Target
from trtcheck.core.errors import ConfigError, TrtcheckError, suggest
from trtcheck.core.result import Result
from trtcheck.core.specs import Description
from trtcheck.core.text import one_line
from trtcheck.execution.station import Station
from trtcheck.harness.job import Job
from trtcheck.harness.runner import run_check
from trtcheck.plugin.cluster import Node
from trtcheck.plugin.items import NAME, Check, Checks
from trtcheck.records.delivery import Delivery
from trtcheck.records.vanished import vanished
from trtcheck.worker.client import Worker

CHECKER = pytest.StashKey["Checker"]()
PROGRESS_SECONDS = 15.0


class Checker:
    def __init__(
        self,
        config: pytest.Config,
        targets: Sequence[Target],
        folders: Sequence[Path],
        node: Node,
        timeout: float,
        budget: float | None,
    ) -> None:
        self._config, self._folders, self._node = config, folders, node
        self.options = node.options
        self.targets = {target.name: target for target in targets}
        self._worker = Worker(timeout)
        config.add_cleanup(self._worker.close)
        self._descriptions: dict[str, Description | TrtcheckError] = {}
        self._last_items: dict[str, Check] = {}
        self._memo: tuple[str, dict[str, Any]] = ("", {})
        self._end = None if budget is None else time.monotonic() + budget - node.spent
        self._searches_left, self._others_left, self._other_seconds = 0.0, 0.0, [0.0]
        self._last_heard = time.monotonic()

    def describe(self, target: Target) -> Description | TrtcheckError:
        if target.name not in self._descriptions:
            self._progress(f"loading {target.name}, engine {len(self._descriptions) + 1} of {len(self.targets)}")
            try:
                self._descriptions[target.name] = self._worker.call(target, Station.describe)
                self._worker.release(target)
            except TrtcheckError as error:
                self._descriptions[target.name] = error.with_traceback(None)
        return self._descriptions[target.name]

    def absentees(self) -> dict[str, tuple[str, TrtcheckError]]:
        """What should be here and is not, with the check that fails for it."""
        if self._node.problem:
            return {"engines": ("signature", ConfigError(self._node.problem))}
        gone = vanished(self.options.places.golden, self.targets, self._folders)
        return {name: ("golden", problem) for name, problem in gone.items()}

    def run(self, item: Check) -> tuple[Result, list[Delivery], bool]:
        result = copy.deepcopy(item.blank)
        if item.problem:
            headline = "the engine cannot be loaded" if result.engine in self.targets else "the engine is not there"
            result.fail(headline, *item.problem.args)
            return result, [], isinstance(item.problem, ConfigError)
        target = self.targets[result.engine]
        description = self.describe(target)
        assert isinstance(description, Description)
        if self._memo[0] != target.name:
            self._memo = target.name, {}
        with self._node.gpu_turn(alone=result.check == "timing" and not target.is_candidate):
            self._last_heard = time.monotonic()
            job = Job(
                target,
                description,
                self.options,
                self._worker,
                result,
                self._memo[1],
                self._deadline(result.check),
            )
            job.progress = lambda text: self._progress(f"{item.name}: {text}")
            misconfigured = run_check(job, is_last=self._last_items.get(target.name) is item)
        if result.check not in SEARCHES:
            self._others_left -= 1
            self._other_seconds.append(result.seconds)
        return result, job.deliveries, misconfigured

    def _deadline(self, check: str) -> float | None:
        """An even share of what is left, once the checks of fixed length have had theirs."""
        if self._end is None or check not in SEARCHES:
            return None
        now, reserved = (
            time.monotonic(),
            max(self._others_left, 0) * sum(self._other_seconds) / len(self._other_seconds),
        )
        share = (self._end - now - reserved) / max(self._searches_left, 1)
        self._searches_left -= 1
        return now + share

    def _progress(self, text: str) -> None:
        if time.monotonic() - self._last_heard < PROGRESS_SECONDS:
            return
        self._last_heard = time.monotonic()
        plugins = self._config.pluginmanager
        terminal, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
        if terminal and not self._node.is_worker:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(f"  {one_line(text)}")
                terminal.flush()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        items[:0] = session.genitems(Checks.from_parent(session, name=NAME, nodeid=NAME, checker=self))
        yield
        # An engine that cannot be loaded fails once, under whichever of its tests was selected first.
        firsts: dict[str, Check] = {}
        repeats = [
            item
            for item in items
            if isinstance(item, Check) and item.problem and firsts.setdefault(item.blank.engine, item) is not item
        ]
        if repeats:
            self._config.hook.pytest_deselected(items=repeats)
            dropped = set(repeats)
            items[:] = [item for item in items if item not in dropped]
        self._last_items = {item.blank.engine: item for item in items if isinstance(item, Check)}
        checks = [item.blank.check for item in items if isinstance(item, Check) and not item.problem]
        searches, busy = (
            sum(check in SEARCHES for check in checks),
            max(min(self._node.workers, len(self.targets)), 1),
        )
        self._searches_left, self._others_left = searches / busy, (len(checks) - searches) / busy

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, Check) and item.outcome:
            report.trtcheck, item.outcome = item.outcome, None  # type: ignore[attr-defined]
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "_trt_engine_name" not in metafunc.fixturenames:
            return
        marker = metafunc.definition.get_closest_marker("trtcheck")
        wanted = dict(marker.kwargs) if marker else {}
        patterns, indices = wanted.pop("engine", "*"), wanted.pop("profile", None)
        if wanted or (marker and marker.args):
            pytest.fail(
                f"{metafunc.definition.nodeid}: the trtcheck marker takes only engine= and profile=.",
                pytrace=False,
            )
        patterns = [patterns] if isinstance(patterns, str) else patterns
        names = [
            name for name in self.targets if any(name == text or fnmatch.fnmatchcase(name, text) for text in patterns)
        ]
        rows = []
        for name in names:
            described = self.describe(self.targets[name])
            every = range(len(described.profiles)) if isinstance(described, Description) else None
            chosen = [indices] if isinstance(indices, int) else indices
            rows += [(name, index) for index in every or [0] if chosen is None or every is None or index in chosen]
        if not rows:
            hint = "It has no such profile." if names else suggest(patterns[0], self.targets)
            pytest.fail(f"{metafunc.definition.nodeid}: its trtcheck marker matches nothing. {hint}", pytrace=False)
        if "_trt_profile_index" in metafunc.fixturenames:
            ids = [f"{name}-p{index}" for name, index in rows]
            metafunc.parametrize(
                ("_trt_engine_name", "_trt_profile_index"), rows, indirect=True, ids=ids, scope="module"
            )
        else:
            metafunc.parametrize("_trt_engine_name", list(dict(rows)), indirect=True, scope="module")
