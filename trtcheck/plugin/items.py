"""The tests that the plugin makes by itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from trtcheck.checks import CHECKS
from trtcheck.core.errors import TrtcheckError
from trtcheck.core.result import Result
from trtcheck.core.text import one_line, printable
from trtcheck.records.delivery import Delivery

if TYPE_CHECKING:
    from trtcheck.plugin.checks import Checker

NAME = "trtcheck"


class Checks(pytest.Collector):
    def __init__(self, *, checker: Checker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.checker = checker

    def collect(self) -> Iterable[pytest.Item]:
        for name, target in self.checker.targets.items():
            described = self.checker.describe(target)
            if isinstance(described, TrtcheckError):
                yield from self._items(name, CHECKS, 1, described)
            else:
                checks = [check for check in CHECKS if not (target.is_candidate and check == "cuda_graph")]
                yield from self._items(name, checks, len(described.profiles))
        for name, (check, problem) in self.checker.absentees().items():
            yield from self._items(name, [check], 1, problem)

    def _items(
        self, engine: str, checks: Iterable[str], profiles: int, problem: TrtcheckError | None = None
    ) -> Iterator[Check]:
        for check in checks:
            for profile in range(profiles):
                name = f"test_{check}[{one_line(engine)}-p{profile}]"
                yield Check.from_parent(
                    self,
                    name=name,
                    nodeid=f"{NAME}::{name}",
                    result=Result(engine, profile, check),
                    problem=problem,
                )


class Check(pytest.Item):
    def __init__(self, *, result: Result, problem: TrtcheckError | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blank, self.problem = result, problem
        self.outcome: dict[str, Any] | None = None
        """What travels with the test's report."""
        self.add_marker(pytest.mark.trtcheck(engine=result.engine, profile=result.profile))

    def runtest(self) -> None:
        assert isinstance(self.parent, Checks)
        result, deliveries, misconfigured = self.parent.checker.run(self)
        self._attach(result, deliveries, misconfigured)
        if result.outcome == "failed":
            pytest.fail(printable(result.message), pytrace=False)
        if result.outcome != "passed":
            raise pytest.skip.Exception(printable(result.message), _use_item_location=True)

    def _attach(self, result: Result, deliveries: list[Delivery], misconfigured: bool) -> None:
        self.outcome = {
            "result": dataclasses.asdict(result),
            "deliveries": deliveries,
            "misconfigured": misconfigured,
        }
        figures: dict[str, object] = {
            "runtime": result.runtime,
            "reference": result.reference,
            "precision": result.precision,
        }
        figures |= {f"cases_{status.replace(' ', '_')}": count for status, count in result.counts.items()}
        if closest := result.closest:
            figures |= {"error": f"{closest.error:.3g}", "allowed": f"{closest.allowed:.3g}"}
        figures |= {f"{timing.corner}_{timing.method}_ms": timing.median for timing in result.timings}
        figures |= {f"{timing.corner}_{timing.method}_baseline_ms": timing.median for timing in result.baselines}
        self.user_properties += [(name, value) for name, value in figures.items() if value != ""]

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name
