"""Cases per second against Polygraphy and against the bare calls, in one run on a GPU.

    python -m benchmarks.throughput MODELS_DIR [--only NAME ...]

Every row uses the same engine, the same fixed shapes and the same number of cases.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import torch

from benchmarks import published
from benchmarks.parts import median_seconds, nothing, time_parts
from tests import models
from tests.plans import bounds
from trtcheck import Engine
from trtcheck.cases.values import make_inputs
from trtcheck.checks.accuracy import Accuracy
from trtcheck.commands.demo.text import make_model, weights
from trtcheck.config.settings import InputRule, Settings, Target
from trtcheck.core.dtypes import DTYPES
from trtcheck.harness.engine_worker import EngineWorker
from trtcheck.harness.suite import Options, Suite
from trtcheck.runtimes import ort
from trtcheck.runtimes.tensorrt.build import build_plan, polygraphy_backend

CUDA = [(ort.CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})]
TOKENS = {"input_ids": (0, 30521), "attention_mask": (1, 1), "token_type_ids": (0, 1)}


def subjects(folder, scratch):
    """By name: the ONNX file, the shapes, and how many cases to generate."""
    paths = published.fetch(folder)
    onnx.save(models.dense(), tiny := scratch / "tiny.onnx")
    wide = make_model("(float[n,16] x) => (float[n,8192] y) { y = MatMul(x, w) }", w=weights(0, 16, 8192))
    onnx.save(wide, large := scratch / "large.onnx")
    return {
        "ResNet-18": (paths["resnet18"], {"image": (8, 3, 224, 224)}, 72),
        "MiniLM": (paths["minilm"], dict.fromkeys(TOKENS, (8, 128)), 63),
        "tiny": (tiny, {"x": (4, 8)}, 200),
        "256 MB": (large, {"x": (8192, 16)}, 1),
    }


def time_trtcheck(worker, plan, model, examples, device):
    """The accuracy check, guards on. Start-up lasts until the first case is done."""
    rules = {"x": InputRule(distributions=("normal",))} if examples < 5 else {}
    start, stamps = time.perf_counter(), []
    target = Target("subject", plan, model, Settings(reference_device=device, inputs=rules))
    suite = Suite(target, worker, Options(examples=examples))
    checked = suite.run(Accuracy(), 0, progress=lambda text: stamps.append(time.perf_counter()))
    assert checked.result.outcome == "passed", checked.result.message
    assert ("CUDA" in checked.result.reference) == (device == "auto"), checked.result.reference
    return (stamps[-1] - stamps[0]) / (len(stamps) - 1), stamps[0] - start, len(stamps) - 1, checked


def time_polygraphy(plan, model, shapes, inputs, cases, tuned):
    backend = polygraphy_backend()
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.common import TensorMetadata
    from polygraphy.comparator import Comparator, DataLoader, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    start, metadata = time.perf_counter(), TensorMetadata()
    for name, shape in shapes.items():
        metadata.add(name, inputs[name].dtype, shape)
    session = onnxruntime.InferenceSession(model, providers=CUDA if tuned else [ort.CPU])
    runners = [backend.TrtRunner(backend.engine_from_bytes(plan.read_bytes())), OnnxrtRunner(session)]
    for runner in runners:  # Comparator would start and stop them inside the timed part.
        runner.activate()
        runner.infer(inputs)
        runner.activate = runner.deactivate = lambda: None
    ready = time.perf_counter()
    G_LOGGER.module_severity = G_LOGGER.CRITICAL if tuned else G_LOGGER.INFO
    with (
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        ranges = {name: TOKENS[name] for name in shapes if name in TOKENS}
        results = Comparator.run(
            runners, DataLoader(iterations=cases, input_metadata=metadata, val_range=ranges or None)
        )
        outcome = Comparator.compare_accuracy(
            results, compare_func=SimpleCompareFunc(atol=0.1, rtol=0.1) if tuned else None
        )
    seconds = (time.perf_counter() - ready) / cases
    assert bool(outcome) or not tuned
    for runner in runners:
        type(runner).deactivate(runner)
    return seconds, ready - start, session


def bare_engine(engine, inputs):
    """TensorRT's own calls on buffers that are bound once: copy in, run, copy out."""
    context, stream = engine._plan.handle.create_execution_context(), torch.cuda.Stream()
    buffers = {name: torch.from_numpy(value).cuda() for name, value in inputs.items()}
    for name, value in inputs.items():
        context.set_input_shape(name, value.shape)
    for name, spec in engine.signature.outputs.items():
        dtype = getattr(torch, DTYPES[spec.dtype].torch)
        buffers[name] = torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device="cuda")
    for name, buffer in buffers.items():
        context.set_tensor_address(name, buffer.data_ptr())

    def call():
        with torch.cuda.stream(stream):
            for name, value in inputs.items():
                buffers[name].copy_(torch.from_numpy(value))
            context.execute_async_v3(stream.cuda_stream)
            return [buffers[name].cpu() for name in engine.signature.outputs]

    return call


def measure(name, model, shapes, examples, scratch, worker):
    plan = scratch / f"{model.stem}.engine"
    plan.write_bytes(build_plan(model, [{tensor: bounds(shape) for tensor, shape in shapes.items()}]))
    ours, our_start, cases, checked = time_trtcheck(worker, plan, model, examples, "auto")
    space, target = checked.space(), checked.target
    parts = worker.call(target, time_parts, 2 if examples < 5 else 30)
    parts["round trip to the worker"] = median_seconds(lambda: worker.call(target, nothing), 30)
    ours_cpu = time_trtcheck(worker, plan, model, examples, "cpu")[0]
    inputs = make_inputs(space, space.case(space.corner("opt")))
    default, their_start, _ = time_polygraphy(plan, model, shapes, inputs, cases, tuned=False)
    tuned, _, session = time_polygraphy(plan, model, shapes, inputs, cases, tuned=True)
    repeats = 1 if examples < 5 else 100
    engine = Engine(plan)
    with (
        engine.context() as context,
        polygraphy_backend().TrtRunner(engine._plan.handle) as runner,
    ):
        call = bare_engine(engine, inputs)
        bare = median_seconds(lambda: (call(), session.run(None, inputs)), repeats)
        run, infer = (
            median_seconds(lambda method=method: method(inputs), repeats) for method in (context.run, runner.infer)
        )
    times = " | ".join(f"{seconds * 1e3:.3g}" for seconds in (ours, ours_cpu, default, tuned, bare, run, infer))
    ratios = " | ".join(
        f"{ratio:.1f}x" for ratio in (default / ours, tuned / ours, default / ours_cpu, ours / bare, infer / run)
    )
    print(f"| {name} | {cases} | {times} | {ratios} | {our_start:.1f} | {their_start:.1f} |", flush=True)
    print(
        "  alone, in ms:",
        ", ".join(f"{part} {seconds * 1e3:.3g}" for part, seconds in parts.items()),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="*")
    args = parser.parse_args()
    assert ort.cuda_works(), "This benchmark needs onnxruntime-gpu's CUDA provider."
    print(f"{torch.cuda.get_device_name()}, {ort.label(ort.CUDA)}. Times in ms a case; start-up in s.")
    head = [
        "model", "cases", "trtcheck", "trtcheck, CPU reference", "Polygraphy default", "Polygraphy, CUDA reference",
        "bare calls", "Context.run", "TrtRunner.infer", "vs default", "vs CUDA reference", "both on CPU", "over bare",
        "vs infer", "trtcheck start-up", "Polygraphy start-up",
    ]  # fmt: skip
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    with tempfile.TemporaryDirectory() as scratch, EngineWorker() as worker:
        for name, subject in subjects(args.models, Path(scratch)).items():
            if not args.only or name in args.only:
                measure(name, *subject, Path(scratch), worker)


if __name__ == "__main__":
    main()
