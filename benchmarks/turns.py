"""How often `bench OLD NEW` finds a slowdown of 2%, and one that is not there. Needs a GPU.

    python -m benchmarks.turns [--unchanged 100] [--slower 20] [--jobs 6]

Each try has two new processes. Those of the next tries start while one is timed, as noisy neighbours.
"""

import argparse
import statistics
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.running import in_parallel
from tests.narrowing import narrowed
from tests.plans import real_plan
from trtcheck.cli.bench import cases_for
from trtcheck.cli.bench.pair import Pair
from trtcheck.cli.bench.two import THRESHOLD, task_for
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.settings import Target
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker

LAYERS, ROWS = 49, 24576
_TIMING = threading.Lock()


def one_try(old, new, task):
    with Pair(old, new, old_python=None, timeout=60) as pair:
        pair.take(task)
        with _TIMING:
            return pair.measure(task, [False, True], warm_up_ms=50, threshold=THRESHOLD)


def chain(path, layers):
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Relu(m{n})\n" for n in range(layers))
    graph = f"(float[64,256] x) => (float[64,256] y) {{ h0 = Tile(x, copies)  {body}  y = Slice(h{layers}, zero, first, zero) }}"
    matrices = {f"w{n}": weights(n, 256, 256) for n in range(layers)}
    model = make_model(graph, copies=[ROWS // 64, 1], zero=[0], first=[64], **matrices)
    path.write_bytes(real_plan(narrowed(model, "float16")))


def engines(folder):
    """The old one, the same built again, and one with a layer more."""
    paths = [folder / f"{name}.engine" for name in ("old", "same", "slower")]
    list(in_parallel(chain, [(path, LAYERS + (path is paths[2])) for path in paths], 3))
    return [Target(path.stem, path) for path in paths]


def show(name, tries):
    rows, worst_first = [row for found in tries for row in found], ["slower", "unsure", "faster", "same"]
    verdicts = Counter(min((row.verdict for row in found), key=worst_first.index) for found in tries)
    ratios = [row.ratio for row in rows]
    cells = (
        name,
        f"{statistics.median(time for row in rows for time in row.old):.3f}",
        f"{statistics.median(ratios):.4f} ({min(ratios):.4f} to {max(ratios):.4f})",
        f"{statistics.median(row.high - row.low for row in rows):.4f}",
        f"{statistics.median(len(row.old) for row in rows):g}",
        ", ".join(f"{times} {verdict}" for verdict, times in verdicts.items()),
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--unchanged", type=int, default=100)
    parser.add_argument("--slower", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=6)
    args = parser.parse_args()
    print("| New engine | Old ms | Ratio | Interval's width | Rounds | Tries |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        old, same, slower = engines(Path(scratch))
        with Worker() as worker:
            session = Session(old, worker)
            task = task_for(session, cases_for(session, {}, 0)[0])
        kinds = {"one more layer": (slower, args.slower), "unchanged": (same, args.unchanged)}
        started = {
            name: [threads.submit(one_try, old, new, task) for _ in range(count)]
            for name, (new, count) in kinds.items()
        }
        for name, futures in started.items():
            tries = []
            for future in futures:
                tries.append(future.result())
                print(
                    f"{name}, try {len(tries)}: {[(row.ratio, len(row.old), row.verdict) for row in tries[-1]]}",
                    file=sys.stderr,
                )
            if tries:
                show(name, tries)


if __name__ == "__main__":
    main()
