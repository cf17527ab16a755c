"""Warm and cold contexts. A warm one shares the kernels that earlier ones compiled, and a fault may need either.

A cache can hold a wrong kernel from any earlier call. So what is said of a failure holds for a cache that starts empty,
as in `replay`, and that only the failure's own calls fill.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence

from trtcheck.core import Call, Case
from trtcheck.core.text import counted
from trtcheck.execution.runner import Runner
from trtcheck.harness.run import CheckRun
from trtcheck.worker.client import Crash

_TRIES, _SECONDS = 5, 15.0


def empty_cache(run: CheckRun) -> None:
    if run.description.has_cache:
        with contextlib.suppress(Crash):  # The next worker's is empty too.
            run.ask(Runner.empty_cache)


def as_cold(cases: Iterable[Case], cold: bool = True) -> list[Case]:
    return [dataclasses.replace(case, cold=cold) for case in cases]


def remark(run: CheckRun, calls: Sequence[Call], replay: Callable[[Sequence[Case]], Iterable[Call]]) -> str:
    """Which of the two a failure needs, by trying its calls on the other."""
    if not run.description.has_cache:
        return ""
    was_cold, deadline, tries = calls[0].case.cold, time.monotonic() + _SECONDS, 0
    cases = as_cold((call.case for call in calls), not was_cold)
    if was_cold:
        empty_cache(run)
        list(replay(cases))
    while not tries or (tries < _TRIES and time.monotonic() < deadline):
        tries += 1
        if any(call.failed for call in replay(cases)):
            return "It shows with and without a runtime cache."
    needed, other = ("no", "with a warm one") if was_cold else ("a warm", "without one")
    return f"It shows with {needed} runtime cache, and did not on {counted(tries, 'context')} {other}."
