"""A large model, as an engine and as a candidate.

    python -m benchmarks.scale memory      # needs a GPU
    python -m benchmarks.scale candidate

Both write a model with 4.3 GB of external data to the temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.running import in_parallel, timed_pytest
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.runtimes.tensorrt.builder import build_plan

WIDTH, LAYERS = 4096, 64


def write_engine(folder, model, profiles):
    folder.mkdir(parents=True, exist_ok=True)
    if model:
        onnx.save(model, folder / "net.onnx")
    (folder / "net.engine").write_bytes(build_plan(folder / "net.onnx", profiles))
    return folder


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


def main():
    steps = {step.__name__: step for step in (memory, candidate)}
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", nargs="+", choices=steps)
    for name in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as scratch:
            steps[name](Path(scratch))


if __name__ == "__main__":
    main()
