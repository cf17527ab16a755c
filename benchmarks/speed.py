"""What a user waits for: whole processes, start-up included, on the models of benchmarks/shipped.py.

    python -m benchmarks.speed build DIR [NAME ...]
    python -m benchmarks.speed cuda|cpu|polygraphy DIR [NAME ...]
    python -m benchmarks.speed candidate DIR --old CHECKOUT [--repeats 3]

The last needs no GPU, and takes its MiniLM from `python -m benchmarks.trained export DIR minilm`. Each process starts
with an empty cache of the driver's compiler and none of trtcheck's, as in a new CI job.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import shipped
from benchmarks.running import in_parallel, timed, timed_pytest, widened
from trtcheck.cases.formula import evaluate
from trtcheck.graph import model as models
from trtcheck.graph.values import signature_of

_CANDIDATE = """
[engines.net]
engine = "half.onnx"
onnx = "net.onnx"
profiles = [{ input_ids = SIZES, attention_mask = SIZES }]
""".replace("SIZES", "{ min = [1, 1], opt = [8, 64], max = [16, 256] }")


def build(home, name):
    """The engine beside its ONNX, and for Polygraphy the float32 graph that trtcheck's reference runs."""
    from trtcheck.runtimes.tensorrt.builder import build_plan

    (engines := home / "engines").mkdir(parents=True, exist_ok=True)
    shipped.export(name, engines / "net.onnx")
    (engines / "net.engine").write_bytes(build_plan(engines / "net.onnx", [shipped.PROFILES[name]]))
    (home / "wide.onnx").write_bytes(widened(engines / "net.onnx").SerializeToString())
    return name


def show(name, run, *cells):
    row = " | ".join(map(str, (name, run.cases, f"{run.seconds:.1f}", f"{run.limit:.1f}", *cells)))
    print(f"| {row} |\n    {run.profile}{run.failures}", flush=True)


def cuda(home):
    show(home.name, timed_pytest(home / "cuda", home / "engines"))


def cpu(home):
    (home / "cpu.toml").write_text(
        "[engines.net]\nengine = 'engines/net.engine'\nreference_device = 'cpu'\n"
    )  # fmt: skip
    show(home.name, timed_pytest(home / "cpu", home / "engines", f"--trt-config={home / 'cpu.toml'}"))


def polygraphy(home):
    """It gets the shapes of each of our cases, in their order."""

    def shape(spec, sizes):
        return [size if size >= 0 else evaluate(spec.dim_name(axis), sizes) for axis, size in enumerate(spec.shape)]

    ours = timed_pytest(home / "polygraphy", home / "engines", "-k", "accuracy", CUDA_ALONE="1")
    inputs = signature_of(models.read(home / "wide.onnx")).inputs
    result = ours.results[0]
    cases = [{name: shape(spec, trial["sizes"]) for name, spec in inputs.items()} for trial in result["trials"]]
    assert len(cases) == ours.cases and "CUDA" in result["reference"]
    (home / "shapes.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("peer.py")
    seconds, _ = timed([sys.executable, script, "engines/net.engine", "wide.onnx", "shapes.json"], home)
    show(home.name, ours, f"{seconds:.1f}", f"{seconds / ours.seconds:.1f}x")


def candidate(folder, old, repeats):
    """The two take turns, and the one that goes first changes. Each side's median run is shown."""
    (engines := folder / "speed" / "engines").mkdir(parents=True, exist_ok=True)
    for precision, name in (("fp32", "net"), ("fp16", "half")):
        shutil.copy(folder / "minilm" / precision / "net.onnx", engines / f"{name}.onnx")
    (engines / "trtcheck.toml").write_text(_CANDIDATE)
    paths = {"old": str(old), "new": str(Path(__file__).parents[1])}
    runs = {side: [] for side in paths}
    for turn in range(repeats):
        for side in sorted(paths, reverse=bool(turn % 2)):
            runs[side].append(
                timed_pytest(engines.parent / side, engines, watched=side == "new", PYTHONPATH=paths[side])
            )
    for side, own in runs.items():
        show(side, sorted(own, key=lambda run: run.seconds)[repeats // 2], [round(run.seconds, 1) for run in own])


def main():
    rows = {row.__name__: row for row in (cuda, cpu, polygraphy)}
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["build", *rows, "candidate"])
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*")
    parser.add_argument("--old", type=lambda text: Path(text).absolute())
    parser.add_argument("--repeats", type=int, default=3, help="runs of each checkout")
    args = parser.parse_intermixed_args()
    homes = [args.folder / name for name in args.names or shipped.PROFILES]
    if args.what == "build":
        print("built", *in_parallel(build, [(home, home.name) for home in homes], os.cpu_count() // 2))
        return
    # No run should pay for the first reading of these libraries from the disk.
    subprocess.run([sys.executable, "-c", "import trtcheck.plugin.starting, trtcheck.graph.sizes"], check=True)
    print("| Model | Cases | Seconds | Limit |", "Polygraphy | Faster by |" * (args.what == "polygraphy"))
    if args.what == "candidate":
        candidate(args.folder, args.old, args.repeats)
    for home in homes if args.what in rows else ():
        rows[args.what](home)


if __name__ == "__main__":
    main()
