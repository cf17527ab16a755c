"""Whether `diff` ranks first the one block of a ViT that was made slower. Needs an idle GPU.

    python -m benchmarks.architectures export DIR vit
    python -m benchmarks.slower_block DIR [--blocks 1 4] [--html FILE]

That block's MLP gets wider, with zeros, so the model's outputs and the names of its nodes stay the same.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.running import in_parallel, run_pytest
from tests.plans import bounds, real_plan

WIDTH, TIMES = 768, 8


def widened(model, block):
    """Each MLP reads three constants of that width, and equal ones may be shared between blocks."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: constants[node.input[0]] for node in model.graph.node if node.op_type == "Identity" and node.input[0] in constants}  # fmt: skip
    uses = [(node, slot) for node in model.graph.node if node.op_type != "Identity" for slot, name in enumerate(node.input) if name in constants and WIDTH in constants[name].dims]  # fmt: skip
    for node, slot in uses[3 * block : 3 * block + 3]:
        array = numpy_helper.to_array(constants[node.input[slot]])
        padded = np.pad(array, [(0, (TIMES - 1) * size * (size == WIDTH)) for size in array.shape])
        node.input[slot] = f"{node.output[0]}_wide"
        model.graph.initializer.append(numpy_helper.from_array(padded, node.input[slot]))
    del model.graph.value_info[:]
    return model


def build(export, path, block, detailed):
    model = onnx.load(export / "net.onnx")
    onnx.save(model, path.with_suffix(".onnx"))
    profile = {"image": bounds([16, 3, 96, 96])}
    path.write_bytes(real_plan(model if block is None else widened(model, block), [profile], detailed=detailed))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--html", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home, jobs = Path(scratch), []
        for exporter, detailed, block in itertools.product(("script", "dynamo"), (True, False), args.blocks):
            name = f"{exporter}-{'detailed' if detailed else 'plain'}-block{block}.engine"
            for side, slower in (("old", None), ("new", block)):
                (home / side).mkdir(exist_ok=True)
                jobs.append((args.folder / f"vit-{exporter}-fp16", home / side / name, slower, detailed))
        list(in_parallel(build, jobs, 12))
        for side in ("old", "new"):
            run_pytest(home / f"run-{side}", home / side, "-k", "timing")
        command = [sys.executable, "-m", "trtcheck", "diff", "run-old/report", "run-new/report", "--html", "diff.html"]
        subprocess.run(command, cwd=home)
        if args.html:
            shutil.copy(home / "diff.html", args.html)


if __name__ == "__main__":
    main()
