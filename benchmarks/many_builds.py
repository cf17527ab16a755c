"""How the time of `trtcheck build` grows with the number of engines.

    python -m benchmarks.many_builds

The engines share one trtexec log. A command that writes a few bytes takes the builder's place, so that what is
measured is trtcheck's own work.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trtcheck.cli.demo.models import make_model

LINE = (
    "&&&& PASSED TensorRT.trtexec [TensorRT v100300] # trtexec --onnx={0}.onnx --saveEngine={0}.engine --shapes=x:4x8\n"
)
TABLE = "[engines.{0}]\nengine = '{0}.engine'\nbuild.trtexec = 'build.log'\nbuild.command = ['cp', 'build.log', '{{engine}}']\n"


def seconds(count):
    with tempfile.TemporaryDirectory() as home:
        (folder := Path(home, "engines")).mkdir()
        names = [f"m{number}" for number in range(count)]
        for name in names:
            model = make_model("(float[n,8] x) => (float[n,8] y) { y = Tanh(x) }")
            (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        (folder / "build.log").write_text("".join(map(LINE.format, names)))
        (folder / "trtcheck.toml").write_text("".join(map(TABLE.format, names)))
        start = time.perf_counter()
        words = [sys.executable, "-m", "trtcheck", "build", "engines", "--out", "new"]
        subprocess.run(words, cwd=home, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


if __name__ == "__main__":
    few, many = (min(seconds(count) for _ in range(3)) for count in (20, 200))
    print(f"20 engines: {few:.1f} s. 200 engines: {many:.1f} s, or {many / few:.1f} times as long.")
