"""TensorRT's parser reads float64 as float32."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests import models
from trtcheck.cli.demo.models import make_model, weights


def in_float64(graph, **constants):
    model = make_model(graph)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value, np.float64), name) for name, value in constants.items()
    )
    return model


def dense():
    graph = """(double[n,8] x) => (double[n,6] y) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, v)  half = Constant <value = double {0.5}> ()  y = Mul(c, half) }"""
    return in_float64(graph, w=weights(0, 8, 200), v=weights(1, 200, 6))


@pytest.mark.contract
def test_an_honest_engine_passes_a_whole_run(plan, run_pytest):
    plan("m", dense(), models.ROWS)
    done = run_pytest("--trt-update-golden")
    assert done.code == 0, done.text
    assert [done.outcomes()[name] for name in ("signature[m-p0]", "accuracy[m-p0]", "golden[m-p0]")] == ["passed"] * 3


@pytest.mark.parametrize(("fault", "outcome"), [("y = y.astype('f2')", "passed"), ("y *= 1.05", "failed")])
def test_the_tolerance_is_that_of_a_float32_graph(plan, check, engines, fault, outcome):
    plan("m", dense(), models.ROWS, fault=fault, reference=None)
    onnx.save(dense(), engines / "m.onnx", save_as_external_data=True, location="weights")
    assert check("accuracy").outcome == outcome


def test_a_constant_beyond_float32_stays_finite(reference):
    model = in_float64("(double[2] x) => (double[2] y) { y = Mul(x, lowest) }", lowest=np.finfo(np.float64).min)
    assert reference(model).run({"x": np.float32([0, 1])})["y"].tolist() == [0, np.finfo(np.float32).min]


def test_float64_that_is_only_inside_a_graph_is_kept(reference):
    graph = "(float[1] x) => (float[1] y) { a = Cast <to = 11> (x)  b = Add(a, big)  c = Sub(b, big)  y = Cast <to = 1> (c) }"
    assert reference(in_float64(graph, big=1e10)).run({"x": np.float32([1])})["y"].tolist() == [1]
