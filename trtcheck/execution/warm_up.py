"""Running an engine until its time is steady."""

import statistics
import time

from trtcheck.core import Stopwatch

_STEADY = 0.02
_MOST_WARM_UP_MS = 3000.0


def warm_up(watch: Stopwatch, least_ms: float) -> tuple[bool, float]:
    """Whether three batches in a row came to agree, and the time of a call."""
    medians: list[float] = []
    spent, start = 0.0, time.monotonic()
    while True:
        samples = watch.batch()
        medians.append(statistics.median(samples))
        # A tiny engine spends little of its own time, so the wall clock counts too.
        spent = max(spent + sum(samples), (time.monotonic() - start) * 1e3)
        last = medians[-3:]
        steady = len(last) == 3 and max(last) - min(last) <= max(_STEADY * min(last), 0.001)
        if (steady and spent >= least_ms) or (
            len(last) == 3 and spent >= max(least_ms, _MOST_WARM_UP_MS / (10 if watch.method == "blocking" else 1))
        ):
            return steady, medians[-1]
