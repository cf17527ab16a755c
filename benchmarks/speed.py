"""What a user waits for: whole processes, start-up included, on FP16 engines with dynamic shapes. Needs a GPU.

    python -m benchmarks.architectures export DIR --exporter script bert vit llama mobilenet_v3_any_size
    python -m benchmarks.speed DIR --old CHECKOUT [--jobs 1] [--rows whole accuracy thousand] [NAME ...]

CHECKOUT has the commit to compare with, which needs torch. Each process starts with an empty cache of the driver's
compiler, as in CI. Under each row stands where the worker's time went.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.architectures import profiles_of
from benchmarks.running import timed, timed_pytest
from trtcheck.cases.formula import evaluate
from trtcheck.graph import model as models
from trtcheck.graph.widen import widen
from trtcheck.runtimes.tensorrt.build import build_plan

MODELS = ("bert", "vit", "llama", "mobilenet_v3_any_size")
ROWS = {"whole": (), "accuracy": ("-k", "accuracy"), "thousand": ("-k", "accuracy", "--trt-examples=1000")}


def prepare(export, home):
    """The engine beside its ONNX, and for Polygraphy the float32 graph that trtcheck's reference runs."""
    (engines := home / "engines").mkdir(parents=True)
    onnx.save(model := onnx.load(export / "net.onnx"), engines / "net.onnx")
    (engines / "net.engine").write_bytes(build_plan(engines / "net.onnx", profiles_of(export)))
    halves = [value for value in model.graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16]
    widen(model)
    for value in halves:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
        for node in model.graph.node:
            node.input[:] = [f"{name}~wide" if name == value.name else name for name in node.input]
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [value.name], [f"{value.name}~wide"], to=1))
    onnx.save(model, home / "wide.onnx")
    return engines


def time_polygraphy(home, result):
    """On the shapes of each of our cases, in their order."""

    def shape(spec, sizes):
        return [size if size >= 0 else evaluate(spec.dim_name(axis), sizes) for axis, size in enumerate(spec.shape)]

    inputs = models.signature_of(onnx.load(home / "wide.onnx")).inputs
    cases = [{name: shape(spec, trial["sizes"]) for name, spec in inputs.items()} for trial in result["trials"]]
    assert len(cases) == sum(result["counts"].values()) and "CUDA" in result["reference"]
    (home / "shapes.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("peer.py")
    return timed([sys.executable, script, "engines/net.engine", "wide.onnx", "shapes.json"], home)[0], len(cases)


def measure(name, home, engines, args):
    for row in args.rows:
        ours = timed_pytest(home / row, engines, *ROWS[row])
        if row != "whole":
            other, (seconds, cases) = "Polygraphy", time_polygraphy(home, ours.results[0])
        elif args.old:
            path = os.pathsep.join([str(args.old), os.environ.get("PYTHONPATH", "")])
            old = timed_pytest(home / "old", engines, watched=False, PYTHONPATH=path)
            other, seconds, cases = args.old.name, old.seconds, f"{old.cases}{old.failures}"
        else:
            other, seconds, cases = "nothing", 0, 0
        cells = (name, row, f"{ours.seconds:.1f}", f"{ours.cases}{ours.failures}", other, f"{seconds:.1f}", cases)
        print(f"| {' | '.join(map(str, cells))} | {seconds / ours.seconds:.2f}x |\n    {ours.profile}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--old", type=lambda text: Path(text).absolute())
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--jobs", type=int, default=1, help="models at a time")
    args = parser.parse_intermixed_args()
    print(
        "| Model | Run | Seconds | Cases | Against | Seconds | Cases | Faster by |\n|---|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        homes = {name: Path(scratch, name) for name in args.names or MODELS}
        engines = {name: prepare(args.folder / f"{name}-script-fp16", home) for name, home in homes.items()}
        for job in [threads.submit(measure, name, home, engines[name], args) for name, home in homes.items()]:
            job.result()


if __name__ == "__main__":
    main()
