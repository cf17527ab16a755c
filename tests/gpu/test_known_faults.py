"""The faults of TensorRT-RTX 1.6 in docs/faults.md are still caught."""

import numpy as np
import pytest

from benchmarks import conformance
from tests import models
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.runtimes.tensorrt.library import library

pytestmark = [pytest.mark.gpu, pytest.mark.rtx]
POOL = "<kernel_shape = [1,1], strides = [2,2], ceil_mode = 1> (x)"
BRANCHES = "then_branch = t () => (float[n,6] p) { p = MatMul(x, w) }, else_branch = e () => (float[n,6] q) { q = MatMul(x, v) }"
# The graph, the settings, and words of the failure.
FAULTS = {
    "trilu": ("(int64[4,5] x) => (int64[4,5] y) { y = Trilu(x) }", "", "has to be exact"),
    "clip_int8": ("(int8[8] x) => (int8[8] y) { y = Clip(x, zero) }", "", "= 0, reference"),
    "clip_crossed": ("(float[3] x) => (float[3] y) { y = Clip(x, two, one) }", "", "= 2, reference 1"),
    "max_pool": (f"(float[1,1,2,2] x) => (float[1,1,1,1] y) {{ y = MaxPool {POOL} }}", "", "shape [1,1,2,2]"),
    "mean": ("(float16[3] x) => (float16[3] y) { y = Mean(x) }", "", "= 0, reference"),
    "pow": ("(int64[8] x) => (int64[8] y) { y = Pow(x, six) }", "inputs.x.range = [30, 40]", "has to be exact"),
    "log_sum_exp": ("(float[1] x) => (float[1] y) { y = ReduceLogSumExp(x) }", "", "has infinity"),
    "log_softmax": ("(float[1,3] x) => (float[1,3] y) { y = LogSoftmax(x) }", "", "has infinity"),
    "selu": ("(float[8] x) => (float[8] y) { y = Selu(x) }", "", "relative error 0.00"),
    "if": (f"(float[n,8] x, bool c) => (float[n,6] y) {{ y = If (c) <{BRANCHES}> }}", "", "refused a valid input"),
}
CONSTANTS = {"zero": np.int8(0), "one": 1.0, "two": 2.0, "six": 6, "w": weights(0, 8, 6), "v": weights(1, 8, 6)}


@pytest.fixture(autouse=True)
def _the_version_that_has_them():
    if " 1.6." not in library().version:
        pytest.skip("These are faults of TensorRT-RTX 1.6.")


@pytest.mark.parametrize("name", FAULTS)
def test_an_operators_fault(plan, check, configure, name):
    text, settings, words = FAULTS[name]
    model = make_model(text, 22, **{key: value for key, value in CONSTANTS.items() if f", {key}" in text})
    plan("m", model, {"x": bounds([1, 8], [4, 8], [16, 8])} if name == "if" else {})
    configure(settings)
    assert words in check("accuracy").message


def test_the_fault_after_a_smallest_first_call(plan, check):
    plan("m", models.strided_convolutions(), models.FAULT_PROFILE)
    results = (check(name, examples=50) for name in ("accuracy", "sequence"))
    assert any("is wrong after a change of shape" in result.message for result in results)


def test_causal_attention_on_a_padded_cache(plan, check):
    plan("m", conformance.models()["attention_4d_gqa_causal_nonpad_decode-fp32"], {})
    assert "'Y' is wrong" in check("accuracy").message
