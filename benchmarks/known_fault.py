"""TensorRT-RTX's fault after a smallest first call, looked for with no configuration. Needs a GPU.

    python -m benchmarks.known_fault [--seeds 10] [--keep DIR]

The first bundle is then put through `replay`, its own script and `locate`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.running import run_pytest
from tests import models
from trtcheck.runtimes.tensorrt.builder import build_plan


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--keep", type=Path, help="a new folder for the engine and the reports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.seeds + 1) as threads:
        home = args.keep or Path(scratch)
        (engines := home / "engines").mkdir(parents=True)
        onnx.save(models.strided_convolutions(), engines / "backbone.onnx")
        (engines / "backbone.engine").write_bytes(build_plan(engines / "backbone.onnx", [models.FAULT_PROFILE]))
        (config := home / "none.toml").write_text('[defaults]\nkernel_specialization = "none"\n')
        cured = threads.submit(
            run_pytest, home / "none", engines, f"--trt-config={config}", "-k", "accuracy or sequence"
        )
        runs = [
            threads.submit(
                run_pytest,
                home / str(seed),
                engines,
                f"--trt-seed={seed}",
                "-x",
                "-k",
                "accuracy or sequence",
            )
            for seed in range(args.seeds)
        ]
        bundles = []
        print("| Seed | Found by | Calls | Reproduced |\n|---|---|---|---|")
        for seed, run in enumerate(runs):
            last = run.result()[-1]
            calls, rate = (
                len(re.findall(r"\n  call \d", last["message"])),
                re.search(r"\d+ times? in \d+", last["message"]),
            )
            print(
                f"| {seed} | {last['check'] if calls else 'nothing'} | {calls} | {rate and rate[0]} |",
                flush=True,
            )
            bundles += [(home / str(seed) / "report" / last["bundle"], last["message"])] if calls else []
        folder, message = bundles[0]
        print(message, flush=True)
        commands = [["-m", "trtcheck", "replay", "."], ["repro.py"], ["-m", "trtcheck", "locate", "."]]
        followed = [
            threads.submit(subprocess.run, [sys.executable, *words], cwd=folder, capture_output=True, text=True)
            for words in commands
        ]
        print(
            "With specialization off:",
            [(result["check"], result["outcome"], result["counts"]) for result in cured.result()],
            flush=True,
        )
        for words, future in zip(commands, followed, strict=True):
            done = future.result()
            print(f"$ python {' '.join(words)}\n{done.stdout}{done.stderr}exit {done.returncode}", flush=True)


if __name__ == "__main__":
    main()
