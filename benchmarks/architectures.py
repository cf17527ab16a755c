"""Real architectures from both of torch's exporters, as FP32 and FP16: mutants caught, and false alarms.

    python -m benchmarks.architectures export DIR [--trained] [--jobs 2] [NAME ...]
    python -m benchmarks.architectures mutants DIR [--jobs 2]
    python -m benchmarks.architectures rare DIR [--jobs 2]
    python -m benchmarks.architectures itself DIR [--jobs 2]

`export` needs timm, torchvision, transformers and onnxscript. `mutants` and `rare` run on the TensorRT double in tests/.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from benchmarks import mutants, rare_mutants
from benchmarks.running import DOUBLE, first_failure, in_parallel, run_one, run_pytest
from tests.plans import bounds, double_plan
from trtcheck.config import emit
from trtcheck.config.discover import discover
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Settings, Target
from trtcheck.failures import shrink
from trtcheck.session.runner import Runner
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders

# A mutant counts if it moves an output by more than this.
LEAST = {"fp32": 0.01, "fp16": 0.03}
DETECTORS = ("yolos", "detr")
EXPORTERS = ("dynamo", "script")
PLAN = ("weight", "weight", "weight", "weight", "residual", "residual", "mask", "index", "attribute")


def export(folder, name, exporter, precision):
    """A folder with the model, an input that is typical for it, and its profile."""
    from benchmarks import zoo

    home, net = folder / f"{name}-{exporter}-{precision}", zoo.make(name)
    home.mkdir(parents=True, exist_ok=True)
    np.savez(home / "example.npz", **zoo.export(net, home / "net.onnx", exporter, precision))
    (home / "profile.json").write_text(json.dumps({name: vars(limits) for name, limits in net.profile().items()}))
    return home


def profiles_of(home):
    stored = json.loads((home / "profile.json").read_text())
    return [{name: bounds(row["min"], row["opt"], row["max"]) for name, row in stored.items()}]


def try_mutants(home, plan=PLAN):
    """A row for each mutant that is large enough. The engine has no configuration, and its name says nothing."""
    model, example = onnx.load(home / "net.onnx"), dict(np.load(home / "example.npz"))
    original, rows, engine = mutants.outputs_of(model, example), [], home / "net.engine"
    engine.write_bytes(double_plan(model, profiles_of(home)))
    with Runner(*discover([home], deep=False)) as runner:
        for number, kind in enumerate(plan):
            # Most single changes are too small to count, so each place in the plan has several tries.
            for seed in range(1 if kind == "mask" else 4):
                if not (made := mutants.mutate(model, kind, [number, seed, *home.name.encode()])):
                    break
                changed = mutants.outputs_of(made[0], example)
                if not changed or [array.shape for array in changed] != [array.shape for array in original]:
                    continue
                size = mutants.size_of(changed, original, in_any_order=home.name.startswith(DETECTORS))
                if size > LEAST[home.name[-4:]]:
                    engine.write_bytes(double_plan(made[0], profiles_of(home)))
                    caught = first_failure(runner) is not None
                    rows.append({"model": home.name, "kind": kind, "what": made[1], "size": size, "caught": caught})
                    break
    engine.unlink()
    return rows


def try_rare(home):
    """A row for each mutant that is wrong only at one size, in one branch or under one kind of padding.

    Each goes through the whole of `accuracy`, with its time limits, a new seed and no memory of other runs.
    """
    shrink.SECONDS, rows = 0, []
    example, profiles = dict(np.load(home / "example.npz")), profiles_of(home)
    made = rare_mutants.every(onnx.load(home / "net.onnx"), example, profiles[0], home.name)
    with Worker() as worker:
        for kind, what, mutant, size in made:
            if size > LEAST[home.name[-4:]]:
                with tempfile.TemporaryDirectory() as scratch:
                    (engine := Path(scratch, "net.engine")).write_bytes(double_plan(mutant, profiles))
                    target, folders = Target("net", engine, home / "net.onnx"), Folders(*[Path(scratch, "state")] * 3)
                    result = run_one(worker, target, "accuracy", seed=zlib.crc32(what.encode()), folders=folders)
                caught = "is wrong" in result.headline
                rows.append({"model": home.name, "kind": kind, "what": what, "size": size, "caught": caught})
    return rows


def try_itself(home):
    """Every check, with the model as its own candidate and only its profile given."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(engine="copy.onnx", onnx=str(home / "net.onnx"), profiles=ranges(profiles_of(home)))
        Path(scratch, "copy.onnx").write_bytes((home / "net.onnx").read_bytes())
        Path(scratch, "trtcheck.toml").write_text("\n".join(emit.table("net", settings)))
        results = run_pytest(Path(scratch), scratch, "--trt-seed=1")
    counts = sum((Counter(result["counts"]) for result in results), Counter())
    return {
        "model": home.name,
        "failures": [result["message"] for result in results if result["outcome"] == "failed"],
        "counted": counts["ok"] / max(counts.total(), 1),
        "sizes": min(
            (row["tried"] / row["valid"] for result in results for row in result["sizes"].values()), default=1
        ),
        "remarks": [text for result in results for text in result["unexercised"]],
    }


def _accuracy(target, home):
    with Worker() as worker:
        folders = Folders(home / "golden", home / "examples", home / "failures")
        result = run_one(worker, target, "accuracy", examples=20, seed=1, folders=folders)
    shown = ("outcome", "message", "counts", "is_unchecked", "runtime", "reference", "seconds")
    return {
        "model": home.name,
        **{key: getattr(result, key) for key in shown},
        "error": max(result.coverage.typical_error.values(), default=0),
        "detects": result.coverage.least_sensitive if result.coverage.detects else None,
    }


def show_mutants(rows):
    print("| Mutants | TF32, over 1% | FP16, over 3% |\n|---|---|---|")
    groups = {kind: [row for row in rows if row["kind"] == kind] for kind in sorted({row["kind"] for row in rows})}
    groups["under twice that size"] = [row for row in rows if row["size"] < 2 * LEAST[row["model"][-4:]]]
    groups["of trained models"] = [row for row in rows if row["model"].startswith("trained")]
    for title, group in {**groups, "**all**": rows}.items():
        cells = ([row["caught"] for row in group if row["model"].endswith(precision)] for precision in LEAST)
        print(f"| {title} | {' | '.join(f'{sum(cell)} of {len(cell)}' for cell in cells)} |")
    for row in rows:
        if not row["caught"]:
            print(f"missed: {row['model']}, {row['kind']} {row['what']}, {row['size']:.1%}")
    return sum(row["caught"] for row in rows) >= 0.99 * len(rows)


def show_itself(rows):
    print(f"{sum(not row['failures'] for row in rows)} of {len(rows)} models pass every check.")
    print(f"The least share of a model's cases that counted: {min(row['counted'] for row in rows):.1%}")
    print(f"{sum(row['sizes'] == 1 for row in rows)} had every size tried.")
    for row in rows:
        if row["failures"] or row["remarks"] or row["counted"] < 0.9 or row["sizes"] < 1:
            print(f"{row['model']}: {row['counted']:.0%} counted, {row['sizes']:.0%} of the sizes")
            print(*row["failures"], *row["remarks"], sep="\n")
    return all(not row["failures"] and row["counted"] >= 0.9 for row in rows)


STEPS = {
    "mutants": (try_mutants, show_mutants),
    "rare": (try_rare, show_mutants),
    "itself": (try_itself, show_itself),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=("export", *STEPS))
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--trained", action="store_true", help="also fetch trained models from Hugging Face")
    parser.add_argument("--exporter", choices=EXPORTERS, help="default: both")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_intermixed_args()
    if args.step == "export":
        from benchmarks import zoo

        names = args.names or [*zoo.RANDOM, *(zoo.TRAINED if args.trained else ())]
        jobs = itertools.product([args.folder], names, [args.exporter] if args.exporter else EXPORTERS, LEAST)
        print(f"{len(list(in_parallel(export, jobs, args.jobs)))} models are in {args.folder}.")
        return
    homes = [path.parent for path in sorted(args.folder.glob("*/profile.json"))]
    homes = [(home,) for home in homes if not args.names or any(name in home.name for name in args.names)]
    if args.step in ("mutants", "rare"):
        sys.path.insert(0, DOUBLE)
        os.environ["TRTCHECK_TENSORRT"] = "tensorrt"
    (attempt, show), rows = STEPS[args.step], []
    with (args.folder / f"{args.step}.jsonl").open("a") as log:
        for found in in_parallel(attempt, homes, args.jobs):
            rows += found if isinstance(found, list) else [found]
            print(json.dumps(found), file=log, flush=True)
    is_met = show(sorted(rows, key=lambda row: row["model"]))
    sys.exit(not is_met or not len({row["model"] for row in rows}) >= len(homes) > 0)


if __name__ == "__main__":
    main()
