"""The numbers behind the page's drawings, as shares of their width and height."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trtcheck.core import Drift, Result, Score
from trtcheck.report import slowdown

_MOST_POINTS, _MOST_BARS = 120, 12
_RANKS = {"ok": 0, "failed": 2}


@dataclass(frozen=True)
class Scatter:
    across: str
    across_bounds: tuple[int, int]
    up: str
    up_bounds: tuple[int, int]
    points: list[tuple[float, float, str]]


def coverage(results: Iterable[Result]) -> list[Scatter]:
    """The shapes that were tried, for each pair of dimensions from the widest down."""
    results = list(results)
    dims = next((result.dims for result in results if result.dims), {})
    names = sorted(dims, key=lambda name: dims[name][0] - dims[name][1])[:4]

    def share(name: str, sizes: dict[str, int]) -> float:
        low, high = dims.get(name, (0, 0))
        return round((sizes.get(name, low) - low) / (high - low), 3) if high > low else 0.5

    charts = []
    for across, up in zip(names[::2], [*names[1::2], ""], strict=False):
        places: dict[tuple[float, float], str] = {}
        for trial in sorted(
            (trial for result in results for trial in result.trials), key=lambda trial: _RANKS.get(trial.status, 1)
        ):
            place = share(across, trial.sizes), share(up, trial.sizes)
            if trial.status == "failed" or (place not in places and len(places) < _MOST_POINTS):
                places[place] = trial.status if trial.status in _RANKS else "other"
        points = sorted(
            ((*place, status) for place, status in places.items()), key=lambda point: _RANKS.get(point[2], 1)
        )
        charts.append(Scatter(across, dims[across], up, dims.get(up, (0, 0)), points))
    return charts


@dataclass(frozen=True)
class Curve:
    """On a log scale between two powers of ten."""

    lowest: float
    highest: float
    errors: list[tuple[float, float]]
    allowed: list[tuple[float, float]]
    first_out: int | None
    """The index of the first point that is out of tolerance."""


def curve(drifts: Sequence[Drift]) -> Curve:
    values = [value for drift in drifts for value in (drift.error, drift.allowed) if 0 < value < math.inf] or [1.0]
    top = math.floor(math.log10(max(values))) + 1
    bottom = max(math.floor(math.log10(min(values))), top - 6)

    def point(step: int, value: float) -> tuple[float, float]:
        height = (math.log10(value) - bottom) / (top - bottom) if value > 0 else 0
        return round(step / drifts[-1].step, 3), round(min(max(height, 0), 1), 3)

    errors, allowed = ([point(drift.step, getattr(drift, side)) for drift in drifts] for side in ("error", "allowed"))
    first_out = next((index for index, drift in enumerate(drifts) if drift.error > drift.allowed), None)
    return Curve(lowest=10.0**bottom, highest=10.0**top, errors=errors, allowed=allowed, first_out=first_out)


def scores(results: Iterable[Result]) -> list[tuple[Result, str, Score, float]]:
    """Each check's outputs with the share of their tolerance that they used, the largest first."""

    def used(score: Score) -> float:
        # `Score.used` is 0 where nothing is allowed, whatever the error.
        return math.inf if score.error and not score.allowed else score.used

    rows = [(result, name, score, used(score)) for result in results for name, score in result.worst.items()]
    return sorted(rows, key=lambda row: -row[3])


Bar = tuple[slowdown.Part, int, int, bool]
"""With its old and new time in percent of the longest, and whether it is among the causes of a slowdown."""


def bars(parts: Sequence[slowdown.Part]) -> list[Bar]:
    """Those that have added most come first."""
    ranked, causes = sorted(parts, key=lambda part: -part.growth)[:_MOST_BARS], slowdown.slower(parts)
    longest = max((max(part.old, part.new) for part in ranked), default=0) or 1.0
    return [(part, round(100 * part.old / longest), round(100 * part.new / longest), part in causes) for part in ranked]


def slowest_corner(result: Result) -> tuple[str, list[Bar]]:
    """Of a `timing` that was slower than its baseline: the corner that slowed most, and its bars."""
    if not result.speed.baseline_layers:
        return "", []
    before = {timing.key: timing for timing in result.speed.baselines}
    corner = slowdown.worst_corner(
        (before[timing.key], timing) for timing in result.speed.timings if timing.key in before
    )
    return corner, bars(slowdown.parts(result.speed.baseline_layers, result.speed.layers, corner))


def gauge(used: float) -> float:
    """A log scale from a thousandth of the tolerance to a thousand times it, with the tolerance at one half."""
    return round(min(max(0.5 + math.log10(used) / 6, 0.01), 1.0), 3) if used > 0 else 0.01
