"""`batch`, `concurrency` and `cuda_graph` on honest engines, over many seeds. Needs a GPU.

python -m benchmarks.honest_seeds [--seeds 20]
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.running import run_one
from tests import models
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import narrowed
from trtcheck.config.settings import Settings, Target
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders

CHECKS = ("batch", "concurrency", "cuda_graph")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    subjects = {
        "two profiles, float32": (models.dense(), [models.ROWS, models.MORE_ROWS], True),
        "attention, float16": (narrowed(demo.encoder(), "float16"), [models.TOKENS], True),
        "bfloat16, with no ONNX": (narrowed(models.dense(), "bfloat16"), [models.ROWS], False),
    }
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(9) as threads:
        folders = Folders(*(Path(scratch, name) for name in ("golden", ".trtcheck/examples", "failures")))

        def outcomes(target, check):
            with Worker() as worker:
                results = [run_one(worker, target, check, seed=seed, folders=folders) for seed in seeds]
            print(*(result.message + "\n" for result in results if result.outcome != "passed"), end="")
            return Counter(result.outcome for result in results)["passed"]

        rows = {}
        for number, (name, (model, profiles, has_onnx)) in enumerate(subjects.items()):
            onnx.save(model, path := Path(scratch, f"{number}.onnx"))
            (plan := path.with_suffix(".engine")).write_bytes(build_plan(path, profiles))
            settings = Settings() if has_onnx else Settings(precision="bf16", independent_rows=True)
            target = Target(str(number), plan, path if has_onnx else None, settings)
            rows[name] = [threads.submit(outcomes, target, check) for check in CHECKS]
        print(f"| Passed of {len(seeds)} seeds | {' | '.join(CHECKS)} |\n|---|---|---|---|")
        for name, futures in rows.items():
            print(f"| {name} | {' | '.join(str(future.result()) for future in futures)} |", flush=True)


if __name__ == "__main__":
    main()
