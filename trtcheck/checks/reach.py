"""How far a bundle's failure reaches, as the `known` entry that covers it."""

import glob
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtcheck.cases.space import Dim
from trtcheck.checks.known import tensorrt_version
from trtcheck.checks.run import BaseCheck, CheckRun, Options
from trtcheck.checks.suite import Suite
from trtcheck.config.settings import Known
from trtcheck.core import Call, Case, ConfigError, Finding, nearby
from trtcheck.core.results import has_grown
from trtcheck.failures.replaying import cases_of
from trtcheck.failures.tries import try_again
from trtcheck.session.known import dimensions, kind_of
from trtcheck.session.session import Session
from trtcheck.store.bundles import Bundle

_STEADY = 3  # A failure that shows so many times in a row is not intermittent.
_MOST_TRIES = 12
_MARGIN = 1.5  # Other seeds give other errors.


def net_for(bundle: Bundle, finding: Finding, reason: str) -> Known:
    """Gives an entry that covers the finding wherever it shows. The engine is searched with that as its last one."""
    return Known(bundle.check, reason, finding.tensor or None, kind_of(finding), intermittent=True)


class Reach:
    def __init__(self, session: Session, check: BaseCheck, options: Options, key: int) -> None:
        """`key` is the place of the entry from `net_for`."""
        self._session, self._check, self._options, self._key = session, check, options, key
        self._net = session.target.settings.known[key]
        self._calls: list[Call] = []

    def entry(self, folder: Path, bundle: Bundle) -> Known:
        session, check = self._session, self._check
        session.known = {self._key: self._net}
        cases = cases_of(session, folder, bundle)
        is_steady = self._reproduce(folder, cases)
        shrunk = self._calls[0]
        suite = Suite(session, self._options)
        for profile in session.description.profiles:
            self._keep(suite.run(check, profile.index).known_calls)
        calls = self._alike(shrunk)

        # A bundle's own calls do not tell what their values were.
        categories = {call.category for call in calls if not call.case.category}
        values = categories.pop() if len(categories) == 1 and "ordinary" not in categories else None
        profiles = {call.case.profile for call in calls}
        has_sizes = check.searches and len(cases) == 1 and not cases[0].median_of
        sizes = self._sizes(calls) if has_sizes else {}
        errors = [self._error(call) for call in self._alike(shrunk) if call.category != "extreme"]
        error = _MARGIN * max(errors) if self._net.kind == "value" and values != "extreme" else math.inf
        environment = session.description.environment
        return replace(
            self._net,
            kind=None if math.isfinite(error) else self._net.kind,
            profile=profiles.pop() if len(profiles) == 1 < len(session.description.profiles) else None,
            sizes=sizes,
            values=values,
            error=float(f"{error:.2g}") if math.isfinite(error) else None,
            tensorrt=f"=={tensorrt_version(environment)}" if "tensorrt" in environment else None,
            gpu=glob.escape(environment.get("gpu", "")) or None,
            intermittent=not is_steady
            or (check.searches and len(cases) > 1)
            or bool(values == "extreme" and sizes)
            or all(call.case.category for call in calls),
        )

    def _reproduce(self, folder: Path, cases: Sequence[Case]) -> bool:
        """Tells whether it shows on every try."""
        session = self._session
        run = CheckRun(session, self._check, cases[-1].profile, self._options)
        for tries in range(1, _MOST_TRIES + 1):
            session.progress(f"trying the bundle's calls, try {tries}")
            self._keep(try_again(session, run.replay, cases)[-len(cases) :], most=1)
            if self._calls and tries >= _STEADY:
                return len(self._calls) == tries
        raise ConfigError(f"{nearby(folder)}: its failure did not show in {tries} tries. There is nothing to accept.")

    def _keep(self, calls: Sequence[Call], most: int | None = None) -> bool:
        found = [call for call in calls if self._key in call.verdict.known][:most]
        self._calls += found
        return bool(found)

    def _error(self, call: Call) -> float:
        return call.verdict.known[self._key]

    def _alike(self, shrunk: Call) -> list[Call]:
        """An error that is several times the next smaller one is another fault's."""
        limit = self._error(shrunk)
        for error in sorted(self._error(call) for call in self._calls if call.category != "extreme"):
            if not has_grown(limit, error):
                limit = max(limit, error)
        usual = [call for call in self._calls if call.category != "extreme" and self._error(call) <= limit]
        # A fault that ordinary values show is measured on those.
        is_measured = any(not call.case.category for call in usual)
        return usual if is_measured else usual + [call for call in self._calls if call.category == "extreme"]

    def _sizes(self, calls: Sequence[Call]) -> dict[str, tuple[int, int]]:
        """Gives the range of each dimension that has sizes outside it. Its ends are found by bisection."""
        session = self._session
        seen = [(dimensions(session, call.case), call) for call in calls]
        dims = [dim for profile in {call.case.profile for call in calls} for dim in session.space(profile).varying]
        # The second round starts from what the first has found, as a fault that goes by a product of sizes needs.
        for name in 2 * list(dict.fromkeys(dim.name for dim in dims)):
            for pick in (min, max):
                _, call = pick(reversed(seen), key=lambda entry: entry[0][name])
                call = self._farthest(call, session.space(call.case.profile).dims[name], pick is max)
                seen.append((dimensions(session, call.case), call))
        ranges = {dim.name: [sizes[dim.name] for sizes, _ in seen] for dim in dims}
        narrowed = (dim.name for dim in dims if min(ranges[dim.name]) > dim.min or max(ranges[dim.name]) < dim.max)
        return {name: (min(ranges[name]), max(ranges[name])) for name in narrowed}

    def _farthest(self, call: Call, dim: Dim, upward: bool) -> Call:
        session = self._session
        space = session.space(call.case.profile)
        sizes = dimensions(session, call.case)
        case = space.case(sizes, self._options.seed) if call.case.sample else call.case
        wrong, right = dim.index(sizes[dim.name]), dim.count if upward else -1
        nth = dim.count - 1 if upward else 0
        while nth not in (wrong, right):
            session.progress(f"finding where the failure ends, at {dim.name} {dim.nth(nth)}")
            moved = space.fit(sizes | {dim.name: dim.nth(nth)}, {dim.name})
            tried = session.call(case.resized(moved), self._check.assess)
            error = tried.verdict.known.get(self._key)
            if error is not None and (tried.category == "extreme" or not has_grown(self._error(call), error)):
                call, wrong = tried, nth
                self._keep([call])
            else:
                right = nth
            nth = (wrong + right) // 2
        return call
