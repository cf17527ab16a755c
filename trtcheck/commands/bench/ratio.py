"""The ratio of two engines' times, from rounds in which they took turns."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.99
FEWEST_ROUNDS = 8
"""That can give such an interval."""


@dataclass(frozen=True)
class Ratio:
    """The new time over the old."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Ratio":
        """The median, with the sign test's interval. It assumes no distribution, so a disturbed round does no harm."""
        ranked, count = sorted(ratios), len(ratios)
        outside = 0
        while 2 * sum(math.comb(count, below) for below in range(outside + 2)) <= (1 - CONFIDENCE) * 2**count:
            outside += 1
        return cls(statistics.median(ranked), ranked[outside], ranked[-1 - outside])

    def verdict(self, threshold: float) -> str:
        """The median tells on which side of the threshold it lies, and the interval must bear that out."""
        low, value, high = (
            math.log(max(ratio, 1e-9)) / math.log1p(threshold) for ratio in (self.low, self.value, self.high)
        )
        if value > 1 and low > 1 / 2:
            return "slower"
        if value < -1 and high < -1 / 2:
            return "faster"
        return "same" if abs(value) <= 1 and low >= -2 and high <= 2 else "unsure"
