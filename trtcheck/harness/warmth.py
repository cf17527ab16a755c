"""Warm and cold contexts. A warm one shares the kernels that earlier ones compiled, and a fault may need either.

A cache keeps a kernel, right or wrong, from any earlier call. So each warm try of a failure has a cache of its own,
which the same calls have filled just before. That makes tries independent, and the same in `replay` as in the run.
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

Replay = Callable[[Sequence[Case]], Iterable[Call]]
_TRIES, _SECONDS = 5, 15.0


def empty_cache(run: CheckRun) -> None:
    if run.description.has_cache:
        with contextlib.suppress(Crash):  # The next worker's is empty too.
            run.ask(Runner.empty_cache)


def as_cold(cases: Iterable[Case], cold: bool = True) -> list[Case]:
    return [dataclasses.replace(case, cold=cold) for case in cases]


def warm_up(run: CheckRun, cases: Sequence[Case], replay: Replay | None = None) -> None:
    """Before a try of these cases. By default they are replayed as the check would."""
    if run.description.has_cache and not cases[0].cold:
        empty_cache(run)
        list(replay(cases) if replay else run.check.replay(run, cases))


def remark(run: CheckRun, calls: Sequence[Call], replay: Replay) -> str:
    """Which of the two a failure needs, by trying its calls on the other."""
    if not run.description.has_cache:
        return ""
    was_cold, deadline, tries = calls[0].case.cold, time.monotonic() + _SECONDS, 0
    cases = as_cold((call.case for call in calls), not was_cold)
    while not tries or (tries < _TRIES and time.monotonic() < deadline):
        tries += 1
        warm_up(run, cases, replay)
        if any(call.failed for call in replay(cases)):
            return "It shows with and without a runtime cache."
    needed, other = ("no", "with a warm one") if was_cold else ("a warm", "without one")
    return f"It shows with {needed} runtime cache, and did not on {counted(tries, 'context')} {other}."
