"""The tests that the plugin makes by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from trtcheck.checks.run import BaseCheck
from trtcheck.core import Result, TrtcheckError, one_line, printable
from trtcheck.core.text import with_relative_paths
from trtcheck.plugin import ids
from trtcheck.plugin.ids import NAME
from trtcheck.store.writes import Write


@dataclass(frozen=True)
class Done:
    result: Result
    writes: list[Write]
    is_misconfigured: bool
    gates: bool = True
    """Its pass says something of the engine."""


class CheckItem(pytest.Item):
    def __init__(
        self,
        *,
        perform: Callable[[CheckItem], Done],
        check: BaseCheck,
        engine: str,
        profile: int,
        problem: TrtcheckError | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.check, self.engine, self.profile, self.problem = check, engine, profile, problem
        self._perform = perform
        self.outcome: dict[str, Any] | None = None
        """What travels with the test's report."""
        self.add_marker(pytest.mark.trtcheck(engine=engine, profile=profile))

    def runtest(self) -> None:
        done = self._perform(self)
        result = with_relative_paths(done.result)
        self.outcome = asdict(replace(done, result=result))
        self._add_properties(result)
        if result.outcome == "failed":
            pytest.fail(printable(result.message), pytrace=False)
        if result.outcome != "passed":
            raise pytest.skip.Exception(printable(result.message), _use_item_location=True)

    def _add_properties(self, result: Result) -> None:
        figures = {name: getattr(result, name) for name in ("runtime", "reference", "precision")}
        figures |= {f"cases_{status.replace(' ', '_')}": count for status, count in result.counts.items()}
        if largest := result.largest:
            figures |= {"error": f"{largest.error:.3g}", "allowed": f"{largest.allowed:.3g}"}
        if result.coverage.detects:
            figures["detects"] = f"{result.coverage.least_sensitive:.3g}"
        figures |= {f"{timing.corner}_{timing.method}_ms": timing.median for timing in result.speed.timings}
        figures |= {f"{timing.corner}_{timing.method}_baseline_ms": timing.median for timing in result.speed.baselines}
        self.user_properties += [(name, value) for name, value in figures.items() if value != ""]

    def is_selected_by(self, wanted: str) -> bool:
        """An engine that cannot be loaded has one test for all of its profiles."""
        parts = ids.parts_of(wanted)
        stands_in = bool(self.problem and parts and parts[::2] == (one_line(self.engine), self.check.name))
        return stands_in or wanted in (self.nodeid, self.nodeid.partition("[")[0])

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name
