"""A metric's mean over the samples, with its confidence interval."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.96  # For 95%.
_WORST = 5
# A change between runs matters if it takes this share of the room that there was above the threshold.
_NOTABLE = 0.1


@dataclass(frozen=True)
class Figure:
    metric: str
    value: float
    low: float
    high: float
    least: float
    """That passes."""
    count: int
    worst: tuple[tuple[str, float], ...] = ()
    """Samples, with their own figures."""

    def __str__(self) -> str:
        interval = f"{self.low:.5g} to {self.high:.5g}, " if self.count > 1 else ""
        return f"{self.metric} {self.value:.5g} ({interval}over {self.count}), at least {self.least:g}"

    @property
    def is_doubtful(self) -> bool:
        """It may reach `least` only by chance."""
        return self.low < self.least or self.count < 2

    def has_fallen_from(self, old: "Figure") -> bool:
        """By more than chance, and by enough to matter."""
        is_sure = self.value < old.low and self.high < old.value
        return is_sure and old.value - self.value > _NOTABLE * abs(old.value - old.least)


class RunningMean:
    """It keeps no values, so any number of them takes the same memory."""

    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count, step = self.count + 1, value - self.mean
        self.mean += step / self.count
        self._squares += step * (value - self.mean)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self._squares / max(self.count - 1, 1) / self.count)


class RunningFigure:
    def __init__(self, metric: str, least: float, *, may_be_a_share: bool) -> None:
        self._metric, self._least, self._is_share = metric, least, may_be_a_share
        self.values = RunningMean()
        self._worst: list[tuple[float, str]] = []

    def add(self, sample: str, values: Sequence[float]) -> None:
        for value in values:
            self.values.add(value)
            self._is_share &= value in (0, 1)
        if values:
            bisect.insort(self._worst, (sum(values) / len(values), sample))
            del self._worst[_WORST:]

    def figure(self) -> Figure:
        """Wilson's interval for hits and misses, and otherwise the normal one."""
        count, mean = self.values.count, round(self.values.mean, 12)
        if self._is_share:
            centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
            reach = _Z * math.sqrt(max(mean * (1 - mean), 0) * count + _Z**2 / 4) / (count + _Z**2)
        else:
            centre, reach = mean, _Z * self.values.standard_error
        worst = tuple((sample, value) for value, sample in self._worst if value < max(mean, self._least))
        return Figure(
            self._metric, mean, round(centre - reach, 12), round(centre + reach, 12), self._least, count, worst
        )
