"""How many planted faults trtcheck and Polygraphy catch, and how many honest engines they reject.

    python -m benchmarks.detection [--seeds 20] [--jobs 2]

It needs no GPU: the engines are plans for the TensorRT double in tests/.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import planted
from benchmarks.running import run_pytest

DOUBLE = str(Path(__file__).parents[1] / "tests" / "double")
TOLERANCES = [10.0**power * step for power in range(-5, 2) for step in (1, 3)]


def trtcheck_reds(engines, seed, home):
    """Each engine that a run with default settings fails, with the message. No earlier failure is known to it."""
    environment = {"PYTHONPATH": DOUBLE, "TRTCHECK_TENSORRT": "tensorrt"}
    results = run_pytest(home, engines, f"--trt-seed={seed}", "-k", "not timing", **environment)
    reds = {result["engine"]: result["message"] for result in reversed(results) if result["outcome"] == "failed"}
    assert not any("cannot run" in message or "cannot be loaded" in message for message in reds.values()), reds
    return reds


def polygraphy_reds(engines, name, seed, corner, tolerances):
    """For each tolerance, whether Polygraphy's comparison of one generated input fails."""
    import onnxruntime
    from polygraphy.common import TensorMetadata
    from polygraphy.comparator import DataLoader, IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    from trtcheck import Engine
    from trtcheck.core.dtypes import DTYPES
    from trtcheck.graph.model import load
    from trtcheck.graph.widen import widen

    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    widen(model := load(engines / f"{name}.onnx"))
    reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    with Engine(engines / f"{name}.engine") as engine:
        metadata = TensorMetadata()
        for tensor, spec in engine.signature.inputs.items():
            metadata.add(tensor, DTYPES[spec.dtype].numpy, getattr(engine.profiles[0].bounds[tensor], corner))
        inputs = dict(DataLoader(seed=seed, input_metadata=metadata)[0])
        got = engine.context().run(inputs)
    wanted = dict(zip(got, reference.run(list(got), inputs), strict=True))
    pair = IterationResult(got, runner_name="engine"), IterationResult(wanted, runner_name="reference")
    return [not all(SimpleCompareFunc(atol=tolerance, rtol=tolerance)(*pair).values()) for tolerance in tolerances]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    sys.path.insert(0, DOUBLE)
    os.environ["TRTCHECK_TENSORRT"] = "tensorrt"
    subjects, seeds = {**planted.faults(), **planted.honest()}, range(1, args.seeds + 1)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        planted.write_folder(engines := Path(scratch, "engines"), subjects)
        ours = list(threads.map(lambda seed: trtcheck_reds(engines, seed, Path(scratch, str(seed))), seeds))
        default, swept = Counter(), [Counter() for _ in TOLERANCES]
        for name in subjects:
            for seed in seeds:
                default[name] += polygraphy_reds(engines, name, seed, "min", [1e-5])[0]
                for counter, red in zip(swept, polygraphy_reds(engines, name, seed, "opt", TOLERANCES), strict=True):
                    counter[name] += red
    groups = {}
    for name, subject in subjects.items():
        groups.setdefault(subject.group, []).append(name)
    honest = groups.pop("honest")
    faulty = [name for names in groups.values() for name in names]

    def share(counter, names):
        return sum(counter[name] for name in names) / (len(names) * len(seeds))

    best = max(range(len(swept)), key=lambda index: share(swept[index], faulty) - share(swept[index], honest))
    columns = [Counter(name for reds in ours for name in reds), default, swept[best]]
    print(
        f"| Red, over {len(seeds)} seeds | trtcheck | Polygraphy, defaults | Polygraphy, opt shape, tolerance {TOLERANCES[best]:g} |"
    )
    print("|---|---|---|---|")
    for title, names in {**groups, "**all faults**": faulty, "**honest**": honest}.items():
        print(f"| {title} ({len(names)}) | {' | '.join(f'{share(column, names):.1%}' for column in columns)} |")
    for seed, reds in zip(seeds, ours, strict=True):
        for name in subjects:
            if (name in reds) == (name in honest):
                print(f"seed {seed}: {reds.get(name) or f'missed {name}'}")


if __name__ == "__main__":
    main()
