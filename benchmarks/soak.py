"""Memory and time over 20 engines and over 200, each with 4 MB of weights of its own. Needs a GPU.

python -m benchmarks.soak [-k EXPRESSION]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks.running import run_pytest
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.runtimes.tensorrt.builder import build_plan

WATCH = """
import json, re, pynvml
from trtcheck.plugin.checker import CHECKER
pynvml.nvmlInit()
def resident(pid):
    return int(re.search(r"VmRSS:\\s*(\\d+)", open(f"/proc/{pid}/status").read())[1]) / 1024
def pytest_runtest_teardown(item):
    if "accuracy" in item.name:
        worker = item.config.stash[CHECKER]._worker._process.popen.pid
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        gpu = sum(user.usedGpuMemory for user in users if user.pid == worker) / 2**20
        with open("memory.jsonl", "a") as file:
            print(json.dumps([gpu, resident(worker), resident("self")]), file=file)
"""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-k", default="signature or accuracy or cuda_graph")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (engines := Path(scratch, "engines")).mkdir()
        built, seconds = 0, []
        for count in (20, 200):
            for number in range(built, count):
                model = make_model(
                    "(float[4,1024] x) => (float[4,1024] y) { y = MatMul(x, w) }",
                    w=weights(number, 1024, 1024),
                )
                onnx.save(model, path := engines / f"m{number:03}.onnx")
                path.with_suffix(".engine").write_bytes(build_plan(path))
            built = count
            (home := Path(scratch, str(count))).mkdir()
            (home / "conftest.py").write_text(WATCH)
            print(f"checking {count} engines", flush=True)
            start = time.monotonic()
            results = run_pytest(home, engines, "-k", args.k, "--trt-examples=2")
            seconds.append(time.monotonic() - start)
            assert {result["outcome"] for result in results} == {"passed"}
        rows = [json.loads(line) for line in (home / "memory.jsonl").read_text().splitlines()]
    print(
        f"20 engines took {seconds[0]:.0f} s and 200 took {seconds[1]:.0f} s: {seconds[1] / seconds[0]:.1f} times as long."
    )
    print("| Median MB over engines | Worker on the GPU | Worker | pytest |\n|---|---|---|---|")
    for first in (10, 50, 100, 150, 190):
        medians = (statistics.median(column) for column in zip(*rows[first : first + 10], strict=True))
        print(f"| {first + 1} to {first + 10} | {' | '.join(f'{value:.0f}' for value in medians)} |")


if __name__ == "__main__":
    main()
