"""The numbers behind the page's drawings, as shares of their width and height."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from trtcheck.core import Result

_MOST_POINTS = 120
_RANKS = {"ok": 0, "failed": 2}


@dataclass(frozen=True)
class Coverage:
    across: str
    across_bounds: tuple[int, int]
    up: str
    up_bounds: tuple[int, int]
    points: list[tuple[float, float, str]]


def coverage(results: Iterable[Result]) -> list[Coverage]:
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
        charts.append(Coverage(across, dims[across], up, dims.get(up, (0, 0)), points))
    return charts


def gauge(used: float) -> float:
    """A log scale from a thousandth of the tolerance to a thousand times it, with the tolerance at one half."""
    return round(min(max(0.5 + math.log10(used) / 6, 0.01), 1.0), 3) if used > 0 else 0.01
