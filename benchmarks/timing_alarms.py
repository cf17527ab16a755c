"""How often the timing gate goes off for an unchanged engine, and for one with 10% more layers. Needs an idle GPU.

python -m benchmarks.timing_alarms [--unchanged 50] [--slower 20]
"""

import argparse
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from benchmarks.running import run_one
from trtcheck.catalog.config import Target
from trtcheck.demo.text import make_model, narrowed, weights
from trtcheck.records.delivery import Places
from trtcheck.runtimes.tensorrt.build import build_plan
from trtcheck.worker.client import Worker


def chain(layers, rows):
    body = "".join(f"m{n} = MatMul(h{n}, w)  h{n + 1} = Relu(m{n})\n" for n in range(layers))
    graph = f"(float[64,256] x) => (float[64,256] y) {{ h0 = Tile(x, copies)  {body}  y = Slice(h{layers}, zero, first, zero) }}"
    return narrowed(make_model(graph, w=weights(0, 256, 256), copies=[rows // 64, 1], zero=[0], first=[64]), "float16")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--unchanged", type=int, default=50)
    parser.add_argument("--slower", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="+", default=[24576, 393216], help="the sizes of the engines")
    args = parser.parse_args()
    print("| Baseline ms | Engine | Time against the baseline | Outcomes |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, Worker() as worker:
        for rows in args.rows:
            places = Places(golden=Path(scratch, f"golden{rows}"))
            for name, layers, count in (
                ("unchanged", 30, args.unchanged),
                ("10% more layers", 33, args.slower),
            ):
                onnx.save(chain(layers, rows), path := Path(scratch, f"{rows}-{layers}.onnx"))
                (plan := path.with_suffix(".engine")).write_bytes(build_plan(path))
                target = Target("chain", plan)
                if name == "unchanged":
                    recorded = run_one(worker, target, "timing", update_timings=True, places=places)
                    assert recorded.outcome == "passed", recorded.message
                results = [run_one(worker, target, "timing", places=places) for _ in range(count)]
                base = recorded.timings[0].median
                ratios = [result.timings[0].median / base for result in results]
                spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
                outcomes = ", ".join(
                    f"{times} {outcome}" for outcome, times in Counter(result.outcome for result in results).items()
                )
                print(f"| {base:.2f} | {name} | {spread} | {outcomes} |", flush=True)
                expected = "passed" if name == "unchanged" else "failed"
                for message in [result.message for result in results if result.outcome != expected][:2]:
                    print(message, flush=True)
    print(recorded.runtime)


if __name__ == "__main__":
    main()
