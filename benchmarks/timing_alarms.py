"""How often the timing gate goes off for an unchanged engine, and for one with 10% more layers. Needs an idle GPU.

python -m benchmarks.timing_alarms [--unchanged 50] [--slower 20] [--disturbed 20] [--quiet 5] [--counted]
"""

import argparse
import contextlib
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from benchmarks.running import run_one
from tests.narrowing import narrowed
from tests.neighbour import neighbour
from tests.plans import bounds
from trtcheck.checks import timing
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.settings import Target
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders


def chain(layers, rows, counted):
    """With `counted`, the last layer decides how many rows come out. TensorRT-RTX builds that only for a dynamic input."""
    body = "".join(f"m{n} = MatMul(h{n}, w)  h{n + 1} = Relu(m{n})\n" for n in range(layers))
    constants = {"w": weights(0, 256, 256), "copies": [rows // 64, 1], "zero": [0]}
    if counted:
        ends = "(float[n,256] x) => (float[found,256] y)"
        body += f"""score = ReduceMean <axes = [1], keepdims = 0> (h{layers})  over = Greater(score, least)
            votes = Cast <to = 7> (over)  count = ReduceSum <keepdims = 1> (votes)  y = Slice(x, zero, count, zero)"""
        constants["least"] = -1.0
    else:
        ends = "(float[64,256] x) => (float[64,256] y)"
        body += f"y = Slice(h{layers}, zero, first, zero)"
        constants["first"] = [64]
    return narrowed(make_model(f"{ends} {{ h0 = Tile(x, copies)  {body} }}", **constants), "float16")


def build(layers, rows, counted, folder):
    onnx.save(chain(layers, rows, counted), path := folder / f"{rows}-{layers}.onnx")
    profiles = [{"x": bounds([62, 256], [63, 256], [64, 256])}] if counted else []
    (plan := path.with_suffix(".engine")).write_bytes(build_plan(path, profiles))
    return Target("chain", plan)


def compare(name, worker, target, folders, count, expected):
    results = [run_one(worker, target, "timing", folders=folders) for _ in range(count)]
    if not results:
        return
    base = results[0].speed.baselines[0].median
    ratios = [result.speed.timings[0].median / base for result in results]
    spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    outcomes = ", ".join(f"{times} {outcome}" for outcome, times in Counter(r.outcome for r in results).items())
    print(f"| {base:.2f} | {name} | {spread} | {outcomes} |", flush=True)
    for message in [result.message for result in results if result.outcome not in expected][:2]:
        print(message, flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--unchanged", type=int, default=50)
    parser.add_argument("--slower", type=int, default=20)
    parser.add_argument("--disturbed", type=int, default=20, help="comparisons of the last engine beside a neighbour")
    parser.add_argument("--rows", type=int, nargs="+", default=[24576, 393216], help="the sizes of the engines")
    parser.add_argument("--quiet", type=float, help="seconds of the last wait before an alarm, with no neighbour")
    parser.add_argument("--counted", action="store_true", help="a data-dependent shape, and 40%% more layers")
    args, waits = parser.parse_args(), timing._QUIET_AFTER_REPEATS
    timing._QUIET_AFTER_REPEATS = (waits[0], args.quiet or waits[1])
    more = 42 if args.counted else 33
    print("| Baseline ms | Engine | Time against the baseline | Outcomes |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, Worker() as worker:
        for rows in args.rows:
            folders = Folders(golden=Path(scratch, f"golden{rows}"))
            same, slower = (build(layers, rows, args.counted, Path(scratch)) for layers in (30, more))
            with Worker() as earlier:  # As at night, the baseline comes from another process.
                recorded = run_one(earlier, same, "timing", update_timings=True, folders=folders)
            assert recorded.outcome == "passed", recorded.message
            compare("unchanged", worker, same, folders, args.unchanged, {"passed"})
            compare(f"{more / 30 - 1:.0%} more layers", worker, slower, folders, args.slower, {"failed"})
        timing._QUIET_AFTER_REPEATS = waits
        with neighbour(longest_pause=1.5) if args.disturbed else contextlib.nullcontext():
            compare("unchanged, with a neighbour", worker, same, folders, args.disturbed, {"passed", "inconclusive"})
    print(recorded.runtime)


if __name__ == "__main__":
    main()
