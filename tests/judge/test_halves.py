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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_what_the_engine_does_tells_its_precision(plan, check, dtype):
    plan("m", narrowed(models.dense(), dtype), models.ROWS, reference=models.dense())
    result = check("accuracy")
    assert (result.outcome, result.precision_name) == ("passed", {"float16": "fp16", "bfloat16": "bf16"}[dtype])
    assert "its float32 outputs" in result.precision
    plan("m", narrowed(models.dense(seed=1), dtype), models.ROWS, reference=models.dense())
    assert "is wrong" in check("accuracy").headline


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
    result = check("accuracy", examples=2)
    assert result.outcome == "failed" and "too coarse" in result.headline and "trtcheck locate" in result.message
    configure(few_sizes + result.message[result.message.index("max_tolerance = ") :].partition(" under")[0])
    assert check("accuracy", examples=2).outcome == "passed"
