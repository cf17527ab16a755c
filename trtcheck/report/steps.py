"""Where a series of figures steps, and how far it creeps in between.

Steps are found by moving sums (MOSUM) at two scales: the level of the runs just before each run is held against that of
the runs from there on. The levels are medians, so that a bad night is no step. All of it is on a log scale.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

_SHORT, _LONG = 9, 35
_FEWEST = 3  # With fewer runs on one side, a step could be a bad night or two.
_SURE = 5.2  # It counts standard errors, and was chosen with benchmarks/history.py.
_BLOCK = 4


@dataclass(frozen=True)
class Change:
    first: int
    """This run is the first after a step, or the one from which a creep is measured."""
    old: float
    new: float
    is_creep: bool = False


def changes(values: Sequence[float], least: float) -> list[Change]:
    """Gives the steps of at least this share, and each creep between them of at least twice as much."""
    logs = [math.log(value) for value in values]
    if len(logs) < 2 * _FEWEST:
        return []
    noise = _noise(logs)
    cuts = [0, len(logs)]

    def sides(place: int, window: int) -> tuple[list[float], list[float]]:
        start, end = cuts[bisect.bisect_left(cuts, place) - 1], cuts[bisect.bisect(cuts, place)]
        return logs[max(place - window, start) : place], logs[place : min(place + window, end)]

    def certainty(before: list[float], after: list[float], least: float) -> float:
        if min(len(before), len(after)) < _FEWEST:
            return 0
        # The median of a few runs is that of two bad nights, so each of them has to show the jump.
        levels = (side if len(side) < _FEWEST + 2 else [median(side)] for side in (before, after))
        jumps = [new - old for old, new in itertools.product(*levels)]
        jump = max(min(jumps), -max(jumps))
        return jump / noise / math.sqrt(1 / len(before) + 1 / len(after)) if jump >= math.log1p(least) else 0

    while True:
        tries = itertools.product(set(range(len(logs))) - set(cuts), (_SHORT, _LONG))
        sure, place, window = max((certainty(*sides(*where), least), *where) for where in tries)
        if sure < _SURE:
            break
        before, after = sides(place, window)
        bisect.insort(cuts, place - len(before) + _best_cut(before + after, median(before), median(after)))

    firsts = [place for place in cuts[1:-1] if _is_abrupt(*sides(place, _LONG))]
    found = [Change(place, *_levels(*sides(place, _LONG))) for place in firsts]
    for start, end in itertools.pairwise([0, *firsts, len(logs)]):
        window = min(_LONG, (end - start) // 4)
        ends = logs[start : start + window], logs[end - window : end]
        if certainty(*ends, 2 * least) >= _SURE:
            found.append(Change(start, *_levels(*ends), is_creep=True))
    return sorted(found, key=lambda change: change.first)


def _is_abrupt(before: Sequence[float], after: Sequence[float]) -> bool:
    """A steep creep is cut too, but a slope through its two levels fits it better than they do."""
    old, new = median(before), median(after)
    slope = 2 * (new - old) / (len(before) + len(after))
    off_the_slope = (
        value - old - slope * (place - (len(before) - 1) / 2) for place, value in enumerate([*before, *after])
    )
    off_the_levels = (*(value - old for value in before), *(value - new for value in after))
    return sum(map(abs, off_the_levels)) < sum(map(abs, off_the_slope))


def _levels(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    return math.exp(median(before)), math.exp(median(after))


def _noise(logs: Sequence[float]) -> float:
    """Gives a standard deviation that steps do not disturb. Blocks of runs show the part that lasts over a night."""
    size = _BLOCK if len(logs) >= 12 * _BLOCK else 1
    levels = [median(logs[start : start + size]) for start in range(len(logs) - size + 1)]
    gaps = [abs(after - before) for before, after in zip(levels, levels[size:], strict=False)]
    return 1.05 * median(gaps) * math.sqrt(size) + 1e-9


def _best_cut(logs: Sequence[float], old: float, new: float) -> int:
    """Gives the place at which the runs fit the two levels best. One bad night counts as little more than any."""
    middle = statistics.fmean((old, new))
    costs = list(itertools.accumulate(max(-1, min((middle - value) / (old - new), 1)) for value in logs[:-1]))
    return costs.index(min(costs)) + 1
