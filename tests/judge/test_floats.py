"""Errors that a tolerance once hid: beside huge constants, under quantization, and in integers that pass as floats."""

import ml_dtypes
import numpy as np
import pytest

from tests.rounders import X
from trtcheck import assert_matches
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.references.rewrites import Rewrites

KEPT = np.arange(8) % 3 > 0
MASKINGS = {
    "where": "y = Where(kept, x, low)",
    "added": "c = Cast <to = 1> (kept)  off = Sub(one, c)  m = Mul(off, low)  y = Add(x, m)",
    "log softmax": "s = Where(kept, x, low)  y = LogSoftmax(s)",
}


def masked(how, low):
    return make_model(f"(float[n,8] x) => (float[n,8] y) {{ {MASKINGS[how]} }}", kept=KEPT, low=low, one=1.0)


@pytest.mark.parametrize(
    ("how", "low"), [("where", -1e4), ("where", -np.inf), ("where", -3.4e38), ("added", -1e9), ("log softmax", -1e9)]
)
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_mask_constant_is_compared_apart(reference, how, low, precision):
    loaded = reference(masked(how, low), precision)
    y = loaded.run({"x": X})["y"]
    assert_matches({"y": y}, loaded, {"x": X})
    for wrong in (y * np.where(KEPT, np.float32(1.02), 1), np.where(KEPT, y, 0)):
        with pytest.raises(AssertionError):
            assert_matches({"y": wrong}, loaded, {"x": X})


@pytest.mark.parametrize("clamped", [-1e4, -65504, -np.inf])
def test_only_float16_may_clamp_it(reference, clamped):
    outputs = {"y": np.where(KEPT, X, np.float32(clamped))}
    assert_matches(outputs, reference(masked("where", -1e9), "fp16"), {"x": X})
    with pytest.raises(AssertionError):
        assert_matches(outputs, reference(masked("where", -1e9), "tf32"), {"x": X})


def test_a_large_offset_is_no_mask(reference):
    loaded = reference(make_model("(float[n,8] x) => (float[n,8] y) { y = Add(x, pressure) }", pressure=101325.0))
    with pytest.raises(AssertionError):
        assert_matches({"y": X + np.float32(101400)}, loaded, {"x": X})


def test_an_integer_that_passes_through_floats_stays_exact(reference):
    body = "f = Cast <to = 1> (n)  h = Div(f, two)  d = Floor(h)  y = Cast <to = 7> (d)"
    loaded = reference(make_model(f"(int64[1] n) => (int64[1] y) {{ {body} }}", two=2.0), "bf16")
    inputs = {"n": np.array([6000])}
    assert_matches({"y": np.array([3000])}, loaded, inputs)
    with pytest.raises(AssertionError, match="3008, reference 3000"):
        assert_matches({"y": np.array([3000], ml_dtypes.bfloat16).astype(np.int64)}, loaded, inputs)


def quantized_weights(gain=1.0, levels=127, dtype=np.int8):
    codes = np.round(weights(0, 64, 64) / 0.7 * levels).clip(-levels, levels).astype(dtype)
    body = "w = DequantizeLinear(codes, scale)  p = MatMul(x, w)  y = Mul(p, gain)"
    return make_model(
        f"(float[n,64] x) => (float[n,64] y) {{ {body} }}", 21, codes=codes, scale=0.7 / levels, gain=gain
    )


def test_quantized_weights_alone_get_a_float_tolerance(candidates):
    assert "relative error 0.1%" in candidates(quantized_weights(1.001), quantized_weights()).message


@pytest.mark.parametrize(("levels", "dtype", "most"), [(127, np.int8, 0.03), (7, ml_dtypes.int4, 0.5)])
def test_against_a_float_reference_only_their_own_error_is_allowed_for(candidates, levels, dtype, most):
    plain = make_model("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=weights(0, 64, 64))
    result = candidates(quantized_weights(1.0, levels, dtype), plain, examples=2)
    assert result.outcome == "passed" and result.coverage.least_sensitive <= most


def test_a_q_dq_reference_allows_for_flipped_codes_and_little_else(reference):
    layers = (
        f"q{n} = QuantizeLinear(h{n}, step, zero)  d{n} = DequantizeLinear(q{n}, step, zero)  h{n + 1} = MatMul(d{n}, w{n})"
        for n in range(8)
    )
    kernels = {f"w{n}": weights(n, 64, 64, fan_in=128) for n in range(8)}
    text = f"(float[n,64] h0) => (float[n,64] h8) {{ {'  '.join(layers)} }}"
    loaded = reference(make_model(text, 19, step=0.04, zero=np.int8(0), **kernels))
    h = x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    for kernel in kernels.values():
        h = (
            ((np.round(h / 0.04).clip(-128, 127) * 0.04).astype("f2").astype("f4") @ kernel.astype("f2"))
            .astype("f2")
            .astype("f4")
        )
    exact = loaded.run({"h0": x})["h8"]
    honest = np.linalg.norm(h - exact) / np.linalg.norm(exact)
    assert_matches({"h8": h}, loaded, {"h0": x})
    with pytest.raises(AssertionError, match=r"2\.1 x FP16 rounding"):
        assert_matches({"h8": exact * np.float32(1 + 2.5 * honest)}, loaded, {"h0": x})


def test_faint_noise_hides_no_error(candidates):
    def noisy(gain):
        body = "a = Mul(x, gain)  r = RandomNormalLike <scale = 0.0001> (x)  y = Add(a, r)"
        return make_model(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", gain=gain)

    assert candidates(noisy(1.0), noisy(1.0), strict=True).outcome == "passed"
    assert "'y' is wrong" in candidates(noisy(1.01), noisy(1.0)).message


@pytest.mark.parametrize(("low", "size"), [(-1000.0, 8), (-1e9, 2000)], ids=["modest", "in a large table"])
def test_a_mask_that_is_a_table_of_biases(reference, low, size):
    bias = np.where(np.arange(size) % 3, 0, low)
    loaded = reference(
        make_model(f"(float[2,{size}] x) => (float[2,{size}] y) {{ y = Add(x, bias) }}", bias=bias), "fp16"
    )
    x = np.random.default_rng(0).standard_normal((2, size), np.float32)
    with pytest.raises(AssertionError):
        assert_matches({"y": np.float32(1.04 * x + bias)}, loaded, {"x": x})


def test_a_bfloat16_candidate_loses_the_integers_that_its_engine_would(candidates):
    def through(kind):
        return make_model(f"(int64[4] n) => (int64[4] y) {{ f = Cast <to = {kind}> (n)  y = Cast <to = 7> (f) }}")

    assert "has to be exact" in candidates(through(16), through(1), "inputs.n.range = [1, 5000]").message


@pytest.mark.parametrize(("fault", "outcome"), [("", "passed"), ("y = np.argsort(x @ state['w'])[:, -2]", "failed")])
def test_a_wide_margin_is_shown_and_does_not_excuse_every_pick(plan, check, fault, outcome):
    model = make_model(
        "(float[64,64] x) => (int64[64] y) { s = MatMul(x, w)  y = ArgMax <axis = 1, keepdims = 0> (s) }",
        w=weights(0, 64, 50) * 0.3,
    )
    weight = "from trtcheck.cli.demo.models import weights\nstate['w'] = weights(0, 64, 50)\n"
    plan("m_int8", model, {}, fault=weight + fault)
    result = check("accuracy", examples=0)
    assert result.outcome == outcome and (fault or result.coverage.detects["y"] >= 0.1)


def test_a_case_that_fails_again_needs_no_further_runs_and_refilled_inputs_get_their_own(reference, monkeypatch):
    loaded = reference(make_model("(float[n,8] x) => (float[n,8] y) { y = Tanh(x) }"), "fp16")
    runs, exact = [], Rewrites.exact
    monkeypatch.setattr(Rewrites, "exact", lambda self, inputs: runs.append(1) or exact(self, inputs))
    x, counts = X.copy(), []
    for _ in range(2):
        with pytest.raises(AssertionError, match="relative error 3"):
            assert_matches({"y": np.tanh(x) * np.float32(1.03)}, loaded, {"x": x})
        counts.append(len(runs))
    assert counts[0] == counts[1] > 0
    old = np.tanh(x)
    x *= 2
    with pytest.raises(AssertionError):
        assert_matches({"y": old}, loaded, {"x": x})
