"""The upgrade of docs/upgrades.md, step by step, between two installed versions of TensorRT. Needs an idle GPU.

pip install --target old tensorrt-rtx==1.4.0.76
pip install --target new tensorrt-rtx==1.6.1.120
python -m benchmarks.upgrade old new
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = """
import pathlib, onnx
from tests import models, plans
from trtcheck.commands.demo import models as demo, text
(folder := pathlib.Path("engines")).mkdir()
for name, model, profile in (
    ("encoder", text.narrowed(demo.encoder(), "float16"), models.TOKENS),
    ("detector", demo.detector(), models.ANCHORS),
):
    (folder / f"{name}.engine").write_bytes(plans.real_plan(model, [profile]))
    onnx.save(model, folder / f"{name}.onnx")
"""
PYTEST = "pytest -q --trt-examples=10 --engine-dir"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:

        def python(site, *words):
            path = os.pathsep.join(map(str, (site.resolve(), Path(__file__).parents[1])))
            return subprocess.run([sys.executable, *words], cwd=home, env={**os.environ, "PYTHONPATH": path}).returncode

        Path(home, "pytest.ini").touch()
        assert not python(args.old, "-c", BUILD)
        for site, command in (
            (args.old, f"{PYTEST}=engines --trt-update-golden --trt-update-timings --trt-report=before"),
            (args.new, f"{PYTEST}=engines"),
            (args.new, "trtcheck build engines --out rebuilt"),
            (args.new, f"{PYTEST}=rebuilt --trt-strict --trt-report=after"),
            (args.new, "trtcheck diff before after"),
        ):
            print(f"\n{site.name}$ {command}", flush=True)
            print(f"Exit code {python(site, '-m', *command.split())}", flush=True)


if __name__ == "__main__":
    main()
