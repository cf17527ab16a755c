"""How often `bench OLD NEW` finds a slowdown of 2%, and one that is not there. Needs a GPU.

    python -m benchmarks.turns [--unchanged 100] [--slower 20] [--detector 10] [--jobs 6]

Each try has two new processes. Those of the next tries start while one is timed, as noisy neighbours.
"""

import argparse
import statistics
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing_alarms import build
from tests.plans import bounds, real_plan
from trtcheck.commands.bench.pair import Pair
from trtcheck.commands.bench.two import THRESHOLD, task_for
from trtcheck.commands.demo import models as demo
from trtcheck.config.settings import Target
from trtcheck.core import Case
from trtcheck.execution.turns import Contender
from trtcheck.harness.engine_worker import EngineWorker

LAYERS, ROWS = 49, 24576
_TIMING = threading.Lock()


def one_try(old, new, task):
    with Pair(old, new, old_python=None, timeout=60) as pair:
        pair.take(task)
        pair._both(Contender.renew)  # The first context compiles, which need not hold up the other tries.
        with _TIMING:
            return pair.measure(task, [False, True], warm_up_ms=50, threshold=THRESHOLD)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--unchanged", type=int, default=100)
    parser.add_argument("--slower", type=int, default=20)
    parser.add_argument("--detector", type=int, default=10, help="unchanged pairs with a data-dependent shape")
    parser.add_argument("--jobs", type=int, default=6)
    args = parser.parse_args()
    print("| New engine | Old ms | Ratio | Widest interval | Rounds | Tries |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        chain, same, slower = (build(count, ROWS, Path(folder)) for count, folder in ((LAYERS, first), (LAYERS, second), (LAYERS + 1, second)))  # fmt: skip
        detector = Target("detector", Path(first, "detector.engine"))
        detector.engine.write_bytes(real_plan(demo.detector(), [{"features": bounds([40, 8])}]))
        kinds = {
            "one more layer": (chain, slower, args.slower),
            "unchanged": (chain, same, args.unchanged),
            "an unchanged detector": (detector, detector, args.detector),
        }
        for name, (old, new, count) in kinds.items():
            with EngineWorker() as worker:
                task = worker.call(old, task_for, Case(0, label="opt"))
            with ThreadPoolExecutor(args.jobs) as threads:
                tries = list(threads.map(one_try, [old] * count, [new] * count, [task] * count))
            rows = [row for found in tries for row in found]
            # As the command's last line has it.
            verdicts = Counter(min((row.verdict for row in found), key=["slower", "unsure", "faster", "same"].index) for found in tries)  # fmt: skip
            ratios = [row.ratio for row in rows]
            cells = (
                name,
                f"{statistics.median(time for row in rows for time in row.old):.3f}",
                f"{statistics.median(ratios):.4f} ({min(ratios):.4f} to {max(ratios):.4f})",
                f"{max(row.high - row.low for row in rows):.4f}",
                f"{statistics.median(len(row.old) for row in rows):g}",
                ", ".join(f"{times} {verdict}" for verdict, times in verdicts.items()),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
