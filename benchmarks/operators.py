"""`accuracy` on ONNX's conformance models, each built as a real engine with no configuration. Needs a GPU.

    python -m benchmarks.operators DIR [--jobs 12] [NAME ...]

Every red is tried again without trtcheck: Polygraphy runs the engine, and ONNX's evaluator the model.
"""

import argparse
import functools
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks import conformance
from benchmarks.running import in_parallel, run_one, widened
from trtcheck.config.discover import discover
from trtcheck.core import TrtcheckError
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.session.stages import Stage, announce
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders

# The plain comparison knows nothing of floors, so it confirms only an error that no rounding of one operator makes.
GROSS = {"fp32": 2e-5, "tf32": 0.005, "fp16": 0.05}
PRODUCTS = ("Conv", "DeformConv", "MatMul", "Gemm", "Einsum", "RNN", "GRU", "LSTM", "Attention")


@functools.cache
def worker(job):
    """One for checks and one for builds, since a worker is replaced when its libraries have leaked."""
    return Worker(timeout=20)


def build(model):
    announce(Stage("building the engine", calls=3))
    return build_plan(model)


def try_operator(home):
    """The builder and the second opinion run in a worker too, since either may crash."""
    row, model, engine = {"model": home.name}, home / "op.onnx", home / "op.engine"
    try:
        engine.write_bytes(worker("builds").request(model, build, model))
        folders = Folders(home / "golden", home / "examples", home / "failures")
        result = run_one(worker("checks"), *discover([home]), "accuracy", examples=10, seed=1, folders=folders)
    except TrtcheckError as error:
        return {**row, "outcome": "not built", "message": str(error)}
    row |= {
        "outcome": "unchecked" if result.is_unchecked else result.outcome,
        "message": result.message,
        "runtime": result.runtime,
    }
    if "ONNX Runtime cannot load" in result.message:
        row["outcome"] = "no reference"
    elif result.outcome == "failed" and (not result.bundle or result.headline.startswith("too few cases")):
        row["outcome"] = "no valid input"
    elif result.outcome == "failed":
        try:
            row["opinion"] = worker("builds").request(model, second_opinion, home, home / result.bundle)
        except TrtcheckError as error:
            row["opinion"] = f"unconfirmed: {error.summary[-200:]}"
        row["outcome"] = "unconfirmed" if row["opinion"].startswith("unconfirmed") else "confirmed"
    return row


def second_opinion(home, bundle):
    """How the engine differs from ONNX's evaluator, in float64, on the bundle's last call."""
    stored = safetensors.numpy.load_file(bundle / "inputs.safetensors")
    last = max(int(name.partition("/")[0]) for name in stored)
    inputs = {name.partition("/")[2]: value for name, value in stored.items() if name.startswith(f"{last}/")}
    model = widened(home / "op.onnx")
    wide = {name: value.astype(np.float64) if value.dtype.kind == "f" else value for name, value in inputs.items()}
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    is_tf32 = home.name.endswith("fp32") and model.graph.node[-1].op_type.startswith(PRODUCTS)
    gross = GROSS["tf32" if is_tf32 else home.name[-4:]]
    with np.errstate(all="ignore"):
        expected = dict(
            zip((value.name for value in model.graph.output), ReferenceEvaluator(model).run(None, wide), strict=True)
        )
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(library().is_rtx))  # Before it is imported.
    from polygraphy.backend import trt as backend

    with backend.TrtRunner(backend.engine_from_bytes((home / "op.engine").read_bytes())) as runner:
        try:
            outputs = {name: np.array(value) for name, value in runner.infer(inputs, check_inputs=False).items()}
        except Exception as error:  # Polygraphy has no narrower one for a refused call.
            return f"the call is refused: {error}"
    for name, wanted in expected.items():
        got, wanted = outputs[name], np.asarray(wanted)
        if got.shape != wanted.shape:
            return f"{name} has shape {got.shape}, and not {wanted.shape}"
        error, size = (np.linalg.norm(array) for array in (got.astype(float) - wanted, wanted.astype(float)))
        if np.isfinite(size) and not error <= (gross * size if wanted.dtype.kind == "f" else 0):
            worst = np.unravel_index(np.argmax(np.nan_to_num(abs(got.astype(float) - wanted), nan=np.inf)), got.shape)
            return f"{name} has {got[worst]}, and not {wanted[worst]}"
    return "unconfirmed: ONNX's evaluator agrees with the engine"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=12)
    args = parser.parse_intermixed_args()
    homes, rows = [], []
    for name, model in conformance.models().items():
        if not args.names or any(part in name for part in args.names):
            (home := args.folder / name).mkdir(parents=True, exist_ok=True)
            onnx.save(model, home / "op.onnx")
            homes.append((home,))
    with (args.folder / "operators.jsonl").open("a") as log:
        for row in in_parallel(try_operator, homes, args.jobs):
            rows.append(row)
            print(json.dumps(row), file=log, flush=True)
    print("| Outcome | float32 and integers | float16 |\n|---|---|---|")
    counts = Counter((row["outcome"], row["model"][-4:]) for row in rows)
    for outcome in sorted({row["outcome"] for row in rows}):
        print(f"| {outcome} | {counts[outcome, 'fp32']} | {counts[outcome, 'fp16']} |")
    for row in sorted(rows, key=lambda row: row["model"]):
        if "opinion" in row:
            print(f"{row['model']}: {row['opinion']}")


if __name__ == "__main__":
    main()
