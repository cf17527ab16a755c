"""Two real faults of TensorRT-RTX, each placed and cured. Needs a GPU, torch, transformers and onnx-graphsurgeon.

    python -m benchmarks.faults DIR [--limit 600] [--method NAME] [segformer] [wav2vec2]

For each, `trtcheck layers`, trtcheck's bisection and Polygraphy's `debug reduce` start at the same time, beside `locate`.
"""

import argparse
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import shipped
from tests.plans import bounds

# By name: the profile, and the shape of a call that goes wrong.
FAULTS = {
    "segformer": (shipped.PROFILES["segformer"]["x"], [2, 3, 512, 512]),
    "wav2vec2": (bounds([1, 1600], [1, 8000], [2, 16000]), [1, 2960]),
}
# This one shows with fixed shapes too, which Polygraphy does better with.
STATIC = "segformer"


def export_wav2vec2(path):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x).logits

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    sizes |= {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(attn_implementation="eager", **sizes))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch", 1: "samples"}}}
        example = torch.randn(1, *FAULTS["wav2vec2"][0].opt[1:])
        torch.onnx.export(Logits(model).eval(), (example,), path, dynamo=False, opset_version=17, **names)


def bisect(folder):
    """What `locate` does where it cannot see the layers."""
    from trtcheck.building.recipe import recipe_of
    from trtcheck.cli.locate.pieces import Locator
    from trtcheck.config.discover import discover
    from trtcheck.failures.replaying import cases_of
    from trtcheck.graph.cut import label
    from trtcheck.session.session import Session
    from trtcheck.session.worker import Worker
    from trtcheck.store import bundles

    with Worker() as worker, tempfile.TemporaryDirectory() as scratch:
        session = Session(*discover([Path("engines")]), worker)
        cases = cases_of(session, folder, bundles.read(folder))
        piece = Locator(session, recipe_of(session), cases, Path(scratch), {}).bisect()
    print(f"{len(piece.nodes)} nodes, up to {label(piece.nodes[-1])}")


def check_piece(name):
    """The check of `debug reduce`. `polygraphy run` cannot build for a data-centre card, and its API is quicker."""
    sys.modules["torch"] = None
    from polygraphy.backend import onnxrt, trt
    from polygraphy.comparator import Comparator, CosineSimilarityCompareFunc

    limits, failing = FAULTS[name]

    def config(builder, network):
        import tensorrt_rtx

        profiles = None if name == STATIC else [trt.Profile().add("x", limits.min, limits.opt, limits.max)]
        made = trt.CreateConfig(tf32=True, profiles=profiles)(builder, network)
        made.num_compute_capabilities = 1
        made.set_compute_capability(tensorrt_rtx.ComputeCapability.CURRENT, 0)
        return made

    engine = trt.EngineFromNetwork(trt.NetworkFromOnnxPath("polygraphy_debug.onnx", strongly_typed=True), config)
    runners = [trt.TrtRunner(engine), onnxrt.OnnxrtRunner(onnxrt.SessionFromOnnx("polygraphy_debug.onnx"))]
    results = Comparator.run(runners, [{"x": np.random.default_rng(0).standard_normal(failing, "f4")}])
    agree = Comparator.compare_accuracy(results, compare_func=CosineSimilarityCompareFunc(0.9998))  # That is 2%.
    sys.exit(0 if agree else 3)


def polygraphy(name):
    """It only looks for the piece's end, which halves its work."""
    tool = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
    fold = [*tool, "surgeon", "sanitize", "engines/net.onnx", "--fold-constants", "-o", "folded.onnx"]
    if name == STATIC:
        fold += ["--override-input-shapes", f"x:{FAULTS[name][1]}".replace(" ", "")]
    options = ["-o", "reduced.onnx", "--mode=bisect", "--no-reduce-inputs", "--fail-code=3", "--show-output"]
    check = [sys.executable, "-c", f"from benchmarks.faults import check_piece; check_piece({name!r})"]
    return ["sh", "-c", f"{shlex.join(fold)} && exec {shlex.join([*tool, 'debug', 'reduce', 'folded.onnx', *options, '--check', *check])}"]  # fmt: skip


def timed(command, path, limit):
    start = time.perf_counter()
    with path.open("w+") as log:
        environment = {"POLYGRAPHY_USE_TENSORRT_RTX": "1", "PYTHONUNBUFFERED": "1"}
        environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        subprocess.run(
            ["timeout", str(limit), *command], cwd=path.parent, env=os.environ | environment, stdout=log, stderr=log
        )
        log.seek(0)
        return time.perf_counter() - start, log.read()


def measure(home, name, limit, methods):
    from benchmarks.running import run_pytest
    from trtcheck.runtimes.tensorrt.builder import build_plan

    (engines := home / "engines").mkdir(parents=True, exist_ok=True)
    if not (engines / "net.onnx").exists():
        (export_wav2vec2 if name == "wav2vec2" else functools.partial(shipped.export, name))(engines / "net.onnx")
    # A run by itself seldom makes wav2vec2's first call at one of its few wrong lengths.
    np.save(engines / "failing.npy", np.random.default_rng(0).standard_normal(FAULTS[name][1], "f4"))
    (engines / "trtcheck.toml").write_text("[engines.net]\nsamples = 'failing.npy'\ncopy_samples = true\n")
    (engines / "net.engine").write_bytes(build_plan(engines / "net.onnx", [{"x": FAULTS[name][0]}]))
    (home / "conftest.py").write_text("from trtcheck.failures import shrink\nshrink.SECONDS = 0\n")  # It is the sample.
    start = time.perf_counter()
    result = run_pytest(home, engines, "--trt-seed=1", "-x", "-k", "accuracy or sequence")[-1]
    print(f"{name}, after {time.perf_counter() - start:.0f} s: {result['message']}", flush=True)
    bundle, ours = home / "report" / result["bundle"], [sys.executable, "-m", "trtcheck"]
    commands = {
        "layers": ([*ours, "layers", bundle], "building a twin"),
        "bisection": ([sys.executable, "-c", f"from benchmarks.faults import *; bisect(Path({str(bundle)!r}))"], "^build "),
        "debug reduce": (polygraphy(name), "RUNNING \\| Iteration"),
        "locate": ([*ours, "locate", bundle], "building a twin|^build |^try "),
    }  # fmt: skip
    commands = {title: command for title, command in commands.items() if not methods or title in methods}
    with ThreadPoolExecutor(len(commands)) as threads:
        runs = {
            title: threads.submit(timed, command, home / f"{title}.log", limit)
            for title, (command, _) in commands.items()
        }
        for title, run in runs.items():
            seconds, text = run.result()
            builds = len(re.findall(commands[title][1], text, re.MULTILINE))
            print(f"| {name} | {title} | {builds} | {'over ' * (seconds > limit)}{seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="it gets each command's output")
    parser.add_argument("names", nargs="*", help="default: both")
    parser.add_argument("--limit", type=int, default=600, help="seconds for each command")
    parser.add_argument("--method", action="append", help="repeatable; default: all four")
    args = parser.parse_intermixed_args()
    print("| Fault | Method | Builds | Seconds |\n|---|---|---|---|")
    for name in args.names or FAULTS:
        measure(args.folder / name, name, args.limit, args.method)


if __name__ == "__main__":
    main()
