"""What needs no GPU: storing goldens, the memory of a comparison and of many samples, and pytest's start.

python -m benchmarks.host
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import onnx

from benchmarks.running import timed_pytest
from trtcheck import assert_matches
from trtcheck.cli.demo.models import make_model
from trtcheck.core import tensors
from trtcheck.store import goldens


def median_seconds(call, count):
    """After two calls that do not count."""
    return statistics.median(timeit.repeat(call, number=1, repeat=count + 2)[2:])


def storage(folder):
    from polygraphy.json import load_json, save_json
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    data = {f"0/{n}": np.random.default_rng(n).random(2**18 * 25, np.float32) for n in range(4)}

    def ours():
        encoded = tensors.encode(data)
        blob = goldens.blob_for("outputs", encoded)
        goldens.write(folder, "m", b"{}", {blob.file: encoded})
        return tensors.decode(blob.read(folder / "m"), folder)

    def theirs():
        save_json(data, str(folder / "m.json"))
        return load_json(str(folder / "m.json"))

    fast, slow = median_seconds(ours, 3), median_seconds(theirs, 3)
    print(
        f"100 MB written and read: {fast:.2f} s with checksums and fsync, Polygraphy's JSON {slow:.2f} s: {slow / fast:.1f}x"
    )
    encoded = tensors.encode(data)
    blob = goldens.blob_for("outputs", encoded)
    parts = {
        "encoding": lambda: tensors.encode(data),
        "checksum": lambda: goldens.blob_for("outputs", encoded),
        "writing with fsync": lambda: goldens.write(folder, "m", b"{}", {blob.file: encoded}),
        "reading with checksum": lambda: blob.read(folder / "m"),
        "decoding": lambda: tensors.decode(encoded, folder),
    }
    print("  alone, in s:", ", ".join(f"{name} {median_seconds(call, 3):.2f}" for name, call in parts.items()))


def comparison(megabytes):
    wanted = np.tile(np.random.default_rng(0).standard_normal((256, 1024), np.float32), (megabytes, 1))
    shares = []
    for error in (1e-5, 1.0):
        got = wanted + np.float32(error)
        tracemalloc.start()
        with contextlib.suppress(AssertionError):
            assert_matches({"y": got}, {"y": wanted})
        shares.append(tracemalloc.get_traced_memory()[1] / (got.nbytes + wanted.nbytes))
        tracemalloc.stop()
    print(
        f"Comparing two tensors of {megabytes} MB takes {shares[0]:.3f} of their size again to pass, {shares[1]:.2f} to fail"
    )


def streaming(folder):
    """Each sample becomes an image of 600 kB, so 10,000 would take 6 GB if they were kept."""
    (engines := folder / "engines").mkdir(parents=True)
    graph = "(float[1,3,224,224] x) => (float[1,3,1,1] y) { y = GlobalMaxPool(x) }"
    onnx.save(make_model(graph), engines / "m.onnx")
    (engines / "prep.py").write_text(
        "import numpy as np\ndef load(path): return np.full((3, 224, 224), int(path.stem))"
    )
    table = "engine = 'm.onnx'\nonnx = 'm.onnx'\nsamples = 'files'\npreprocess = 'prep.py:load'\nmetrics.cosine = 0.9"
    (engines / "trtcheck.toml").write_text(f"[engines.m]\n{table}")
    (engines / "files").mkdir()
    peaks = []
    for count in (100, 10_000):
        for number in range(count):
            (engines / f"files/{number}.txt").touch()
        run = timed_pytest(folder / str(count), engines, "-k", "quality", watched=False)
        assert run.cases == count and not run.failures
        peaks.append(run.peak)
    print(f"quality on 10,000 samples takes {peaks[1] / peaks[0]:.2f} times the memory of 100, and {run.seconds:.0f} s")


def start(folder):
    (folder / "test_one.py").write_text("def test_one(): pass")
    times = {(): [], ("-p", "no:trtcheck"): []}
    for _ in range(40):
        for words, samples in times.items():
            begin = time.perf_counter()
            subprocess.run([sys.executable, "-m", "pytest", "-q", *words], cwd=folder, check=True, capture_output=True)
            samples.append(time.perf_counter() - begin)
    ratio = statistics.median(with_it / without for with_it, without in zip(*times.values(), strict=True))
    print(f"pytest on one test takes {ratio - 1:+.1%} with the idle plugin")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        storage(Path(scratch))
        comparison(256)
        comparison(2560)
        start(Path(scratch))
        streaming(Path(scratch, "streaming"))
