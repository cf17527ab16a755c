"""From a failure at the end of a context's history to the least that still shows it.

Hypothesis's shrinker does not serve here: it cannot start from a corner case, gives up on a failure
that comes and goes, and has no limit on the contexts and worker restarts that it spends.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from trtcheck.cases.space import Dim
from trtcheck.cases.values import OTHER_RANGE, extreme_inputs
from trtcheck.core import Call, Case, counted
from trtcheck.failures.failure import SHOWN_CALLS, Failure, Replay
from trtcheck.failures.tries import as_cold, attempts, has_failed, try_again
from trtcheck.session.session import ReferenceCrash, Session

SECONDS = 45.0
_TRIES = 3
_REPEATS = 5
# Enough for a failure that shows on two fresh contexts in five, as a known one does.
_PAIR_TRIES = 12


def shrunk(session: Session, failure: Failure) -> Failure:
    assert failure.replay
    try:
        return _Shrinker(session, failure.calls, failure.replay).shrink()
    except ReferenceCrash as crash:
        return Failure(failure.calls, remarks=[f"It was not shrunk, since {crash.summary}"])


def _circumstance(calls: Sequence[Call]) -> str:
    if len({call.case.profile for call in calls}) > 1:
        return "after a change of profile"
    shapes = {tuple(call.shapes.items()) if call.case.sample else call.case.sizes for call in calls}
    return "after a change of shape" if len(shapes) > 1 else "after an earlier call"


class _Shrinker:
    def __init__(self, session: Session, calls: Sequence[Call], replay: Replay) -> None:
        self._session = session
        self._best = list(calls)
        self._replay = replay
        self._deadline = time.monotonic() + SECONDS
        self._tried: set[tuple[Case, ...]] = set()
        self._tries = 1
        self._cut_short = False

    @property
    def _cases(self) -> list[Case]:
        return [call.case for call in self._best]

    def shrink(self) -> Failure:
        # Cold comes first wherever the failure was seen: it is how most people run, and needs the least to show.
        has_cache = self._session.description.has_cache
        seen_again = self._comes_back(cold=has_cache) or (has_cache and self._comes_back(cold=False))
        if seen_again:
            self._drop_calls()
            for index in reversed(range(len(self._best))):
                self._simplify(index)
        failure = self._confirmed(_PAIR_TRIES if seen_again else _REPEATS)
        if self._cut_short:
            failure.remarks = [*failure.remarks, "Shrinking ran out of time."]
        return failure

    def _confirmed(self, most_tries: int) -> Failure:
        """Finds how often the calls fail, and whether the last one needs those before it."""
        cases = self._cases
        deadline = time.monotonic() + SECONDS / 2
        alone = []
        if len(cases) > 1:
            alone = [[call.status for call in self._try(cases[-1:])] == ["ok"] for _ in attempts(_TRIES, deadline)]
        failures = 0
        for tries in attempts(most_tries, deadline):
            calls = self._try(cases)
            if has_failed(calls):
                failures += 1
                if len(calls) == len(cases):
                    self._best = calls
            if failures and tries >= _REPEATS:
                break

        calls = self._best
        if not failures:
            return self._lost(tries)
        how_often = f"Reproduced {counted(failures, 'time')} in {tries}."
        if alone and all(alone):
            remarks = [f"Call {len(calls)} is right on a fresh context.", how_often]
            return Failure(calls, _circumstance(calls), remarks, replay=self._replay)
        return Failure(calls, remarks=[how_often], hints=self._hints() if len(calls) == 1 else (), replay=self._replay)

    def _lost(self, tries: int) -> Failure:
        calls = self._best
        remarks = [f"It comes and goes: seen, then not reproduced in {tries} replays."]
        if self._session.description.has_cache and not calls[0].case.cold:
            remarks.append("It was seen on a runtime cache that earlier contexts had filled, which no replay has.")
        if len(calls) > SHOWN_CALLS:  # The whole history could fill a disk, and has not brought it back.
            remarks.append(f"These are the first and the last of {len(calls)} calls.")
            calls = [calls[0], *calls[1 - SHOWN_CALLS :]]
        return Failure(calls, remarks=remarks)

    def _hints(self) -> list[str]:
        call = self._best[0]
        target = self._session.target
        # A case keeps its extreme values only if ordinary ones pass. Its other range may well be the usual one.
        if call.category != "extreme" or self._cut_short or OTHER_RANGE in dict(call.case.values).values():
            return []
        space = self._session.space(call.case.profile)
        names = extreme_inputs(space, call.case)
        where = target.where("inputs", *names) if len(names) == 1 else target.where("inputs")
        keys = "`true_is`" if all(space.feeds[name].kind == "mask" for name in names) else "`range` or `distributions`"
        return [
            f"It was seen only with extreme values in {', '.join(map(repr, names))}; ordinary ones pass at this shape. "
            f"If they cannot occur, set {keys} under {where}."
        ]

    def _comes_back(self, *, cold: bool) -> bool:
        whole = as_cold(self._cases, cold)
        self._deadline = time.monotonic() + SECONDS
        # Most faults need no history, and most of the rest only the first call or the one before.
        guesses = [(whole[-1:], _TRIES), ([whole[0], whole[-1]], _PAIR_TRIES), (whole[-2:], _TRIES), (whole, _TRIES)]
        if len(whole) == 1:
            guesses = [(whole, _PAIR_TRIES)]
        return any(self._fails(guess, tries, always=True) for guess, tries in guesses)

    def _try(self, cases: Sequence[Case]) -> list[Call]:
        self._session.progress(f"shrinking a failure, for up to {max(self._deadline - time.monotonic(), 0):.0f} s more")
        return [call for call in try_again(self._session, self._replay, cases) if call.reached_engine]

    def _fails(self, cases: Sequence[Case], tries: int = 0, always: bool = False) -> bool:
        """Replays on a fresh context, and keeps the sequence if it fails. `always` grants one try out of time."""
        if tuple(cases) in self._tried:
            return False
        self._tried.add(tuple(cases))
        for attempt in range(tries or self._tries):
            if time.monotonic() >= self._deadline and (attempt or not always):
                self._cut_short = True
                break
            calls = self._try(cases)
            if has_failed(calls):
                self._best = calls
                if attempt:  # It comes and goes, so one good try clears nothing.
                    self._tries = 2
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

    def _simplify(self, index: int) -> None:
        """Gives one call ordinary values, and then the smallest sizes that still fail."""
        case = self._at(index)
        if index >= len(self._best) or case.sample:
            return
        space = self._session.space(case.profile)
        if not self._replace(index, replace(case, values=(), offset=0.0)) and len(case.values) > 1:
            for choice in case.values:
                now = self._at(index)
                self._replace(index, replace(now, values=tuple(kept for kept in now.values if kept != choice)))
        if not self._replace(index, self._at(index).resized(space.corner("min"))):
            for dim in space.free:
                self._lower(index, dim)

    def _lower(self, index: int, dim: Dim) -> None:
        """Tries the smallest few sizes first, since a fault may go by parity, and then bisects."""

        def position() -> int:
            return dim.index(dict(self._at(index).sizes).get(dim.name, dim.min))

        def fails_at(nth: int) -> bool:
            case = self._at(index)
            sizes = dict(case.sizes) | {dim.name: dim.nth(nth)}
            return self._session.space(case.profile).admits(sizes) and self._replace(index, case.resized(sizes))

        if any(map(fails_at, range(min(3, position())))):
            return
        good = 2
        while position() - good > 1:
            middle = (good + position()) // 2
            if not fails_at(middle):
                good = middle

    def _replace(self, index: int, case: Case) -> bool:
        cases = self._cases
        return index < len(cases) and case != cases[index] and self._fails([*cases[:index], case, *cases[index + 1 :]])

    def _at(self, index: int) -> Case:
        """Gives the case at that place, or the last one, since a replay that fails early shortens the sequence."""
        return self._cases[min(index, len(self._best) - 1)]
