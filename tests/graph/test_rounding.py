"""The graph that rounds as an engine would."""

import numpy as np
import pytest

from tests.rounders import ROUNDERS, X
from trtcheck.commands.demo.text import make_model, weights

BODIES = {
    "plain": ("y = Mul(x, w)", 17),
    "old opset": ("y = Mul(x, w)", 9),
    "in a branch": ("y = If (yes) <then_branch = t () => (float[16,8] p) { p = Mul(x, w) }, else_branch = e () => (float[16,8] q) { q = Neg(x) }>", 17),
    "in a loop": ("y = Loop (once, yes, x) <body = b (int64 i, bool c, float[16,8] v) => (bool d, float[16,8] p) { d = Identity(c)  p = Mul(v, w) }>", 17),
}  # fmt: skip


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("precision", ROUNDERS)
def test_the_floor_rounds_inputs_weights_and_results(reference, precision, body):
    w, rounder, (text, opset) = weights(0, 8), ROUNDERS[precision], BODIES[body]
    model = make_model(f"(float[16,8] x) => (float[16,8] y) {{ {text} }}", opset, w=w, yes=True, once=1)
    rounded = reference(model, precision).judge.variants.rounded({"x": X})["y"]
    assert (rounded == rounder(rounder(X) * rounder(w))).mean() > 0.98  # Exact ties may fall either way.


def test_a_mask_constant_is_saturated_and_sizes_stay_exact(reference):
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
        assert outputs["y"][:3].tolist() == [0.5, 0.5, 0] and outputs["z"].shape == (2049,)
