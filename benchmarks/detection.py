"""How many planted faults trtcheck and Polygraphy catch, and how many honest engines they reject.

    python -m benchmarks.detection [--seeds 4] [--jobs 2]

It needs no GPU: the engines are plans for the TensorRT double in tests/.
"""

import argparse
import bisect
import dataclasses
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import planted
from benchmarks.running import DOUBLE, run_pytest, widened

TOLERANCES = [10.0**power * step for power in range(-5, 2) for step in (1, 3)]
COSINES = [1 - 10.0**power * step for power in range(-7, 0) for step in (1, 3)]
RANGES = {"input_ids": (0, 99), "attention_mask": (0, 1)}


def trtcheck_reds(engines, seed, home, checks="not timing"):
    """Each engine that a run fails, with the message. No earlier failure is known to it."""
    environment = {"PYTHONPATH": DOUBLE, "TRTCHECK_TENSORRT": "tensorrt"}
    results = run_pytest(home, engines, f"--trt-seed={seed}", "-k", checks, **environment)
    reds = {result["engine"]: result["message"] for result in reversed(results) if result["outcome"] == "failed"}
    assert not any("cannot run" in message or "cannot be loaded" in message for message in reds.values()), reds
    return reds


def polygraphy_runs(engines, name, seed):
    """Pairs of the engine's and the reference's results, three for each profile's min, opt and max."""
    import onnxruntime
    from polygraphy.common import TensorMetadata
    from polygraphy.comparator import DataLoader, IterationResult
    from polygraphy.logger import G_LOGGER

    from trtcheck import Engine
    from trtcheck.core import DTYPES

    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    model = widened(engines / f"{name}.onnx")
    reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    with Engine(engines / f"{name}.engine") as engine:
        for profile in engine.profiles:
            context = engine.context(profile)
            for corner in ("min", "opt", "max"):
                metadata, ranges = TensorMetadata(), {}
                for tensor, spec in engine.signature.inputs.items():
                    metadata.add(tensor, DTYPES[spec.dtype].numpy, getattr(profile.bounds[tensor], corner))
                    ranges[tensor] = RANGES.get(tensor, (0, 1) if spec.dtype == "bool" else (-3, 3))
                for inputs in map(dict, DataLoader(seed, 3, metadata, ranges)):
                    if "attention_mask" in inputs:
                        inputs["attention_mask"][:, 0] = 1  # A row with no token at all is no valid input.
                    got = context.run(inputs)
                    wanted = dict(zip(got, reference.run(list(got), inputs), strict=True))
                    yield IterationResult(got, runner_name="engine"), IterationResult(wanted, runner_name="reference")


def polygraphy_levels(engines, name, seed):
    """For each of its two comparisons, how many of the settings fail the engine. They run from strict to lax."""
    from polygraphy.comparator import CosineSimilarityCompareFunc, SimpleCompareFunc

    pairs = list(polygraphy_runs(engines, name, seed))
    ladders = (
        [SimpleCompareFunc(atol=tolerance, rtol=tolerance) for tolerance in TOLERANCES],
        [CosineSimilarityCompareFunc(least) for least in COSINES],
    )
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            bisect.bisect_left(ladder, True, key=lambda compare: all(all(compare(*pair).values()) for pair in pairs))
            for ladder in ladders
        ]


def at_its_best(levels, subjects):
    """Reds by engine, with the setting for each precision that makes the fewest mistakes on these very engines.

    The faulty engines are TF32. Honest FP16 engines share their setting, since both keep 10 bits.
    """

    def precision(name):
        told = re.search(r'precision = "(\w+)"', subjects[name].settings)
        return {"fp16": "tf32"}.get(told[1], told[1]) if told else "tf32"

    reds = Counter()
    for group in {precision(name) for name in subjects}:
        runs = [(name, level) for (name, _), level in levels.items() if precision(name) == group]

        def mistakes(setting, runs=runs):
            return sum((level > setting) == (subjects[name].group == "honest") for name, level in runs)

        best = min(range(len(TOLERANCES)), key=mistakes)
        reds.update(name for name, level in runs if level > best)
    return reds


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    sys.path.insert(0, DOUBLE)
    os.environ["TRTCHECK_TENSORRT"] = "tensorrt"
    subjects, seeds = {**planted.faults(), **planted.honest()}, range(1, args.seeds + 1)
    # With no underscore, a name tells no precision either.
    untold = {
        name.replace("_", ""): dataclasses.replace(subject, settings=re.sub("precision = .*", "", subject.settings))
        for name, subject in subjects.items()
        if subject.group == "honest"
    }
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        planted.write_folder(engines := Path(scratch, "engines"), subjects)
        planted.write_folder(others := Path(scratch, "untold"), untold)
        unconfigured = threads.submit(trtcheck_reds, others, 1, Path(scratch, "home"), "accuracy")
        ours = list(threads.map(lambda seed: trtcheck_reds(engines, seed, Path(scratch, str(seed))), seeds))
        levels = {(name, seed): polygraphy_levels(engines, name, seed) for name in subjects for seed in seeds}
    groups = {}
    for name, subject in subjects.items():
        groups.setdefault(subject.group, []).append(name)
    honest = groups.pop("honest")
    faulty = [name for names in groups.values() for name in names]
    columns = [Counter(name for reds in ours for name in reds)]
    columns += [at_its_best({key: pair[kind] for key, pair in levels.items()}, subjects) for kind in range(2)]
    print(
        f"| Red, over {len(seeds)} seeds | trtcheck | Polygraphy, tolerances | Polygraphy, cosine |\n|---|---|---|---|"
    )
    for title, names in {**groups, "**all faults**": faulty, "**honest**": honest}.items():
        shares = (sum(column[name] for name in names) / (len(names) * len(seeds)) for column in columns)
        print(f"| {title} ({len(names)}) | {' | '.join(f'{share:.1%}' for share in shares)} |")
    for seed, reds in zip(seeds, ours, strict=True):
        for name in subjects:
            if (name in reds) == (name in honest):
                print(f"seed {seed}: {reds.get(name) or f'missed {name}'}")
    hinted = [name for name, message in unconfigured.result().items() if "set precision" in message]
    print(
        f"Honest engines that fail when not told their precision: {sorted(unconfigured.result())}; with a hint: {hinted}"
    )


if __name__ == "__main__":
    main()
