"""What needs no GPU: storing goldens, the memory of a comparison, and pytest's start.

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

from trtcheck import assert_matches
from trtcheck.core import tensors
from trtcheck.records import golden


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
        blob = golden.blob_for("outputs", encoded)
        golden.write(folder, "m", b"{}", {blob.file: encoded})
        return tensors.decode(blob.read(folder / "m"), folder)

    def theirs():
        save_json(data, str(folder / "m.json"))
        return load_json(str(folder / "m.json"))

    fast, slow = median_seconds(ours, 3), median_seconds(theirs, 3)
    print(
        f"100 MB written and read: {fast:.2f} s with checksums and fsync, Polygraphy's JSON {slow:.2f} s: {slow / fast:.1f}x"
    )
    encoded = tensors.encode(data)
    blob = golden.blob_for("outputs", encoded)
    parts = {
        "encoding": lambda: tensors.encode(data),
        "checksum": lambda: golden.blob_for("outputs", encoded),
        "writing with fsync": lambda: golden.write(folder, "m", b"{}", {blob.file: encoded}),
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
