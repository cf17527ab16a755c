"""The default verdict on reduced precision that nothing names, beside the float32 model.

    python -m benchmarks.reduced engines DIR [--jobs 12] [NAME ...]      # needs a GPU
    python -m benchmarks.reduced mutants DIR [--jobs 2] [NAME ...]

`engines` exports each architecture in FP16 and in BF16 with float32 inputs and outputs, builds it, and runs pytest with
no configuration. `mutants` takes the float32 files of `benchmarks.architectures export`, and runs BF16 and INT8
conversions of them and of their mutants as candidates.
"""

import argparse
import itertools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import mutants
from benchmarks.architectures import DETECTORS, profiles_of
from benchmarks.running import in_parallel, run_one, run_pytest
from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.values import make_inputs
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Settings, Target
from trtcheck.failures import shrink
from trtcheck.session.runner import Runner
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders

# A mutant counts if it moves an output by more than this.
LEAST = {"bf16": 0.25, "int8": 0.5}
PLAN = ("weight", "residual", "mask", "index", "attribute")


def try_engine(folder, name, precision):
    from benchmarks import zoo
    from trtcheck.runtimes.tensorrt.builder import build_plan

    home, net = folder / f"{name}-{list(zoo.HALVES).index(precision)}", zoo.make(name)
    (engines := home / "engines").mkdir(parents=True, exist_ok=True)
    zoo.export(net, engines / "net.onnx", "script", "fp32")
    zoo.export(zoo.with_float32_edges(net, precision), home / "half.onnx", "script", "fp32")
    (engines / "net.engine").write_bytes(build_plan(home / "half.onnx", [net.profile()]))
    results = run_pytest(home, engines, "--trt-seed=1", "-k", "not timing")
    accuracy = next(result for result in results if result["check"] == "accuracy")
    error = max((score["error"] for score in accuracy["worst"].values()), default=0)
    detects = max((size or 1 for size in accuracy["detects"].values()), default=0)
    failures = [f"{result['check']}: {result['message']}" for result in results if result["outcome"] == "failed"]
    cells = (name, precision, accuracy["precision"], "red" if failures else "green", f"{error:.2%}", f"{detects:.1%}")
    return "\n".join([f"| {' | '.join(cells)} |", *failures])


def converted(model, precision, examples, path):
    """BF16 products, or ONNX Runtime's static Q/DQ."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(calls, None)

    if precision == "bf16":
        onnx.save(mutants.with_half_products(model, onnx.TensorProto.BFLOAT16), path)
    else:
        calls = iter(examples)
        onnx.save(model, path)
        quantization.quantize_static(path, path, Reader(), op_types_to_quantize=mutants.PRODUCTS, per_channel=True)


def try_mutants(home, precision):
    """The honest conversion comes first. If that is red, a red mutant would show nothing."""
    logging.disable(logging.WARNING)
    shrink.SECONDS, rows = 0, []
    model, example = onnx.load(home / "net.onnx"), dict(np.load(home / "example.npz"))
    original, settings = mutants.outputs_of(model, example), Settings(profiles=ranges(profiles_of(home)))
    with Runner(Target("net", home / "net.onnx", home / "net.onnx", settings)) as runner:  # To calibrate on.
        space = runner.valid_inputs(0).space
        sizes = [space.corner("min"), odd_sizes(space), space.corner("opt"), space.corner("max")]
        examples = [make_inputs(space, space.case(size, seed)) for size in sizes for seed in range(100, 104)]

    def large_mutants():
        for kind in PLAN:
            for seed in range(1 if kind == "mask" else 12):
                made = mutants.mutate(model, kind, [seed, *home.name.encode()])
                changed = made and mutants.outputs_of(made[0], example)
                if changed and [array.shape for array in changed] == [array.shape for array in original]:
                    size = mutants.size_of(changed, original, in_any_order=home.name.startswith(DETECTORS))
                    if size > LEAST[precision]:
                        yield made[0], f"{kind} {made[1]}, {size:.0%}"
                        break

    with Worker() as worker:
        for changed, what in itertools.chain([(onnx.load(home / "net.onnx"), "")], large_mutants()):
            with tempfile.TemporaryDirectory() as scratch:
                converted(changed, precision, examples, path := Path(scratch, "net.onnx"))
                target, folders = Target("net", path, home / "net.onnx", settings), Folders(*[Path(scratch, "state")] * 3)  # fmt: skip
                result = run_one(worker, target, "accuracy", examples=10, seed=1, folders=folders)
            rows.append({"model": home.name, "precision": precision, "what": what, "message": result.message})
            if rows[0]["message"]:
                break
    return rows


def show_mutants(rows):
    print("| | Honest conversions that pass | Mutants caught |\n|---|---|---|")
    for precision, least in LEAST.items():
        honest, wrong = (
            [row["message"] for row in rows if row["precision"] == precision and bool(row["what"]) == is_mutant]
            for is_mutant in (False, True)
        )
        passed, caught = honest.count(""), sum("is wrong" in message for message in wrong)
        print(f"| {precision.upper()}, over {least:.0%} | {passed} of {len(honest)} | {caught} of {len(wrong)} |")
    for row in rows:
        if "is wrong" not in row["message"] if row["what"] else row["message"]:
            print(f"{row['model']} {row['precision']}, {row['what'] or 'honest'}: {row['message'][:700] or 'missed'}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=("engines", "mutants"))
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_intermixed_args()
    if args.step == "engines":
        from benchmarks import zoo

        print("| Model | Built in | Taken for | Verdict | Error | Detects |\n|---|---|---|---|---|---|")
        jobs = itertools.product([args.folder], args.names or zoo.RANDOM, zoo.HALVES)
        for row in in_parallel(try_engine, jobs, args.jobs):
            print(row, flush=True)
        return
    homes = [home for home in sorted(args.folder.glob("*-script-fp32")) if home.name.split("-")[0] in args.names or not args.names]  # fmt: skip
    show_mutants([row for rows in in_parallel(try_mutants, itertools.product(homes, LEAST), args.jobs) for row in rows])


if __name__ == "__main__":
    main()
