"""From a failure at the end of a context's history to the least that still shows it.

Hypothesis's shrinker does not serve here: it cannot start from a corner case, gives up on a failure
that comes and goes, and has no limit on the contexts and worker restarts that it spends.
"""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trtcheck.cases.space import Dim
from trtcheck.core import Call, Case
from trtcheck.harness.run import CheckRun
from trtcheck.harness.sequence import CallSequence
from trtcheck.harness.warmth import as_cold, warm_up

SECONDS = 45.0
_TRIES, _REPEATS = 3, 5
# Enough for a failure that shows on two fresh contexts in five, as a known one does.
_PAIR_TRIES = 12


@dataclass(frozen=True)
class Failure:
    calls: tuple[Call, ...]
    reproduced: int = 0
    attempts: int = 0
    right_when_fresh: bool = False
    cut_short: bool = False


def investigate(run: CheckRun, calls: Sequence[Call]) -> Failure:
    return _Shrinker(run, calls).investigate()


class _Shrinker:
    def __init__(self, run: CheckRun, calls: Sequence[Call]) -> None:
        self._run, self._best = run, tuple(calls)
        self._deadline = time.monotonic() + SECONDS
        self._tried: set[tuple[Case, ...]] = set()
        self._tries = 1
        self._cut_short = False

    @property
    def _cases(self) -> list[Case]:
        return [call.case for call in self._best]

    def investigate(self) -> Failure:
        # Cold comes first wherever the failure was seen: it is how most people run, and needs the least to show.
        has_cache = self._run.description.has_cache
        if seen_again := self._comes_back(cold=has_cache) or (has_cache and self._comes_back(cold=False)):
            self._drop_calls()
            self._simplify()
        cases, self._deadline = self._cases, time.monotonic() + SECONDS / 2
        alone: list[bool] = []
        while len(cases) > 1 and len(alone) < _TRIES and (not alone or self._has_time):
            alone.append(self._sequence_for(cases[-1:]).call(cases[-1]).status == "ok")
        outcomes: list[bool] = []
        while len(outcomes) < (_PAIR_TRIES if seen_again and not any(outcomes) else _REPEATS):
            if outcomes and not self._has_time:
                break
            sequence = self._sequence_for(cases)
            outcomes.append(sequence.fails(cases))
            if outcomes[-1] and len(sequence.calls) == len(cases):
                self._best = tuple(sequence.calls)
        right_when_fresh = bool(alone) and all(alone) and any(outcomes)
        return Failure(self._best, sum(outcomes), len(outcomes), right_when_fresh, self._cut_short)

    def _comes_back(self, *, cold: bool) -> bool:
        whole, self._deadline = as_cold(self._cases, cold), time.monotonic() + SECONDS
        # Most faults need no history, and most of the rest only the first call or the one before.
        guesses = [(whole[-1:], _TRIES), ([whole[0], whole[-1]], _PAIR_TRIES), (whole[-2:], _TRIES), (whole, _TRIES)]
        if len(whole) == 1:
            guesses = [(whole, _PAIR_TRIES)]
        return any(self._fails(guess, tries, always=True) for guess, tries in guesses)

    def _sequence_for(self, cases: Sequence[Case]) -> CallSequence:
        warm_up(self._run, cases)
        return CallSequence(self._run, counted=False)

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _fails(self, cases: Sequence[Case], tries: int = 0, always: bool = False) -> bool:
        """Replay on a fresh context, and keep the sequence if it fails. `always` grants one try out of time."""
        if tuple(cases) in self._tried:
            return False
        self._tried.add(tuple(cases))
        for attempt in range(tries or self._tries):
            if not self._has_time and (attempt or not always):
                self._cut_short = True
                break
            self._run.progress("shrinking a failure")
            sequence = self._sequence_for(cases)
            if sequence.fails(cases):
                self._best = tuple(sequence.calls)
                self._tries = 2 if attempt else self._tries
                return True
        return False

    def _drop_calls(self) -> None:
        chunk = len(self._best) // 2
        while chunk:
            start = 0
            while start + chunk < len(self._best):
                cases = self._cases
                if not self._fails(cases[:start] + cases[start + chunk :]):
                    start += chunk
            chunk //= 2

    def _replace(self, index: int, case: Case) -> bool:
        cases = self._cases
        return index < len(cases) and case != cases[index] and self._fails([*cases[:index], case, *cases[index + 1 :]])

    def _simplify(self) -> None:
        for index in reversed(range(len(self._best))):
            if index >= len(self._best) or self._cases[index].sample:
                continue
            case = self._cases[index]
            space = self._run.space(case.profile)
            if not self._replace(index, dataclasses.replace(case, values=(), offset=0.0)):
                for choice in case.values if len(case.values) > 1 else ():
                    now = self._at(index)
                    self._replace(index, dataclasses.replace(now, values=tuple(v for v in now.values if v != choice)))
            if not self._replace(index, self._at(index).resized(space.corner("min"))):
                for dim in space.free:
                    self._lower(index, dim)

    def _at(self, index: int) -> Case:
        """A replay that fails early shortens the sequence."""
        return self._cases[min(index, len(self._best) - 1)]

    def _lower(self, index: int, dim: Dim) -> None:
        """The smallest few sizes first, since a fault may go by parity; then bisection."""

        def position() -> int:
            return dim.index(dict(self._at(index).sizes).get(dim.name, dim.min))

        def fails_at(nth: int) -> bool:
            case = self._at(index)
            sizes = {**dict(case.sizes), dim.name: dim.nth(nth)}
            return self._run.space(case.profile).admits(sizes) and self._replace(index, case.resized(sizes))

        if any(fails_at(nth) for nth in range(min(3, position()))):
            return
        good = 2
        while (bad := position()) - good > 1:
            middle = (good + bad) // 2
            if not fails_at(middle):
                good = middle
