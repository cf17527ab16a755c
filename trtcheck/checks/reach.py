"""How far a bundle's failure reaches, as the `known` entry that covers it.

The engine is searched with an entry that covers the finding everywhere, which is then narrowed to what it has met.
"""

import glob
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trtcheck.cases.space import Dim, Sizes
from trtcheck.checks.known import entries_for, tensorrt_version
from trtcheck.checks.run import CheckRun
from trtcheck.checks.suite import Suite
from trtcheck.config.settings import Known
from trtcheck.core import Call, Case, ConfigError, Finding
from trtcheck.core.results import has_grown
from trtcheck.failures.tries import try_again
from trtcheck.session.known import dimensions, kind_of

_STEADY = 3  # A failure that shows so many times in a row is not intermittent.
_MOST_TRIES = 12
_MOST_PARTS = 8
_MARGIN = 1.5  # Other seeds give other errors.


def everywhere(check: str, finding: Finding, reason: str) -> Known:
    return Known(check, reason, finding.tensor or None, kind_of(finding), intermittent=True)


def measured(run: CheckRun, cases: Sequence[Case], first: int) -> list[Known]:
    """Narrows the entries from this place on. One is left out if an earlier entry covers the bundle's calls."""
    session = run.session
    session.known = dict(entries_for(run))
    keys = range(first, len(run.settings.known))
    tries: list[list[Call]] = []
    while len(tries) < _STEADY or not any(tries):
        if len(tries) == _MOST_TRIES:
            raise ConfigError(f"The failure did not show in {_MOST_TRIES} tries, so there is nothing to accept.")
        session.progress(f"trying the bundle's calls, try {len(tries) + 1}")
        tries.append([call for call in try_again(session, run.replay, cases) if call.verdict.known])
    calls = [call for calls in tries for call in calls]
    shown = [key for key in keys if any(key in call.verdict.known for call in calls)]
    suite = Suite(session, run.options)
    right = []
    for profile in run.description.profiles if shown else ():
        calls += suite.run(run.check, profile.index).known_calls
        passed = (call for call in session.history if call.status == "ok" and not call.verdict.known)
        right += [dimensions(session, call.case) for call in passed if call.category == "ordinary"]
    needs_history = run.check.searches and len(cases) > 1
    has_sizes = run.check.searches and not needs_history and not cases[0].median_of
    is_steady = all(tries) and not needs_history
    entries = []
    for key in shown:
        reach = _Reach(run, key, calls)
        telling = reach.along_one_dimension(right) if has_sizes else []
        parts = reach.parts(telling) if telling else []
        entries += [_Reach(run, key, part, telling).entry(True, is_steady) for part in parts]
        if not parts:
            entries.append(reach.entry(has_sizes, is_steady))
    return entries


def _ranges(points: Sequence[Sizes]) -> dict[str, tuple[int, int]]:
    return {name: (min(own), max(own)) for name in points[0] if (own := [sizes[name] for sizes in points])}


def _count_within(points: Sequence[Sizes], others: Iterable[Sizes]) -> int:
    ranges = _ranges(points)
    return sum(all(ranges[name][0] <= size <= ranges[name][1] for name, size in sizes.items()) for sizes in others)


def _lies_between(sizes: Sizes, others: Sequence[Sizes]) -> bool:
    steps = [[other[name] - size for name, size in sizes.items()] for other in others]
    return any(max(step) <= 0 for step in steps) and any(min(step) >= 0 for step in steps)


class _Reach:
    def __init__(self, run: CheckRun, key: int, calls: Iterable[Call], right: Sequence[Sizes] = ()) -> None:
        """The errors are held against that of the first call. The entry will take in none of the `right` sizes."""
        self._run, self._key, self._right = run, key, right
        met = [call for call in calls if key in call.verdict.known]
        extreme = [call for call in met if call.category == "extreme"]
        usual = [call for call in met if call.category != "extreme"]
        self._least = self._most = self._error(met[0])
        usual.sort(key=self._error)
        for call in (*usual, *reversed(usual)):  # The range grows upward, and then downward.
            self._is_alike(call)
        self._calls = list(filter(self._is_alike, usual))
        # Extreme values count only where nothing else shows it. A bundle does not tell which its own were.
        if all(call.case.category for call in self._calls):
            self._calls += extreme

    def along_one_dimension(self, right: Sequence[Sizes]) -> Sequence[Sizes]:
        """Leaves the other dimensions out of the right sizes, if one by itself tells them from the wrong ones."""
        wrong = [dimensions(self._run.session, call.case) for call in self._calls]
        for name in wrong[0]:
            if {sizes[name] for sizes in wrong}.isdisjoint(sizes[name] for sizes in right):
                return [{name: sizes[name]} for sizes in right]
        return right

    def parts(self, right: Sequence[Sizes]) -> list[list[Call]]:
        """Gives the calls in groups with no right size among them, if one range has such sizes and a few will do."""
        seen = [(dimensions(self._run.session, call.case), call) for call in self._calls]
        wrong = [sizes for sizes, _ in seen]
        covered = _count_within(wrong, right)
        # A failure at a size that has also been right does not go by the sizes.
        if not covered or any(sizes in right for sizes in wrong):
            return []
        groups: list[list[tuple[Sizes, Call]]] = []
        for entry in seen:
            fitting = (own for own in groups if not _count_within([sizes for sizes, _ in (*own, entry)], right))
            if group := next(fitting, None):
                group.append(entry)
            else:
                groups.append([entry])
        # One that starts at a product of sizes has no gap. Ranges along its edge would leave some of it out.
        has_gap = covered > 2 * len(wrong) or any(_lies_between(sizes, wrong) for sizes in right)
        if has_gap and len(groups) <= _MOST_PARTS:
            return [[call for _, call in group] for group in groups]
        self._run.note("No few ranges hold only the wrong sizes, so the entry covers right sizes too.")
        return []

    def entry(self, has_sizes: bool, is_steady: bool) -> Known:
        run = self._run
        wide = run.settings.known[self._key]
        categories = {call.category for call in self._calls if not call.case.category}
        values = next(iter(categories)) if categories in ({"extreme"}, {"sample"}) else None
        profiles = {call.case.profile for call in self._calls}
        sizes = self._sizes(profiles) if has_sizes else {}
        has_error = wide.kind == "value" and values != "extreme" and math.isfinite(self._most)
        version = tensorrt_version(run.description.environment)
        return replace(
            wide,
            kind=None if has_error else wide.kind,
            profile=min(profiles) if len(profiles) == 1 < len(run.description.profiles) else None,
            sizes=sizes,
            values=values,
            error=float(f"{_MARGIN * self._most:.2g}") if has_error else None,
            tensorrt=f"=={version}" if version else None,
            gpu=glob.escape(run.description.environment.get("gpu", "")) or None,
            # Each run tries the ends of `sizes`, but only with ordinary values.
            intermittent=not (is_steady and categories) or bool(values == "extreme" and sizes),
        )

    def _error(self, call: Call) -> float:
        return call.verdict.known[self._key]

    def _is_alike(self, call: Call) -> bool:
        """Takes in the call's error, unless that is several times more or less than all so far: another fault's."""
        if self._key not in call.verdict.known:
            return False
        error = self._error(call)
        if call.category == "extreme":
            return True
        if has_grown(self._most, error) or has_grown(error, self._least):
            return False
        self._least, self._most = min(self._least, error), max(self._most, error)
        return True

    def _sizes(self, profiles: Iterable[int]) -> dict[str, tuple[int, int]]:
        """Gives the range of each dimension that has sizes outside it."""
        session = self._run.session
        seen = [(dimensions(session, call.case), call) for call in self._calls]
        dims = [dim for profile in profiles for dim in session.space(profile).varying]
        names = list(dict.fromkeys(dim.name for dim in dims))
        for name in names:
            for pick in (min, max):
                _, call = pick(seen, key=lambda entry: entry[0][name])
                own = session.space(call.case.profile).dims
                points = [sizes for sizes, _ in seen]
                # A fault that goes by a product of sizes reaches farthest where the others are large.
                for other in names:
                    call = call if other == name else self._farthest(call, own[other], True, points)
                call = self._farthest(call, own[name], pick is max, points)
                seen.append((dimensions(session, call.case), call))
        ranges = _ranges([sizes for sizes, _ in seen])
        return {
            dim.name: ranges[dim.name] for dim in dims if ranges[dim.name][0] > dim.min or ranges[dim.name][1] < dim.max
        }

    def _farthest(self, call: Call, dim: Dim, upward: bool, points: Sequence[Sizes]) -> Call:
        """Moves a wrong call along one dimension for as long as it stays wrong: to the end, or else by bisection.

        It stops where a range around it and the other wrong `points` would take in a right size.
        """
        run = self._run
        space = run.session.space(call.case.profile)
        sizes = dimensions(run.session, call.case)
        case = space.case(sizes, run.seed) if call.case.sample else call.case
        wrong, right = dim.index(sizes[dim.name]), dim.count if upward else -1
        nth = dim.count - 1 if upward else 0
        while nth not in (wrong, right):
            run.session.progress(f"finding where the failure ends, at {dim.name} {dim.nth(nth)}")
            moved = space.fit(sizes | {dim.name: dim.nth(nth)}, {dim.name})
            is_near = not _count_within([*points, space.resolve(moved)], self._right)
            if is_near and self._is_alike(tried := run.session.call(case.resized(moved), run.check.assess)):
                call, wrong = tried, nth
            else:
                right = nth
            nth = (wrong + right) // 2
        return call
