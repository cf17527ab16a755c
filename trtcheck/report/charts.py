"""The numbers behind the page's drawings, as shares of their width and height."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtcheck.core import Result, Score
from trtcheck.report import slowdown
from trtcheck.report.history import LEAST, Run, Subject

_MOST_POINTS, _MOST_BARS = 120, 12
_RANKS = {"ok": 0, "failed": 2}


Point = tuple[float, float]


@dataclass
class Scatter:
    across: str
    across_bounds: tuple[int, int]
    up: str
    up_bounds: tuple[int, int]
    points: dict[Point, str]
    """Each has its status. Failures come last, so that they are drawn on top."""


def coverage(results: Sequence[Result]) -> Iterator[Scatter]:
    """Gives the shapes that were tried, for each pair of dimensions from the widest down."""
    dims = next((result.dims for result in results if result.dims), {})
    names = sorted(dims, key=lambda name: dims[name][0] - dims[name][1])[:4]
    trials = [trial for result in results for trial in result.trials]
    trials.sort(key=lambda trial: _RANKS.get(trial.status, 1))

    def share(name: str, sizes: dict[str, int]) -> float:
        low, high = dims.get(name, (0, 0))
        return round((sizes.get(name, low) - low) / (high - low), 3) if high > low else 0.5

    for across, up in itertools.zip_longest(names[::2], names[1::2], fillvalue=""):
        points: dict[Point, str] = {}
        for trial in trials:
            place = share(across, trial.sizes), share(up, trial.sizes)
            if trial.status == "failed":
                points.pop(place, None)
                points[place] = "failed"
            elif len(points) < _MOST_POINTS:
                points.setdefault(place, "ok" if trial.status == "ok" else "other")
        yield Scatter(across, dims[across], up, dims.get(up, (0, 0)), points)


@dataclass
class Curve:
    """It is drawn on a log scale between two powers of ten."""

    lowest: float
    highest: float
    lines: list[list[Point]]


def curve(steps: Sequence[int], *series: Sequence[float]) -> Curve:
    values = [value for value in itertools.chain(*series) if 0 < value < math.inf] or [1.0]
    top = math.floor(math.log10(max(values))) + 1
    bottom = max(math.floor(math.log10(min(values))), top - 5)

    def point(step: int, value: float) -> Point:
        height = (math.log10(value) - bottom) / (top - bottom) if value > 0 else 0
        return round(step / steps[-1], 3), round(min(max(height, 0), 1), 3)

    return Curve(10.0**bottom, 10.0**top, [list(map(point, steps, own)) for own in series])


def scores(results: Iterable[Result]) -> list[tuple[Result, str, Score, float]]:
    """Gives each check's outputs with the share of their tolerance that they used, the largest first."""
    rows = []
    for result in results:
        for name, score in result.worst.items():
            # `Score.used` is 0 where nothing is allowed, whatever the error.
            used = math.inf if score.error and not score.allowed else score.used
            rows.append((result, name, score, used))
    return sorted(rows, key=lambda row: -row[3])


Bar = tuple[slowdown.Part, int, int, bool]
"""A part comes with its old and new time in percent of the longest, and whether it is a cause of the slowdown."""


def bars(parts: Sequence[slowdown.Part]) -> list[Bar]:
    """Those that have added most come first."""
    ranked = sorted(parts, key=lambda part: -part.growth)[:_MOST_BARS]
    causes = slowdown.slower(parts)
    longest = max((max(part.old, part.new) for part in ranked), default=0) or 1.0
    return [(part, round(100 * part.old / longest), round(100 * part.new / longest), part in causes) for part in ranked]


def slowest_corner(result: Result) -> tuple[str, list[Bar]]:
    """Gives the corner that slowed most, and its bars, if `timing` was slower than its baseline."""
    speed = result.speed
    if not speed.baseline_layers:
        return "", []
    pairs = itertools.product(speed.baselines, speed.timings)
    corner = slowdown.worst_corner((old, new) for old, new in pairs if old.key == new.key)
    return corner, bars(slowdown.parts(speed.baseline_layers, speed.layers, corner))


def over_time(subject: Subject, figure: str) -> tuple[float, float, dict[tuple[str, str], list[tuple[Run, float]]]]:
    """Gives the ends of a log scale, and each line's runs on it. Noise does not fill the height."""
    lines = {line: [run for run in runs if figure in run.figures] for line, runs in subject.lines.items()}
    values = [run.figures[figure] for runs in lines.values() for run in runs] or [1.0]
    low, high = min(values) / (1 + 2 * LEAST[figure]), max(values) * (1 + 2 * LEAST[figure])
    heights = {line: [(run, math.log(run.figures[figure] / low, high / low)) for run in lines[line]] for line in lines}
    return low, high, {line: points for line, points in heights.items() if points}


def gauge(used: float) -> float:
    """Gives the place on a log scale from a thousandth of the tolerance to a thousand times it."""
    return round(min(max(0.5 + math.log10(used) / 6, 0.01), 1.0), 3) if used > 0 else 0.01
