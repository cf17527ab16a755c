"""Trying a failure again, on warm and on cold contexts. A fault may need either.

A warm context shares the kernels that earlier ones compiled, right or wrong. So each warm try has a cache of its own,
which the same calls have filled just before. That makes tries independent, and the same in `replay` as in the run.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trtcheck.core import Call, Case, counted
from trtcheck.failures.failure import Failure, Replay
from trtcheck.session.session import Session

TRIES_WITH_HISTORY = 8  # A fault that depends on earlier calls has shown on about half of the contexts.
_TRIES = 5
_SECONDS = 15.0


def as_cold(cases: Iterable[Case], cold: bool = True) -> list[Case]:
    return [replace(case, cold=cold) for case in cases]


def has_failed(calls: Iterable[Call]) -> bool:
    return any(call.failed for call in calls)


def attempts(most: int, deadline: float) -> Iterator[int]:
    """Counts from 1 to `most`, while there is time. The first attempt is always made."""
    for attempt in range(1, most + 1):
        yield attempt
        if time.monotonic() >= deadline:
            break


def try_again(session: Session, replay: Replay, cases: Sequence[Case], tries: int = 1) -> list[Call]:
    """Gives the calls of the first try that fails, or else of the last."""
    for _ in range(tries):
        if session.description.has_cache and not cases[0].cold:
            session.empty_cache()
            replay(cases)
        if has_failed(calls := replay(cases)):
            break
    return calls


def cache_remark(session: Session, failure: Failure) -> str:
    """Says which kind of context a failure needs, by trying its calls on the other kind."""
    if not (session.description.has_cache and failure.replay):
        return ""
    was_cold = failure.calls[0].case.cold
    cases = as_cold((call.case for call in failure.calls), not was_cold)
    for tries in attempts(_TRIES, time.monotonic() + _SECONDS):  # noqa: B007
        if has_failed(try_again(session, failure.replay, cases)):
            return "It shows with and without a runtime cache."
    needed, other = ("no", "with a warm one") if was_cold else ("a warm", "without one")
    return f"It shows with {needed} runtime cache, and did not on {counted(tries, 'context')} {other}."
