"""Half precision that nothing names: engines with float32 inputs and outputs, beside the float32 model."""

import numpy as np
import pytest

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights

pytestmark = pytest.mark.contract


def positions():
    return make_model(
        """(float[t,16] x) => (float[t,16] y) {
        s = Shape<end=1>(x)  n = Squeeze(s)  i = Range(zero, n, one)  p = Cast<to=1>(i)  column = Unsqueeze(p, second)
        angle = Mul(column, rates)  wave = Sin(angle)  h = MatMul(x, w)  y = Add(h, wave) }""",
        zero=0, one=1, second=[1], rates=100.0 ** -(np.arange(16) / 16), w=weights(0, 16, 16),
    )  # fmt: skip


def warp(width):
    """Each pixel of eight rows moves by a little flow."""
    return make_model(
        f"""(float[1,2,8,{width}] x, float[1,8,{width},2] flow) => (float[1,2,8,{width}] y) {{
        t = Tanh(flow)  step = Mul(t, pixel)  grid = Add(base, step)  y = GridSample<align_corners=1>(x, grid) }}""",
        pixel=[2 / width, 2 / 8], base=np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, 8)), -1)[None],
    )  # fmt: skip


# TensorRT-RTX fuses the last cast of `dense` away, so that only its inputs are rounded.
@pytest.mark.parametrize(
    ("model", "profiles", "dtype"),
    [(warp(8), [], "float16"), (models.dense(), [models.ROWS], "bfloat16")],
    ids=["fp16", "bf16"],
)
def test_what_the_engine_does_tells_its_precision(plan, check, model, profiles, dtype):
    plan("m", narrowed(model, dtype), *profiles, reference=model)
    result = check("accuracy")
    assert (result.outcome, result.precision_name) == ("passed", {"float16": "fp16", "bfloat16": "bf16"}[dtype])
    assert "its float32 outputs" in result.precision


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_honest_engine_passes_and_one_with_other_weights_is_wrong(plan, check, dtype):
    plan("m", narrowed(models.dense(), dtype), models.ROWS, reference=models.dense())
    assert check("accuracy").message == ""
    plan("m", narrowed(models.dense(seed=1), dtype), models.ROWS, reference=models.dense())
    assert "is wrong" in check("accuracy").headline


@pytest.mark.parametrize(
    ("before", "precision"), [("a = Cast<to=16>(x)  b = Cast<to=1>(a)", "bf16"), ("b = Identity(x)", "tf32")]
)
def test_bf16_shows_in_the_inputs_where_the_last_layer_is_float32(plan, check, before, precision):
    def net(start):
        return make_model(
            f"(float[n,8] x) => (float[n,32] y) {{ {start}  c = MatMul(b, w)  y = Tanh(c) }}", w=weights(0, 8, 32)
        )

    plan("m", net(before), models.ROWS, reference=net("b = Identity(x)"))
    result = check("accuracy", examples=2)
    assert (result.outcome, result.precision_name) == ("passed", precision), result.message


def test_a_few_positions_keep_their_low_bits(plan, check):
    plan("m", narrowed(positions(), "float16"), {"x": bounds([1, 16], [8, 16], [16, 16])}, reference=positions())
    result = check("accuracy")
    assert result.outcome == "passed", result.message


@pytest.mark.parametrize(("width", "outcome"), [(8, "passed"), (1536, "failed")])
def test_a_grid_that_loses_its_low_bits(plan, check, width, outcome):
    plan("m", narrowed(warp(width), "float16"), reference=warp(width))
    result = check("accuracy", examples=2)
    assert result.outcome == outcome, result.message
    assert ("too coarse" in result.headline) == (outcome == "failed")


def test_many_positions_are_too_coarse_until_the_printed_setting_accepts_them(plan, check, configure):
    plan("m", narrowed(positions(), "float16"), {"x": bounds([1, 16], [8, 16], [6000, 16])}, reference=positions())
    few_sizes = "dims.t = { multiple_of = 500 }\n"
    configure(few_sizes)
    assert "'y' is wrong" in check("accuracy", examples=2).headline
    few_sizes += "precision = 'fp16'\n"  # TensorRT-RTX fuses all of it, and then no output shows that.
    configure(few_sizes)
    result = check("accuracy", examples=2)
    assert "too coarse" in result.headline and "trtcheck locate" in result.message, result.message
    configure(few_sizes + result.message[result.message.index("max_tolerance = ") :].partition(" under")[0])
    assert check("accuracy", examples=2).outcome == "passed"
