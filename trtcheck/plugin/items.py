"""The tests that the plugin makes by itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from trtcheck.core import Result
from trtcheck.core.errors import TrtcheckError
from trtcheck.core.text import one_line, printable, with_relative_paths
from trtcheck.harness.check import Check
from trtcheck.plugin import ids
from trtcheck.plugin.ids import NAME
from trtcheck.records.writes import Write

if TYPE_CHECKING:
    from trtcheck.plugin.checks import Checker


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
        self, engine: str, checks: Iterable[Check], profiles: int, problem: TrtcheckError | None = None
    ) -> Iterator[CheckItem]:
        for check in checks:
            for profile in range(profiles):
                name = f"test_{check.name}[{one_line(engine)}-p{profile}]"
                what = {"check": check, "engine": engine, "profile": profile, "problem": problem}
                yield CheckItem.from_parent(self, name=name, nodeid=f"{NAME}::{name}", **what)


class CheckItem(pytest.Item):
    def __init__(
        self, *, check: Check, engine: str, profile: int, problem: TrtcheckError | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.check, self.engine, self.profile, self.problem = check, engine, profile, problem
        self.outcome: dict[str, Any] | None = None
        """What travels with the test's report."""
        self.add_marker(pytest.mark.trtcheck(engine=engine, profile=profile))

    def runtest(self) -> None:
        assert isinstance(self.parent, CheckCollector)
        result, writes, misconfigured = self.parent.checker.run(self)
        result = with_relative_paths(result)
        gates = result.outcome == "failed" or self.check.gates(self.parent.checker.targets[self.engine])
        self._attach(result, writes, misconfigured=misconfigured, gates=gates)
        if result.outcome == "failed":
            pytest.fail(printable(result.message), pytrace=False)
        if result.outcome != "passed":
            raise pytest.skip.Exception(printable(result.message), _use_item_location=True)

    def _attach(self, result: Result, writes: list[Write], *, misconfigured: bool, gates: bool) -> None:
        self.outcome = {
            "result": dataclasses.asdict(result),
            "writes": writes,
            "misconfigured": misconfigured,
            "gates": gates,
        }
        figures = {name: getattr(result, name) for name in ("runtime", "reference", "precision")}
        figures |= {f"cases_{status.replace(' ', '_')}": count for status, count in result.counts.items()}
        if largest := result.largest:
            figures |= {"error": f"{largest.error:.3g}", "allowed": f"{largest.allowed:.3g}"}
        if result.detects:
            figures["detects"] = f"{result.least_sensitive:.3g}"
        figures |= {f"{timing.corner}_{timing.method}_ms": timing.median for timing in result.timings}
        figures |= {f"{timing.corner}_{timing.method}_baseline_ms": timing.median for timing in result.baselines}
        self.user_properties += [(name, value) for name, value in figures.items() if value != ""]

    def is_selected_by(self, wanted: str) -> bool:
        """An engine that cannot be loaded has one test for all of its profiles."""
        parts = ids.parts_of(wanted)
        stands_in = bool(self.problem and parts and parts[::2] == (one_line(self.engine), self.check.name))
        return stands_in or wanted in (self.nodeid, self.nodeid.partition("[")[0])

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name
