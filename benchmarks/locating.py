"""How many builds `trtcheck locate` needs for one altered weight in a published model, as a candidate.

python -m benchmarks.locating MODELS_DIR
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks import published
from benchmarks.running import run_pytest
from trtcheck.graph.cut import label


def main():
    for name, path in published.fetch(Path(sys.argv[1])).items():
        model = onnx.load(path)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        weighted = [
            node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in tensors
        ]
        node = weighted[len(weighted) * 2 // 3]
        tensor = tensors[node.input[1]]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.2, tensor.name))
        with tempfile.TemporaryDirectory() as scratch:
            (engines := Path(scratch, "engines")).mkdir()
            onnx.save(model, engines / "altered.onnx")
            (engines / "trtcheck.toml").write_text(
                f"[engines.{name}]\nengine = 'altered.onnx'\nonnx = '{path.resolve()}'\n"
            )
            (result,) = run_pytest(Path(scratch), engines, "-k", "accuracy", "--trt-seed=0")
            command = [sys.executable, "-m", "trtcheck", "locate", Path(scratch, "report", result["bundle"])]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        print(f"{name}: altered {label(node)}\n{text[text.index('The smallest') : text.index('It is in')]}", flush=True)


if __name__ == "__main__":
    main()
