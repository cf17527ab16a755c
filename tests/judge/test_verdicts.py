"""Verdicts: the measured tolerance, discrete outputs, and users' overrides."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import models
from tests.rounders import ROUNDERS, X, tf32
from trtcheck import TrtcheckError, assert_matches
from trtcheck.cli.demo.models import make_model
from trtcheck.core.arrays import norms
from trtcheck.judge.rows import unmatched


def verdict_on(reference, outputs, inputs):
    return reference.judge.compare(outputs, reference.run(inputs), inputs)


@pytest.mark.parametrize(
    ("precision", "passes", "fails"),
    [("fp32", 2e-6, 2e-4), ("tf32", 5e-4, 2e-2), ("fp16", 5e-4, 2e-2), ("bf16", 4e-3, 1e-1)],
)
def test_the_tolerance_fits_the_precision(reference, precision, passes, fails):
    loaded = reference(models.dense(), precision)
    y = loaded.run({"x": X})["y"]
    assert_matches({"y": y * np.float32(1 + passes)}, loaded, {"x": X})
    with pytest.raises(AssertionError, match=f"'y' is wrong: relative error .*6 x {precision.upper()} rounding"):
        assert_matches({"y": y * np.float32(1 + fails)}, loaded, {"x": X})


def test_the_size_of_an_error_never_changes_the_precision(reference):
    loaded = reference(models.dense(), "fp32")
    for precision in ("tf32", "bf16"):
        with pytest.raises(AssertionError, match="x FP32 rounding"):
            assert_matches(loaded.run({"x": ROUNDERS[precision](X)}), loaded, {"x": X})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda y: {"y": np.where(y == y[3, 2], np.nan, y)},
            r"'y' has NaN: 1 of 96 elements is NaN\n  y\[3,2\] = nan",
        ),
        (lambda y: {"y": np.where(y == y[3, 2], -np.inf, y)}, "'y' has infinity"),
        (lambda y: {"y": y[:, None]}, r"wrong shape: shape \[16,1,6\], reference \[16,6\]"),
        (lambda y: {"z": y}, "'y' is missing"),
        (lambda y: {"y": y + (np.arange(16) == 7)[:, None]}, r"6 of 96 elements are out, all within \[7,:\]"),
    ],
)
def test_each_kind_of_failure_has_its_own_words(reference, spoil, message):
    loaded = reference(models.dense())
    with pytest.raises(AssertionError, match=message):
        assert_matches(spoil(loaded.run({"x": X})["y"]), loaded, {"x": X})


def test_integers_and_booleans_are_exact():
    big = np.array([2**60, 1])
    assert_matches({"y": big}, {"y": big})
    for got, wanted in ((big + np.array([1, 0]), big), (np.array(True), np.array(False))):
        with pytest.raises(AssertionError, match="has to be exact"):
            assert_matches({"y": got}, {"y": wanted})


def test_the_table_serves_where_there_is_no_graph():
    assert_matches({"y": ROUNDERS["bf16"](X).astype(ml_dtypes.bfloat16)}, {"y": X})
    with pytest.raises(AssertionError, match="the table for FP32"):
        assert_matches({"y": tf32(X)}, {"y": X}, precision="fp32")


SQUARE = make_model("(float[n,8] x) => (float[n,8] y) { s = Mul(x, x)  y = Sqrt(s) }")


def test_honest_overflow_is_neither_a_pass_nor_a_failure(reference):
    inputs, overflowed = {"x": X * 1000}, {"y": np.where(abs(X) > 0.256, np.inf, abs(X) * 1000)}
    with pytest.raises(TrtcheckError, match="honest FP16 rounding overflows"):
        assert_matches(overflowed, reference(SQUARE, "fp16"), inputs)
    with pytest.raises(AssertionError, match="has infinity"):
        assert_matches(overflowed, reference(SQUARE), inputs)


def test_nothing_but_non_finite_references_is_a_failure(plan, check, configure):
    model = make_model(
        "(float[n,8] x) => (float[n,9] y) { p = Pad(x, pads)  a = Abs(p)  y = Log(a) }", pads=[0, 0, 0, 1]
    )
    plan("m", model, models.ROWS)
    assert "too few cases could be checked" in check("accuracy").message
    configure("outputs.y.non_finite = true")
    assert check("accuracy").outcome == "passed"


def test_nan_goes_in_only_on_request(plan, check, first_finding, configure):
    plan("m", models.doubler(), models.ROWS, fault="y = np.nan_to_num(y)")
    assert check("accuracy").outcome == "passed"
    configure("inputs.x.non_finite = true")
    assert "finite where the reference is not" in first_finding().summary


def test_a_wrong_optimized_reference_fails_no_engine(reference):
    loaded = reference(models.dense())
    right = loaded.run({"x": X})
    assert loaded.judge.compare(right, {"y": right["y"] + 1}, {"x": X}).status == "ok"


@pytest.mark.parametrize(
    ("pick", "is_right"), [([1, 0], True), ([0, 1], True), ([0, 2], False), ([0, 0], False), ([0, 7], False)]
)
def test_top_k_may_differ_only_at_a_near_tie(reference, pick, is_right):
    loaded = reference(make_model("(float[4] x) => (int64[2] y) { v, y = TopK(x, k) }", k=[2]), "fp16")
    verdict = verdict_on(loaded, {"y": np.array(pick)}, {"x": np.float32([3.0001, 3.0002, 2.9, -1e4])})
    assert verdict.status == ("ok" if is_right else "failed")


@pytest.mark.parametrize(("count", "is_right"), [(1, True), (2, True), (0, False), (3, False)])
def test_a_count_may_differ_only_by_values_at_the_threshold(reference, count, is_right):
    model = make_model(
        "(float[3] x) => (int64 y) { o = Greater(x, t)  c = Cast <to = 7> (o)  y = ReduceSum <keepdims = 0> (c) }",
        t=0.3,
    )
    loaded = reference(model, "fp16")
    verdict = verdict_on(loaded, {"y": np.array(count)}, {"x": np.float32([0.9, 0.30001, 0.1])})
    assert verdict.status == ("ok" if is_right else "failed")


@given(st.lists(st.integers(0, 6), max_size=7), st.lists(st.integers(0, 6), max_size=7), st.integers(0, 99))
def test_unordered_matching_is_a_largest_matching(first, second, seed):
    rng = np.random.default_rng(seed)
    got, wanted = (
        np.array([[value, rng.integers(3)] for value in values], float).reshape(1, -1, 2) for values in (first, second)
    )

    def largest(row, taken):
        if row == got.shape[1]:
            return 0
        near = [
            other
            for other in range(wanted.shape[1])
            if other not in taken and (abs(got[0, row] - wanted[0, other]) <= 1).all()
        ]
        return max([largest(row + 1, taken), *(1 + largest(row + 1, taken | {other}) for other in near)])

    pairs = largest(0, frozenset())
    assert unmatched(got, wanted, np.ones(2)) == (len(first) - pairs, len(second) - pairs)


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("y += 0.5", "outputs.y.atol = 0.51"),
        ("y *= 1.1", "outputs.y.rtol = 0.11"),
        ("y = y[::-1]", "outputs.y.compare = 'unordered'"),
        ("y *= 2", "outputs.y.ignore = true"),
    ],
)
def test_an_override_accepts_what_it_names(plan, check, configure, fault, settings):
    plan("m", models.dense(), models.ROWS, fault=fault)
    configure(settings)
    assert check("accuracy", examples=2).outcome == "passed"


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("y += 0.5", "outputs.y.atol = 0.49"),
        ("y *= 1.00001", "outputs.y.rtol = 0"),
        ("y = y[:, ::-1]", "outputs.y.compare = 'unordered'"),
        ("y[-1] = y[0]", "outputs.y.compare = 'unordered'"),
    ],
)
def test_an_override_accepts_nothing_else(plan, first_finding, configure, fault, settings):
    plan("m", models.dense(), models.ROWS, fault=fault)
    configure(settings)
    assert first_finding().headline == "'y' is wrong"


def test_an_ignored_output_is_listed(plan, check, configure):
    plan(
        "m",
        make_model("(float[n,8] x) => (float[n,8] y, float[n,8] z) { y = Neg(x)  z = Abs(x) }"),
        models.ROWS,
        fault="z += 1",
    )
    configure("outputs.z.ignore = true")
    result = check("accuracy", examples=0)
    assert (result.outcome, result.not_checked) == ("passed", ["'z' is ignored by the configuration"])


NOISY = make_model(
    "(float[n,512] x) => (float[n,512] y, float[n,512] z) { r = RandomNormalLike(x)  y = Add(x, r)  z = Neg(x) }"
)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("", ""),
        ("z *= 2", "'z' is wrong"),
        ("y *= 0", "random draws of the reference"),
        ("y[0, 0] = np.nan", "'y' has NaN"),
    ],
)
def test_a_random_graph_is_checked_for_what_can_be(plan, check, fault, message):
    plan("m", NOISY, {"x": models.bounds([1, 512], [2, 512], [4, 512])}, fault=fault)
    result = check("accuracy")
    assert message in result.message and bool(result.message) == bool(fault)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_hold_at_any_magnitude(scale):
    values = np.full(5_000_000, scale, np.float32)
    assert norms(values) == pytest.approx((scale * 5e6**0.5, scale), rel=1e-3, abs=0)


@pytest.mark.parametrize("error", [0, 1])
def test_a_comparison_needs_no_more_than_its_tensors_size_again(error):
    wanted = np.tile(X, (8192, 8))
    got = wanted + np.float32(error)
    tracemalloc.start()
    try:
        assert_matches({"y": got}, {"y": wanted})
    except AssertionError:
        assert error
    else:
        assert not error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= got.nbytes + wanted.nbytes
