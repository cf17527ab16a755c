"""SegFormer's real fault goes red, is accepted and stays green, and a planted fault goes red again. `run` needs a GPU.

    python -m benchmarks.accepting build DIR
    python -m benchmarks.accepting run DIR [--seeds 5]

The planted fault makes the classifier's weights 2% larger, which is less than the accepted error. The last runs share the GPU.
"""

import argparse
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks import shipped
from benchmarks.running import run_pytest
from trtcheck.runtimes.tensorrt.builder import build_plan

PROFILES = [shipped.PROFILES["segformer"]]


def build(folder):
    for name in ("engines", "planted"):
        (folder / name).mkdir(parents=True)
    shipped.export("segformer", source := folder / "engines/net.onnx")
    (folder / "engines/net.engine").write_bytes(build_plan(source, PROFILES))
    model = onnx.load(source)
    (weights,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith("classifier.weight"))
    values = numpy_helper.to_array(weights)
    weights.CopyFrom(numpy_helper.from_array((1.02 * values).astype(values.dtype), weights.name))
    onnx.save(model, changed := folder / "changed.onnx")
    (folder / "planted/net.engine").write_bytes(build_plan(changed, PROFILES))


def show(folder, title, engines, *words):
    start = time.monotonic()
    results = run_pytest(folder / title, folder / engines, *words)
    outcomes = ", ".join(f"{result['check']} {result['outcome']} {result['counts']}" for result in results)
    lines = [result["message"] for result in results if result["outcome"] == "failed"]
    lines += [note for result in results for note in result["notes"]]
    print(f"{title}, {time.monotonic() - start:.0f} s: {outcomes}", *lines, sep="\n", flush=True)


def run(folder, seeds):
    show(folder, "red", "engines", "--trt-seed=0", "-k", "accuracy")
    start = time.monotonic()
    accept = ["accept", "report/failures/net-p0-accuracy", "--reason", "SegFormer at batch 2"]
    subprocess.run([sys.executable, "-m", "trtcheck", *accept], cwd=folder / "red", check=True)
    print(f"accepted in {time.monotonic() - start:.0f} s", flush=True)
    for name in ("net.onnx", "trtcheck.toml"):
        shutil.copy(folder / "engines" / name, folder / "planted")
    jobs = [(f"seed{seed}", "engines", f"--trt-seed={seed}") for seed in range(1, seeds + 1)]
    with ThreadPoolExecutor(seeds + 1) as threads:
        list(threads.map(lambda job: show(folder, *job), [*jobs, ("again", "planted", "-k", "accuracy")]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["build", "run"])
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    build(args.folder) if args.what == "build" else run(args.folder, args.seeds)


if __name__ == "__main__":
    main()
