"""How often `trtcheck history` finds a step, a creep, and one that is not there, in simulated nightly timings.

python -m benchmarks.steps [--series 1000]

A series has 365 nights. Its noise carries 30% of one night over to the next, and one night in 50 is 3 to 20% slower.
"""

import argparse

import numpy as np

from trtcheck.report.history import LEAST
from trtcheck.report.steps import changes


def nights(rng, noise, count=365):
    shocks = rng.normal(0, noise * np.sqrt(1 - 0.3**2), count)
    wander = np.convolve(shocks, 0.3 ** np.arange(8))[:count]
    return 2.0 * (1 + wander + (rng.random(count) < 0.02) * rng.uniform(0.03, 0.2, count))


def rates(noise, series, seed=0):
    """The shares of 3% steps placed within a run, of flat series with any change, and of 8% creeps found as such."""
    rng = np.random.default_rng(seed)
    placed = alarms = creeps = 0
    for _ in range(series):
        first = rng.integers(10, 355)
        stepped = changes(nights(rng, noise) * np.where(np.arange(365) >= first, 1.03, 1), LEAST["latency"])
        placed += any(abs(change.first - first) <= 1 and not change.is_creep for change in stepped)
        alarms += bool(changes(nights(rng, noise), LEAST["latency"]))
        creeps += any(
            change.is_creep for change in changes(nights(rng, noise) * np.linspace(1, 1.08, 365), LEAST["latency"])
        )
    return placed / series, alarms / series, creeps / series


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--series", type=int, default=1000)
    args = parser.parse_args()
    print("| Noise | 3% steps placed within one run | Flat series with a change | 8% creeps found |\n|---|---|---|---|")
    for noise in (0.003, 0.005, 0.0075, 0.01):
        print(f"| {noise:.2%} |", " | ".join(f"{rate:.1%}" for rate in rates(noise, args.series)), "|", flush=True)


if __name__ == "__main__":
    main()
