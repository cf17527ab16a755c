"""What Model Optimizer needs of its environment and of a graph."""

import sys

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck import Reference
from trtcheck.cli.demo.models import make_model, weights

SHAPES = "--shapes=x:16x8"


@pytest.fixture
def build(engines, configure, cli):
    def run(model, flags, python, settings=""):
        onnx.save(model, engines / "m.onnx")
        configure(f"engine = 'm.engine'\nbuild.trtexec = '{flags}'\n{settings}")
        return cli("build", "engines", "--out", "new", "--modelopt-python", python)

    return run


@pytest.fixture
def stand_in(tmp_path):
    """A Python whose Model Optimizer only says that it was started."""

    def make(version, tensorrt=""):
        (package := tmp_path / "site/modelopt/onnx").mkdir(parents=True)
        (package.parent / "__init__.py").write_text(f"__version__ = {version!r}")
        (package / "quantization.py").write_text("raise SystemExit('it was started')")
        (tmp_path / "site/tensorrt.py").write_text(tensorrt)
        (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
        python.chmod(0o755)
        return python

    return make


@pytest.mark.parametrize(
    ("version", "is_old"), [("0.9.1", True), ("0.42.0", True), ("0.43.0rc1", False), ("1.0", False)]
)
def test_an_old_version_is_refused_with_the_command_that_upgrades_it(build, stand_in, version, is_old):
    text = build(models.dense(), f"--int8 {SHAPES}", stand_in(version, "raise ImportError")).text
    assert (
        f"Model Optimizer {version}, which is too old" in text and "'nvidia-modelopt[onnx]>=0.43'" in text
    ) == is_old
    assert ("it was started" in text) != is_old


@pytest.mark.parametrize("has_tensorrt", [False, True])
def test_a_plugin_needs_tensorrt_beside_it(build, stand_in, engines, has_tensorrt):
    (engines / "ops.py").write_text("def twice(x):\n    return 2 * x")
    model = make_model("(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  y = Twice(a) }", w=weights(0, 8, 8))
    python = stand_in("0.49.0", "" if has_tensorrt else "raise ImportError")
    done = build(model, f"--int8 {SHAPES}", python, "operators.Twice = 'ops.py:twice'")
    assert done.code == 1 and ("it was started" in done.text) == has_tensorrt, done.text
    assert ("engines/m.onnx: Model Optimizer needs TensorRT and a GPU to run Twice" in done.text) != has_tensorrt


@pytest.mark.modelopt
@pytest.mark.parametrize(
    ("precision", "flags", "kind"), [("int8", "", "INT8"), ("int8", "--fp16", "INT8"), ("fp8", "", "FLOAT8E4M3FN")]
)
def test_scalar_inputs_are_quantized_and_stay_scalars(build, modelopt, tmp_path, precision, flags, kind):
    graph = """(float gain, float[n,8] x, int64 row) => (float[n,64] y) {
        a = Mul(x, gain)  b = MatMul(a, w)  c = Tanh(b)  d = MatMul(c, v)  e = Gather(table, row)  y = Add(d, e) }"""
    model = make_model(graph, 19, w=weights(0, 8, 64), v=weights(1, 64, 64), table=weights(2, 3, 64))
    done = build(model, f"{flags} {SHAPES}", modelopt, f"precision = '{precision}'\ninputs.gain.range = [0.5, 1]")
    assert done.code == 0, done.text
    converted = onnx.load(path := tmp_path / "new/m.converted.onnx")
    onnx.checker.check_model(converted, full_check=True)
    assert converted.graph.input == model.graph.input
    assert getattr(onnx.TensorProto, kind) in [tensor.data_type for tensor in converted.graph.initializer]
    inputs = {"gain": np.float32(0.7), "x": weights(3, 16, 8), "row": np.int64(2)}
    got, wanted = (Reference(file).run(inputs)["y"] for file in (path, tmp_path / "engines/m.onnx"))
    assert np.linalg.norm(got - wanted) < 0.1 * np.linalg.norm(wanted)
