"""The upgrade of docs/upgrades.md, step by step, between two installed versions of TensorRT. Needs an idle GPU.

    python -m benchmarks.architectures export DIR --exporter script vit
    python -m benchmarks.upgrade DIR --old-python OLD/bin/python --modelopt-python MODELOPT/bin/python

It starts from float32 files and the logs of TensorRT 10's trtexec. The old Python needs trtcheck too.
Without one, it only builds, records and checks under this one.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from trtcheck.cli.common import program
from trtcheck.cli.demo import models as demo

LOG = "&&&& RUNNING TensorRT.trtexec [TensorRT v101601] [b11] # trtexec --onnx={0}.onnx --saveEngine={0}.engine {1}\n"
FLAGS = {
    "vit": "--fp16 --builderOptimizationLevel=4 --memPoolSize=workspace:2G --profilingVerbosity=detailed "
    "--minShapes=image:1x3x96x96 --optShapes=image:4x3x96x96 --maxShapes=image:8x3x96x96",
    "detector": "--minShapes=features:1x8 --optShapes=features:40x8 --maxShapes=features:300x8",
}
PYTEST = "pytest -q --trt-examples=10 --engine-dir"


def write_sources(export, folder):
    folder.mkdir()
    shutil.copy(export / "net.onnx", folder / "vit.onnx")
    onnx.save(demo.detector(), folder / "detector.onnx")
    (folder / "build.log").write_text("".join(LOG.format(*entry) for entry in FLAGS.items()))
    tables = (f"[engines.{name}]\nengine = '{name}.engine'\nbuild.trtexec = 'build.log'\n" for name in FLAGS)
    (folder / "trtcheck.toml").write_text("".join(tables))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--old-python", type=program)
    parser.add_argument("--modelopt-python", type=program, required=True)
    args = parser.parse_args()
    old, new, build = args.old_python, sys.executable, f"trtcheck build --modelopt-python {args.modelopt_python}"
    with tempfile.TemporaryDirectory() as home:
        Path(home, "pytest.ini").touch()
        write_sources(args.folder / "vit-script-fp32", Path(home, "sources"))
        across = [
            (old, f"{build} sources --out engines"),
            (old, f"{PYTEST}=engines --trt-update-golden --trt-update-timings --trt-report=before"),
            (new, f"{PYTEST}=engines -k signature"),
            (new, f"{build} sources --dry-run"),
            (new, f"{build} sources --out rebuilt"),
            (new, f"{PYTEST}=rebuilt --trt-strict --trt-report=after"),
            (new, "trtcheck diff before after"),
            *(
                (new, f"trtcheck bench engines/{name}.engine rebuilt/{name}.engine --old-python {old}")
                for name in FLAGS
            ),
        ]
        accept = [
            (new, f"{PYTEST}=rebuilt -k vit --trt-update-golden --trt-update-timings"),
            (new, f"{PYTEST}=rebuilt -k vit --trt-strict"),
        ]
        for python, command in [*(across if old else [(new, f"{build} sources --out rebuilt")]), *accept]:
            print(f"\n{'old' if python == old else 'new'}$ {command}", flush=True)
            print(f"Exit code {subprocess.run([python, '-m', *command.split()], cwd=home).returncode}", flush=True)


if __name__ == "__main__":
    main()
