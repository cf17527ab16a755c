"""How often `trtcheck history` finds a step, a creep, and one that is not there, in simulated nightly timings.

    python -m benchmarks.history [--series 1000]
    python -m benchmarks.history --year DIR

A series has 365 nights. Its noise carries 30% of one night over to the next, and one night in 50 is 3 to 20% slower.
`--year` times the command, and the page in Chromium, on 365 copies of a real report that has been widened to 50 engines.
"""

import argparse
import json
import os
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import onnx

from benchmarks.running import DOUBLE, run_pytest, timed
from tests import models
from tests.plans import double_plan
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


def year(folder):
    (engines := folder / "engines").mkdir(parents=True)
    (folder / "reports").mkdir()
    (engines / "m.engine").write_bytes(double_plan(models.dense(), [models.ROWS]))
    onnx.save(models.dense(), engines / "m.onnx")
    results = run_pytest(folder, engines, "--trt-update-timings", PYTHONPATH=DOUBLE)
    report = json.loads((folder / "report/report.json").read_text())
    rng = np.random.default_rng(0)
    times = [nights(rng, 0.005) * np.where(np.arange(365) > 7 * engine, 1.03, 1) for engine in range(50)]
    for day in range(365):
        report["started"] = f"{date(2026, 1, 1) + timedelta(day)}T02:17:00+00:00"
        report["results"] = [
            {**result, "engine": f"m{engine}", "timings": [{**old, "median": own[day]} for old in result["timings"]]}
            for engine, own in enumerate(times)
            for result in results
        ]
        (folder / f"reports/{day}.json").write_text(json.dumps(report, indent=1))
    seconds, _ = timed([sys.executable, "-m", "trtcheck", "history", "reports", "--html", "history.html"], folder)
    sizes = (
        sum(path.stat().st_size for path in (folder / "reports").iterdir()),
        (folder / "history.html").stat().st_size,
    )
    browser = ["chromium", "--headless", "--disable-background-networking", *["--no-sandbox"] * (os.geteuid() == 0)]
    opening, _ = timed([*browser, "--screenshot=page.png", (folder / "history.html").as_uri()], folder)
    print(
        f"{sizes[0] / 1e6:.0f} MB read in {seconds:.1f} s; a page of {sizes[1] / 1e6:.1f} MB opens in {opening:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--year", type=lambda text: Path(text).absolute(), metavar="DIR")
    args = parser.parse_args()
    if args.year:
        return year(args.year)
    print("| Noise | 3% steps placed within one run | Flat series with a change | 8% creeps found |\n|---|---|---|---|")
    for noise in (0.003, 0.005, 0.0075, 0.01):
        print(f"| {noise:.2%} |", " | ".join(f"{rate:.1%}" for rate in rates(noise, args.series)), "|", flush=True)


if __name__ == "__main__":
    main()
