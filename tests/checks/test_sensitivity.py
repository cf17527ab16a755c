"""What a pass could have seen."""

import numpy as np
import onnx
import pytest

from tests import models
from tests.narrowing import narrowed
from trtcheck.cli.demo.models import make_model, weights


def net(body, outputs="float[n,8] y"):
    return make_model(f"(float[n,8] x) => ({outputs}) {{ {body} }}", two=2.0, big=200.0, w=weights(0, 8, 8))


@pytest.mark.parametrize("name", ["m", "m_bf16"])
def test_an_error_of_the_size_that_is_named_fails_and_a_much_smaller_one_passes(plan, check, configure, name):
    plan(name, models.dense(), models.ROWS)
    configure("inputs.x.distributions = ['normal']", name)
    result = check("accuracy")
    assert result.outcome == "passed" and result.worst["y"].error <= result.coverage.detects["y"]
    for share, outcome in ((1.0, "failed"), (0.3, "passed")):
        plan(name, models.dense(), models.ROWS, fault=f"y *= {1 + share * result.coverage.detects['y']}")
        assert check("accuracy").outcome == outcome


def test_each_output_has_its_own_figure(plan, check, configure):
    outputs = "float[n,8] y, float[n,8] z, int64[n] best, int64[2] shape"
    plan(
        "m",
        net("y = MatMul(x, w)  z = Neg(x)  best = ArgMax <axis = 1, keepdims = 0> (y)  shape = Shape(x)", outputs),
        models.ROWS,
    )
    configure("outputs.z.rtol = 0.12")
    result = check("accuracy", strict=True)
    assert result.outcome == "passed"
    assert check("accuracy", seed=5).coverage.detects == result.coverage.detects
    assert all(1e-3 <= result.coverage.detects.pop(name) <= 1e-2 for name in ("y", "best"))
    assert result.coverage.detects == {"z": 0.15, "shape": 0}


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        ("a = Tanh(x)  b = Sub(a, two)  y = Relu(b)", "", "the same 'y' for every input"),
        ("a = Tanh(x)  b = Sub(a, two)  y = Sign(b)", "", "the same 'y' for every input"),
        ("y = Neg(x)", "outputs.y.atol = 1e9", "an error of any size"),
        ("y = Neg(x)", "memory_budget_mb = 0.0002", "opt and max never ran"),
    ],
)
def test_what_could_not_have_failed_is_unchecked_and_red(plan, check, configure, body, settings, words):
    plan("m", net(body), models.ROWS)
    configure(settings)
    result = check("accuracy", examples=0)
    assert (result.outcome, result.is_unchecked) == ("failed", True) and words in result.headline


def test_ignore_accepts_an_output_that_never_varies(plan, check, configure):
    plan("m", net("a = Tanh(x)  b = Sub(a, two)  z = Relu(b)  y = Neg(x)", "float[n,8] y, float[n,8] z"), models.ROWS)
    assert "`ignore = true`" in check("accuracy").message
    configure("outputs.z.ignore = true")
    assert check("accuracy").outcome == "passed"


def test_a_max_that_never_ran_is_listed(plan, check, configure):
    plan("m", net("y = Neg(x)"), models.ROWS)
    configure("memory_budget_mb = 0.0008")
    result = check("accuracy", examples=0)
    assert result.outcome == "passed" and "the profile's max" in "".join(result.not_checked)


def test_one_file_as_both_engine_and_reference(engines, configure, check):
    onnx.save(models.dense(), engines / "m.onnx")
    configure("engine = 'm.onnx'\nonnx = 'm.onnx'")
    result = check("accuracy")
    assert result.is_unchecked and "both the engine and the reference" in result.headline


def test_a_sample_sharpens_a_pass(plan, check, configure, engines):
    plan("m", net("a = Sub(x, big)  y = Relu(a)"), models.ROWS)
    np.savez(engines / "bright.npz", x=np.float32(np.arange(16).reshape(2, 8) + 300))
    configure("inputs.x.distributions = ['normal']\nsamples = 'bright.npz'")
    assert check("accuracy", strict=True).coverage.least_sensitive < 0.01


@pytest.mark.parametrize(("limit", "outcome"), [(0.01, "passed"), (0.0001, "failed")])
def test_max_tolerance_bounds_what_rounding_may_excuse(plan, check, configure, limit, outcome):
    plan("m", narrowed(models.dense(), "float16"), models.ROWS, reference=models.dense())
    configure(f"max_tolerance = {limit}")
    result = check("accuracy", examples=0)
    assert result.outcome == outcome and ("too coarse" in result.message) == (outcome == "failed")
