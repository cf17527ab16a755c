"""Large outputs, large models and many profiles.

    python -m benchmarks.scale [output] [memory] [profiles]      # needs a GPU
    python -m benchmarks.scale candidate

`memory` and `candidate` write a model with 4.3 GB of external data to the temporary folder.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.peer import CUDA
from benchmarks.running import in_parallel, timed_pytest
from tests import models
from tests.plans import bounds
from trtcheck.checks.accuracy import Accuracy
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.settings import InputRule, Settings, Target
from trtcheck.runtimes.device.gpu import Memory
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.runtimes.tensorrt.engine import EngineWithoutTorch
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker

WIDTH, LAYERS = 4096, 64


def write_engine(folder, model, profiles):
    folder.mkdir(parents=True, exist_ok=True)
    if model:
        onnx.save(model, folder / "net.onnx")
    (folder / "net.engine").write_bytes(build_plan(folder / "net.onnx", profiles))
    return folder


def bare_seconds(folder, x):
    """Copy in, run and copy out into a new array, on buffers that are bound once. Then the reference."""
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(folder / "net.onnx", providers=[("CUDAExecutionProvider", CUDA)])
    with EngineWithoutTorch(folder / "net.engine") as engine, engine.gpu.current():
        gpu, context, times = engine.gpu, engine.handle.create_execution_context(), []
        context.set_input_shape("x", x.shape)
        stream, shape = gpu.new_stream(), tuple(context.get_tensor_shape("y"))
        memory = {"x": gpu.allocate(x.nbytes, stream), "y": gpu.allocate(4 * int(np.prod(shape)), stream)}
        assert all(context.set_tensor_address(name, place.address) for name, place in memory.items())
        for _ in range(12):
            start = time.perf_counter()
            gpu.copy(memory["x"], Memory.of(x), stream)
            assert context.execute_async_v3(stream.cuda_stream)
            gpu.copy(Memory.of(np.empty(shape, np.float32)), memory["y"], stream)
            gpu.synchronize(stream)
            session.run(None, {"x": x})
            times.append(time.perf_counter() - start)
        del context
    return statistics.median(times[2:])


def output(home):
    model = make_model("(float[n,16] x) => (float[n,8192] y) { y = MatMul(x, w) }", w=weights(0, 16, 8192))
    folder, stamps = write_engine(home, model, [{"x": bounds([8192, 16])}]), []
    settings = Settings(inputs={"x": InputRule(distributions=("normal",))})
    with Worker() as worker:
        suite = Suite(
            Session(Target("net", folder / "net.engine", folder / "net.onnx", settings), worker), Options(examples=12)
        )
        result = suite.run(Accuracy(), 0, progress=lambda text: stamps.append(time.perf_counter())).result
    assert result.outcome == "passed" and "CUDA" in result.reference, result.message
    ours = statistics.median(later - earlier for earlier, later in itertools.pairwise(stamps))
    bare = bare_seconds(folder, weights(1, 8192, 16))
    print(
        f"256 MB output: {ours:.3f} s a case, the bare calls {bare:.3f} s: {ours / bare:.2f}x. Whole check {result.seconds} s"
    )


def write_large(path, damaged=False):
    """Residual layers. The weights go straight to their file, and never into one message."""
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})\n" for n in range(LAYERS))
    model = make_model(f"(float[n,{WIDTH}] h0) => (float[n,{WIDTH}] h{LAYERS}) {{ {body} }}")
    pool = weights(0, WIDTH + LAYERS, WIDTH, fan_in=16 * WIDTH)
    with path.with_suffix(".data").open("wb") as file:
        for layer in range(LAYERS):
            weight = pool[layer : layer + WIDTH] * np.float32(1.5 if damaged and layer == 7 else 1)
            tensor = model.graph.initializer.add(name=f"w{layer}", data_type=1, dims=weight.shape, data_location=1)
            for key, value in (("location", f"{path.stem}.data"), ("offset", file.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(file)
    onnx.save(model, path)
    return 4 * LAYERS * WIDTH**2


def show_large(title, run, size):
    outcomes = ", ".join(f"{result['check']} {result['outcome']}" for result in run.results)
    detects = [size for result in run.results for size in result["detects"].values()]
    print(f"{title}: {run.seconds:.0f} s, peak {run.peak / 1e9:.1f} GB, {run.peak / size:.2f}x the weights")
    print(f"    {outcomes}; {run.cases} cases; detects {detects}{run.failures}\n    {run.profile}", flush=True)


def memory(home):
    (engines := home / "engines").mkdir(parents=True)
    size = write_large(engines / "net.onnx")
    # In another process, since one that this starts would count this one's peak as its own.
    list(in_parallel(write_engine, [(engines, None, [{"h0": bounds([1, WIDTH], [4, WIDTH], [16, WIDTH])}])], 1))
    show_large("engine", timed_pytest(home / "run", engines), size)


def candidate(home):
    (engines := home / "engines").mkdir(parents=True)
    size = write_large(engines / "net.onnx")
    profile = f"{{ h0 = {{ min = [1, {WIDTH}], opt = [4, {WIDTH}], max = [16, {WIDTH}] }} }}"
    (engines / "trtcheck.toml").write_text(
        f"[engines.net]\nengine = 'other.onnx'\nonnx = 'net.onnx'\nprofiles = [{profile}]\n"
    )
    for title, words in (("candidate", ()), ("damaged candidate", ("-k", "accuracy"))):
        write_large(engines / "other.onnx", damaged=bool(words))
        show_large(title, timed_pytest(home / title, engines, *words), size)


def profiles(home):
    runs = {}
    for count in (4, 40):
        ranges = [{"x": bounds([1 + 8 * n, 8], [4 + 8 * n, 8], [16 + 8 * n, 8])} for n in range(count)]
        run = runs[count] = timed_pytest(home / f"run{count}", write_engine(home / str(count), models.dense(), ranges))
        print(f"{count} profiles: {run.seconds:.1f} s, {run.cases} cases{run.failures}\n    {run.profile}", flush=True)
    print(f"40 profiles against 4: {runs[40].seconds / runs[4].seconds:.1f}x")


def main():
    steps = {step.__name__: step for step in (memory, output, profiles, candidate)}
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(steps)}; default: all but the last")
    for name in parser.parse_args().steps or list(steps)[:-1]:
        with tempfile.TemporaryDirectory() as scratch:
            steps[name](Path(scratch))


if __name__ == "__main__":
    main()
