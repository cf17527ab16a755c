"""Warm and cold contexts. A warm one shares the kernels that earlier ones compiled, and a fault may need either."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence

from trtcheck.core import Call, Case
from trtcheck.core.text import counted
from trtcheck.harness.run import CheckRun

_TRIES, _SECONDS = 5, 15.0


def as_cold(cases: Iterable[Case], cold: bool = True) -> list[Case]:
    return [dataclasses.replace(case, cold=cold) for case in cases]


def remark(run: CheckRun, calls: Sequence[Call], replay: Callable[[Sequence[Case]], Iterable[Call]]) -> str:
    """Which of the two a failure needs, by trying its calls on the other."""
    if not run.description.has_cache:
        return ""
    was_cold, deadline, tries = calls[0].case.cold, time.monotonic() + _SECONDS, 0
    while tries < _TRIES and time.monotonic() < deadline:
        tries += 1
        if any(call.failed for call in replay(as_cold((call.case for call in calls), not was_cold))):
            return "It shows with and without a runtime cache."
    needed, other = ("no", "with a warm one") if was_cold else ("a warm", "without one")
    return f"It shows with {needed} runtime cache, and did not on {counted(tries, 'context')} {other}."
