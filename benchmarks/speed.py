"""What a user waits for: whole processes, start-up included, on FP16 engines with dynamic shapes. Needs a GPU.

    python -m benchmarks.architectures export DIR --exporter script bert vit llama mobilenet_v3_any_size
    python -m benchmarks.speed DIR [--old CHECKOUT] [--repeats 3] [--no-peer] [--jobs 1] [NAME ...]

CHECKOUT has the commit to compare with, which needs torch. Each process starts with an empty cache of the driver's
compiler, as in CI. Under each row stands where the worker's time went.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.architectures import profiles_of
from benchmarks.running import timed, timed_pytest
from trtcheck.cases.formula import evaluate
from trtcheck.graph import model as models
from trtcheck.graph.retype import cast_edges, widen
from trtcheck.graph.values import signature_of
from trtcheck.runtimes import cuda_provider
from trtcheck.runtimes.tensorrt.builder import build_plan

MODELS = ("mobilenet_v3_any_size", "bert", "vit", "llama")
TOO_LONG = ("mobilenet_v3_any_size", "thousand")  # Each new shape takes either tool a second.
ROWS = {"accuracy": ("-k", "accuracy"), "thousand": ("-k", "accuracy", "--trt-examples=1000")}


def prepare(export, home):
    """The engine beside its ONNX, and for Polygraphy the float32 graph that trtcheck's reference runs."""
    (engines := home / "engines").mkdir(parents=True)
    onnx.save(onnx.load(export / "net.onnx"), engines / "net.onnx")
    (engines / "net.engine").write_bytes(build_plan(engines / "net.onnx", profiles_of(export)))
    model = models.load(engines / "net.onnx")
    inputs = signature_of(model).inputs
    widen(model)
    cast_edges(model, {name: "float16" for name, spec in inputs.items() if spec.dtype == "float16"})
    models.save(model, home / "wide.onnx")


def time_polygraphy(home, row, result):
    """On the shapes of each of our cases, in their order."""

    def shape(spec, sizes):
        return [size if size >= 0 else evaluate(spec.dim_name(axis), sizes) for axis, size in enumerate(spec.shape)]

    inputs = signature_of(models.read(home / "wide.onnx")).inputs
    cases = [{name: shape(spec, trial["sizes"]) for name, spec in inputs.items()} for trial in result["trials"]]
    assert len(cases) == sum(result["counts"].values()) and "CUDA" in result["reference"]
    (home / f"{row}.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("peer.py")
    return timed([sys.executable, script, "engines/net.engine", "wide.onnx", f"{row}.json"], home)[0], len(cases)


def against_polygraphy(home, row):
    ours = timed_pytest(home / row, home / "engines", *ROWS[row], CUDA_ALONE="1")
    show(home.name, row, ours, "Polygraphy", *time_polygraphy(home, row, ours.results[0]))


def show(name, row, ours, other, seconds, cases):
    cells = (
        name,
        row,
        f"{ours.seconds:.1f}",
        ours.cases,
        other,
        f"{seconds:.1f}",
        cases,
        f"{seconds / ours.seconds:.2f}x",
    )
    print(f"| {' | '.join(map(str, cells))} |\n    {ours.profile}{ours.failures}", flush=True)


def against_checkout(home, old, repeats):
    """The two take turns, and the one that goes first changes. Each side's median run is shown."""
    paths = {
        "old": os.pathsep.join([str(old), os.environ.get("PYTHONPATH", "")]),
        "new": os.environ.get("PYTHONPATH", ""),
    }
    runs = {side: [] for side in paths}
    for turn in range(repeats):
        for side in sorted(paths, reverse=bool(turn % 2)):
            folder = home / f"{side}-{turn}"
            runs[side].append(timed_pytest(folder, home / "engines", watched=False, PYTHONPATH=paths[side]))
    before, ours = (sorted(runs[side], key=lambda run: run.seconds)[repeats // 2] for side in ("old", "new"))
    show(home.name, "whole", ours, old.name, before.seconds, before.cases)
    print(f"    {old.name} {before.profile}{before.failures}")
    print(
        *(f"    {side}: {', '.join(f'{run.seconds:.1f}' for run in runs[side])}" for side in runs), sep="\n", flush=True
    )


def measure(homes, args, threads):
    jobs = []
    for name, home in homes.items():
        if args.old:
            jobs.append(threads.submit(against_checkout, home, args.old, args.repeats))
        rows = [row for row in ROWS if args.peer and (name, row) != TOO_LONG]
        jobs += [threads.submit(against_polygraphy, home, row) for row in rows]
    for job in jobs:
        job.result()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--old", type=lambda text: Path(text).absolute())
    parser.add_argument("--repeats", type=int, default=3, help="runs of each checkout")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True, help="the rows of Polygraphy")
    args = parser.parse_intermixed_args()
    # Neither side should pay for the first reading of these libraries from the disk.
    subprocess.run([sys.executable, "-c", "import trtcheck.plugin.starting, trtcheck.graph.sizes"], check=True)
    if args.old:
        subprocess.run([sys.executable, "-c", "import torch; torch.zeros(1).cuda()"], check=True)
    assert not cuda_provider.problem(), cuda_provider.problem()
    print(
        "| Model | Run | Seconds | Cases | Against | Seconds | Cases | Faster by |\n|---|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        homes = {name: Path(scratch, name) for name in args.names or MODELS}
        for name, home in homes.items():
            prepare(args.folder / f"{name}-script-fp16", home)
        measure(homes, args, threads)


if __name__ == "__main__":
    main()
