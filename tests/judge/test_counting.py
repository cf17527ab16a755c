"""Which cases count, and the hints that a failure gets."""

import dataclasses

import numpy as np
import pytest

from benchmarks import planted
from tests import models
from trtcheck.cli.demo.models import make_model, weights

SQUARES = make_model("(float[n,8] x) => (float[n,8] y) { q = Mul(x, x)  a = Add(q, one)  y = Log(a) }", one=1.0)
IN_HALF = "y = np.log(x.astype('f2') * x.astype('f2') + np.float16(1)).astype('f4')"


def test_an_extreme_case_that_would_overflow_counts_only_if_the_engine_gets_it_right(plan, check):
    counts = []
    for fault in ("", IN_HALF):
        plan("m_fp16", SQUARES, models.ROWS, fault=fault)
        counts.append(check("accuracy").counts)
    assert counts[1]["out of range"] and counts[0] == {"ok": sum(counts[1].values())}


def test_ordinary_values_count_although_float16_would_overflow_on_them(plan, check):
    """The norm stays in float32, and nothing says so."""
    body = (
        "h = Mul(x, big)  q = Mul(h, h)  m = ReduceMean <axes = [-1]> (q)  r = Sqrt(m)  u = Div(h, r)  y = MatMul(u, w)"
    )
    model = make_model(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", big=3000.0, w=weights(0, 8, 8))
    plan("m_fp16", model, models.ROWS)
    assert check("accuracy").outcome == "passed"
    plan("m_fp16", model, models.ROWS, fault="y[3:] *= 1.05")
    assert "x float32[4,8] normal" in (message := check("accuracy").message) and "overflows" not in message
    plan("m_fp16", model, models.ROWS, fault="y *= 0")
    assert "The model overflows FP16 on this input" in check("accuracy").message


@pytest.mark.parametrize(
    ("value", "fault", "words"),
    [(3000, IN_HALF, "'y' has infinity"), (np.nan, "", "cannot be judged on this sample"), (3000, "", "")],
)
def test_a_sample_is_never_excused(plan, check, configure, engines, cli, tmp_path, value, fault, words):
    plan("m_fp16", SQUARES, models.ROWS, fault=fault)
    np.savez(engines / "loud.npz", x=np.full((2, 8), value, np.float32))
    configure("samples = 'loud.npz'", "m_fp16")
    result = check("accuracy", examples=0)
    assert words in result.message and ("loud.npz" in result.message) == bool(words)
    assert not words or cli("replay", tmp_path / result.bundle).code == 1


def test_a_sample_that_rounding_swamps_fails_too(plan, check, configure, engines):
    model = make_model("(float[n,8] x) => (float[n,8] y) { y = Sin(x) }")
    plan("m_fp16", model, models.ROWS, fault="y = np.sin(x.astype('f2').astype('f4'))")
    np.savez(engines / "late.npz", x=np.random.default_rng(0).uniform(9e3, 3e4, (4, 8)).astype(np.float32))
    configure("samples = 'late.npz'", "m_fp16")
    assert "too coarse" in check("accuracy", examples=0).message


@pytest.mark.parametrize(("fault", "is_said"), [("y = np.clip(y, -500, 500)", True), ("y += 1", False)])
def test_a_failure_on_extreme_values_alone_says_so(plan, check, fault, is_said):
    plan("m", models.doubler(), models.ROWS, fault=fault)
    message = check("accuracy").message
    assert "is wrong" in message and ("only with extreme values in 'x'" in message) == is_said
    assert ("engines.m.inputs.x" in message) == is_said


HONEST, FAULTS = planted.honest(), planted.faults()
FAINT_MASK = (
    "hidden += 0.02 * (compute(dict(input_ids=input_ids, attention_mask=attention_mask * 0 + 1))['hidden'] - hidden)"
)


def ending_in_float32(name, output, trace="0"):
    """So that its values do not show its precision. `trace` lets the low bits of a float input through."""
    ending = f"{output} = {output} * np.float32(1.00001 + 1e-3 * {trace})"
    return dataclasses.replace(HONEST[name], fault=f"{HONEST[name].fault}\n{ending}")


@pytest.mark.parametrize(
    ("subject", "hint"),
    [
        pytest.param(ending_in_float32("bf16_attention", "hidden"), 'set precision = "bf16"', marks=pytest.mark.torch),
        pytest.param(
            ending_in_float32("ties_top_k", "v", "np.sin(1e3 * x.sum()) / 100"),
            'set precision = "bf16"',
            marks=pytest.mark.torch,
        ),
        (planted.Subject(SQUARES, [models.ROWS], "y = np.where(abs(x) > 256, np.inf, y)"), 'set precision = "fp16"'),
        (planted.Subject(*planted.TEXT, FAINT_MASK), ""),
        (planted.Subject(*planted.DENSE, "y[:, 0] = np.nan"), ""),
        (FAULTS["argmax_skips_last"], ""),
        (FAULTS["scale_of_one_percent"], ""),
    ],
    ids=["bf16", "bf16, few elements", "overflow", "mask", "nan", "class", "scale"],
)
def test_a_coarser_precision_is_suggested_only_where_it_explains_the_error(plan, check, subject, hint):
    plan("m", subject.model, *subject.profiles, fault=subject.fault)
    result = check("accuracy")
    assert result.bundle and hint in result.message and ("set precision" in result.message) == bool(hint), (
        result.precision
    )


@pytest.mark.torch
def test_bf16_is_not_suggested_for_an_engine_that_is_known_to_be_fp16(plan, check):
    """With a plain name, the same engine gets that hint in the test above."""
    subject = ending_in_float32("bf16_attention", "hidden")
    plan("m_fp16", subject.model, *subject.profiles, fault=subject.fault)
    result = check("accuracy")
    assert result.outcome == "failed" and 'set precision = "bf16"' not in result.message


def test_an_integer_that_overflows_in_the_reference_does_not_count(plan, check):
    model = make_model(
        "(float[n,8] x) => (int32[n,8] y) { a = Mul(x, big)  f = Floor(a)  y = Cast <to = 6> (f) }", big=2.0**22
    )
    plan(
        "m", model, models.ROWS, fault="y = np.floor(x.astype(float) * 2**22).clip(-2**31, 2**31 - 1).astype(np.int32)"
    )
    result = check("accuracy")
    assert result.outcome == "passed" and "an integer overflows" in result.not_checked[0]


def test_an_infinite_mask_is_not_taken_for_an_overflow(plan, check):
    model = make_model(
        "(float[n,8] x) => (float[n,8] y) { y = Where(kept, x, low) }", kept=np.arange(8) > 2, low=-np.inf
    )
    plan("m_fp16", model, models.ROWS, fault="y *= 1.04")
    assert "relative error 3.9%" in (message := check("accuracy").message) and "overflows" not in message


def test_an_engine_that_ignores_its_input_is_not_taken_for_bf16(plan, check):
    plan("m", models.dense(), models.ROWS, fault="y = compute({'x': np.ones_like(x)})['y']")
    result = check("accuracy")
    assert (result.outcome, result.precision_name) == ("failed", "tf32")
