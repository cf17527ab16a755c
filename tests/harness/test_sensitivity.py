"""What a pass could have seen."""

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck.commands.demo.text import make_model, weights


def net(body, outputs="float[n,8] y"):
    return make_model(f"(float[n,8] x) => ({outputs}) {{ {body} }}", two=2.0, big=200.0, w=weights(0, 8, 8))


@pytest.mark.parametrize("name", ["m", "m_bf16"])
def test_an_error_of_the_size_that_is_named_fails_and_a_much_smaller_one_passes(plan, check, configure, name):
    plan(name, models.dense(), models.ROWS)
    configure("inputs.x.distributions = ['normal']", name)
    result = check("accuracy")
    assert not result.weak
    for share, outcome in ((1.0, "failed"), (0.3, "passed")):
        plan(name, models.dense(), models.ROWS, fault=f"y *= {1 + share * result.detects['y']}")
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
    assert (result.outcome, result.weak) == ("passed", [])
    assert check("accuracy", seed=5).detects == result.detects
    assert all(1e-3 <= result.detects.pop(name) <= 1e-2 for name in ("y", "best"))
    assert result.detects == {"z": 0.15, "shape": 0}


@pytest.mark.parametrize(
    ("name", "body", "settings", "words", "strictly"),
    [
        ("m", "a = Tanh(x)  b = Sub(a, two)  y = Relu(b)", "", "nothing but zeros", "failed"),
        ("m", "a = Tanh(x)  b = Sub(a, two)  y = Sign(b)", "", "the same for every input", "failed"),
        ("m", "r = RandomNormalLike(x)  y = Add(x, r)", "", "it is random", "failed"),
        (
            "m_bf16",
            "a = Mul(x, big)  y = Sin(a)",
            "inputs.x.distributions = ['normal']",
            "honest BF16 rounding",
            "failed",
        ),
        (
            "m_fp16",
            "a = Mul(x, big)  y = Sin(a)",
            "inputs.x.distributions = ['normal']",
            "honest FP16 rounding",
            "passed",
        ),
        ("m", "y = Neg(x)", "outputs.y.atol = 1e9", "its own `atol`", "failed"),
        ("m", "y = Neg(x)", "memory_budget_mb = 0.0002", "opt and max never ran", "failed"),
        ("m", "y = Neg(x)", "memory_budget_mb = 0.0008", "max never ran", "passed"),
    ],
)
def test_a_weak_pass_names_its_cause_and_a_blind_one_fails_under_strict(
    plan, check, configure, name, body, settings, words, strictly
):
    plan(name, net(body), models.ROWS)
    configure(settings, name)
    result = check("accuracy", examples=0)
    assert result.outcome == "passed" and words in " ".join(result.weak)
    result = check("accuracy", examples=0, strict=True)
    assert result.outcome == strictly and (words in result.message) == (strictly == "failed")


def test_one_file_as_both_engine_and_reference(engines, configure, check):
    onnx.save(models.dense(), engines / "m.onnx")
    configure("engine = 'm.onnx'\nonnx = 'm.onnx'")
    assert "both the engine and the reference" in check("accuracy").weak[0]
    assert "it could not have failed" in check("accuracy", strict=True).headline


def test_a_sample_sharpens_a_pass(plan, check, configure, engines):
    plan("m", net("a = Sub(x, big)  y = Relu(a)"), models.ROWS)
    np.savez(engines / "bright.npz", x=np.float32(np.arange(16).reshape(2, 8) + 300))
    configure("inputs.x.distributions = ['normal']\nsamples = 'bright.npz'")
    assert check("accuracy", strict=True).least_sensitive < 0.01


@pytest.mark.parametrize(("limit", "outcome"), [(0.01, "passed"), (0.0001, "failed")])
def test_max_tolerance_is_a_gate(plan, check, configure, limit, outcome):
    plan("m", models.dense(), models.ROWS)
    configure(f"max_tolerance = {limit}")
    result = check("accuracy", examples=0)
    assert result.outcome == outcome and ("'y': an error under 0." in result.message) == (outcome == "failed")
