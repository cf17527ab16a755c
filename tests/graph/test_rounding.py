"""The graph that rounds as an engine would."""

import numpy as np
import pytest

from tests.rounders import ROUNDERS, X, tf32
from trtcheck.cli.demo.models import make_model, weights

BODIES = {
    "plain": ("y = Mul(x, w)", 17),
    "old opset": ("y = Mul(x, w)", 9),
    "in a branch": ("y = If (yes) <then_branch = t () => (float[16,8] p) { p = Mul(x, w) }, else_branch = e () => (float[16,8] q) { q = Neg(x) }>", 17),
    "in a loop": ("y = Loop (once, yes, x) <body = b (int64 i, bool c, float[16,8] v) => (bool d, float[16,8] p) { d = Identity(c)  p = Mul(v, w) }>", 17),
}  # fmt: skip


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_floor_rounds_inputs_weights_and_results(reference, precision, body):
    w, rounder, (text, opset) = weights(0, 8), ROUNDERS[precision], BODIES[body]
    model = make_model(f"(float[16,8] x) => (float[16,8] y) {{ {text} }}", opset, w=w, yes=True, once=1)
    rounded = reference(model, precision).judge.variants.rounded({"x": X})["y"]
    assert (rounded == rounder(rounder(X) * rounder(w))).mean() > 0.98  # Exact ties may fall either way.


@pytest.mark.parametrize("rows", [6, 600], ids=["small weight", "large weight"])
def test_tf32_rounds_the_operands_of_products_and_nothing_else(reference, rows):
    w = weights(0, 8, rows)
    model = make_model(
        "(float[16,8] x) => (float[16,m] y) { a = Mul(x, big)  s = Sin(a)  y = MatMul(s, w) }", w=w, big=8.0
    )
    rounded = reference(model).judge.variants.rounded({"x": X})["y"]
    wanted, exact = tf32(np.sin(8 * X)) @ tf32(w), np.sin(8 * X) @ w
    assert np.linalg.norm(rounded - wanted) < 0.3 * np.linalg.norm(exact - wanted)


@pytest.mark.parametrize(("exponent", "is_rounded"), [("e", False), ("x", True)])
def test_an_exponent_is_rounded_only_if_it_is_data(reference, exponent, is_rounded):
    model = make_model(
        f"(float[1] x) => (float[1] y) {{ y = Pow(base, {exponent}) }}", base=np.float32([1024]), e=1.0004
    )
    y = reference(model, "fp16").judge.variants.rounded({"x": np.float32([1.0004])})["y"]
    assert (y == 1024) == is_rounded


def test_rounding_to_half_keeps_signed_zeros_masks_and_what_is_not_finite(reference):
    x = np.float32([-0.0, 0.0, 1 + 2**-12, -1e9, -3.4e38, 40000.5, np.inf, -np.inf, np.nan])
    variants = reference(make_model("(float[9] x) => (float[9] y) { y = Neg(x) }"), "fp16").judge.variants
    kept = -np.float32([-0.0, 0.0, 1, *x[3:]])
    lost = -np.float32([-0.0, 0.0, 1, -np.inf, -np.inf, np.inf, *x[6:]])
    for overflow, wanted in ((False, kept), (True, lost)):
        y = variants.rounded({"x": x}, overflow=overflow)["y"]
        assert np.array_equal(y, wanted, equal_nan=True) and np.signbit(y[:2]).tolist() == [False, True]


def test_overflow_is_imitated_only_on_request(reference):
    model = make_model("(float[2] x) => (float[2] y) { s = Mul(x, x)  y = Sqrt(s) }")
    variants, inputs = reference(model, "fp16").judge.variants, {"x": np.float32([3, 3000])}
    assert variants.rounded(inputs)["y"].tolist() == [3, 3000]
    assert variants.rounded(inputs, overflow=True)["y"].tolist() == [3, np.inf]


def test_a_mask_constant_makes_no_nan_and_sizes_stay_exact(reference):
    model = make_model(
        """(float[n] x, float[n] mask) => (float[n] y, float[m] z) {
            off = Sub(one, mask)  penalty = Mul(off, lowest)  s = Add(x, penalty)  y = Softmax(s)
            n = Shape(x)  f = Cast <to = 1> (n)  g = Mul(f, one)  m = Cast <to = 7> (g)  z = Reshape(x, m) }""",
        one=1.0,
        lowest=-3.4e38,
    )
    inputs = {"x": np.zeros(2049, np.float32), "mask": (np.arange(2049) < 2).astype(np.float32)}
    variants = reference(model, "fp16").judge.variants
    for outputs in (variants.rounded(inputs), variants.probe(inputs, salt=0, gain=6)):
        assert outputs["y"][:3] == pytest.approx([0.5, 0.5, 0], rel=0.01) and outputs["z"].shape == (2049,)
