"""Published models, built honestly as float32 and float16 engines, with no configuration. Needs a GPU.

    python -m benchmarks.false_alarms MODELS_DIR [--cases 1000] [--jobs 4] [--keep DIR]

Each engine's cases are split over `jobs` runs with different seeds.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks import published
from benchmarks.running import run_pytest
from trtcheck.commands.demo.text import narrowed
from trtcheck.runtimes.tensorrt.build import build_plan


def build(model, precision, folder):
    folder.mkdir(parents=True)
    (folder / model.name).symlink_to(model.resolve())
    source = model
    if precision == "fp16":
        onnx.save(narrowed(onnx.load(model), "float16"), source := folder.with_suffix(".half.onnx"))
    (folder / f"{model.stem}.{precision}.engine").write_bytes(build_plan(source, [published.PROFILES[model.stem]]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--keep", type=Path, help="a new folder for the engines and the reports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4 * args.jobs) as threads:
        home, runs = args.keep or Path(scratch), {}
        for name, model in sorted(published.fetch(args.models).items()):
            # ResNet-18 has eight shapes, and it is new shapes that take the time.
            jobs = args.jobs if name == "minilm" else 1
            for precision in ("fp32", "fp16"):
                build(model, precision, engines := home / f"{name}-{precision}")
                words = ("-k", "accuracy", f"--trt-examples={-(-args.cases // jobs)}")
                runs[engines.name] = [
                    threads.submit(
                        run_pytest, home / f"run-{engines.name}-{seed}", engines, f"--trt-seed={seed}", *words
                    )
                    for seed in range(jobs)
                ]
        print("| Engine | Passed | Out of range | Failed | Worst share of the tolerance |\n|---|---|---|---|---|")
        for name, futures in runs.items():
            results = [result for future in futures for result in future.result()]
            counts = sum((Counter(result["counts"]) for result in results), Counter())
            used = max(score["error"] / score["allowed"] for result in results for score in result["worst"].values())
            print(
                f"| {name} | {counts['ok']} | {counts['out of range']} | {counts['failed']} | {used:.2f} |",
                flush=True,
            )
            for result in results:
                if result["outcome"] != "passed":
                    print(result["message"], flush=True)
        print(results[0]["runtime"], "against", results[0]["reference"])


if __name__ == "__main__":
    main()
