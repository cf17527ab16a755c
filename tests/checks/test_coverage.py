"""What a pass never exercised, and runs that have no valid input."""

import numpy as np
import onnx
import pytest

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights

NESTED = """(float[n,8] x, int64 mode) => (float[n,8] y) { first = Equal(mode, one)  y = If (first) <
    then_branch = a () => (float[n,8] p) { p = Neg(x) },
    else_branch = b () => (float[n,8] q) { second = Equal(mode, two)  q = If (second) <
        then_branch = c () => (float[n,8] r) { r = Abs(x) },
        else_branch = d () => (float[n,8] s) { s = Relu(x) }> }> }"""
WHERE = "(float[n,8] x, int64 mode) => (float[n,8] y) { c = Equal(mode, one)  p = Neg(x)  y = Where(c, p, x) }"
GUARD = "(float[n,8] x, int64 mode) => (float[n,8] y) { c = IsNaN(x)  f = Cast <to = 1> (mode)  p = Add(x, f)  y = Where(c, x, p) }"
UNUSED = "(float[n,8] x, int64 mode) => (float[n,8] y) { d = Sub(mode, mode)  f = Cast <to = 1> (d)  y = Add(x, f) }"


@pytest.mark.parametrize(
    ("graph", "settings", "lines"),
    [
        (NESTED, "", []),
        (NESTED, "inputs.mode.values = [1, 2]", ["the false side of the If that makes 'q' was never taken"]),
        (NESTED, "inputs.mode.values = [0, 2]", ["the true side of the If that makes 'y' was never taken"]),
        (WHERE, "inputs.mode.values = [1]", ["the false side of the Where that makes 'y' was never taken"]),
        (GUARD, "", []),
        (UNUSED, "", ["the input 'mode' never changed an output"]),
    ],
)
def test_what_was_never_exercised(plan, check, configure, graph, settings, lines):
    plan("m", make_model(graph, one=1, two=2), {**models.ROWS, "mode": bounds([])})
    configure(settings)
    result = check("accuracy")
    assert (result.outcome, result.coverage.unexercised) == ("passed", lines)


def test_coverage_is_in_the_terminal_and_the_report(plan, run_pytest, tmp_path):
    plan("m", make_model(UNUSED), {**models.ROWS, "mode": bounds([])})
    run, line = run_pytest("-k", "accuracy"), "never changed an output"
    assert line in run.text and " all " in run.text and run.report.results[0].coverage.sizes["n"].tried == 16
    assert all(line in (tmp_path / "report" / name).read_text() for name in ("report.html", "summary.md"))


def test_lengths_are_those_of_the_axis_that_the_data_decides(plan, check):
    graph = """(float[6,n] x) => (float[?,?] y) { m = ReduceMax <axes = [1], keepdims = 0> (x)  g = Greater(m, edge)
        y = Compress <axis = 0> (x, g) }"""
    plan("m", make_model(graph, edge=1.5), {"x": bounds([6, 20], [6, 30], [6, 40])})
    assert "lengths from 0 to 6: empty reached, single reached" in check("accuracy").notes[-1]


def test_a_choice_among_scores_that_overflow_does_not_count(candidates):
    graph = """(float[4,8] x) => (int64[4,2] y) { a = MatMul(x, w)  b = Mul(a, a)  c = Sub(b, b)  d = Add(c, a)
        v, i = TopK(d, k)  y = Mod(i, five) }"""
    model = narrowed(make_model(graph, w=weights(0, 8, 8), k=[2], five=5), "float16")
    result = candidates(model, model, "inputs.x.distributions = ['normal', 'large']")
    assert result.outcome == "passed" and "rounding overflows" in result.not_checked[0]


# Nothing infers an index that is squared, or a length that has to be a square.
VALUES = "(float[n,8] x, int64[n] a) => (float[n,8] y) { i = Mul(a, a)  r = Gather(table, i)  y = Add(x, r) }"
SIZES = """(float[n,8] x, float[m] a) => (float[?,?] y) { s = Shape <end = 1> (x)  t = Concat <axis = 0> (s, s)
    r = Reshape(a, t)  y = MatMul(r, x) }"""
RANGE = {"x": bounds([5, 8], [7, 8], [9, 8])}


@pytest.fixture
def failures(in_order):
    """Runs every check, and gives the message of each that fails."""

    def run():
        results = [each.result for each in in_order(examples=4, seed=1).values()]
        assert any(result.outcome == "failed" or result.is_compared for result in results)
        return {f"{result.check}[{result.subject}]": result.message for result in results if result.outcome == "failed"}

    return run


@pytest.mark.parametrize(
    ("graph", "profile", "advice", "cure"),
    [
        (VALUES, bounds([5], [7], [9]), "`range` or `values` under trtcheck.toml: engines.m.inputs.a.", "inputs.a.range = [0, 1]"),
        (SIZES, bounds([20], [50], [90]), "for n, m under trtcheck.toml: engines.m.dims.", "dims.m = 'n * n'"),
    ],
)  # fmt: skip
def test_with_no_valid_input_one_check_fails_and_names_the_setting(plan, failures, configure, graph, profile, advice, cure):  # fmt: skip
    plan("m", make_model(graph, table=weights(0, 2, 8)), {**RANGE, "a": profile})
    ((test, message),) = failures().items()
    assert test == "accuracy[m-p0]" and advice in message
    configure(cure)
    assert not failures()


def test_a_setting_that_fits_no_input_gets_one_red(plan, configure, run_pytest):
    plan("m", models.doubler(), models.ROWS)
    configure("inputs.x.values = []")
    done = run_pytest()
    assert done.code == 4 and list(done.failures()) == ["accuracy[m-p0]"]


def test_where_the_sizes_were_guessed_the_advice_is_a_profile(candidates):
    model = make_model("(float[1,1,n] x) => (float[1,1,?] y) { y = Conv(x, w) }", w=np.ones((1, 1, 4000)))
    assert "a guess. Set `profiles` under " in candidates(model, model).message


def test_rows_that_are_scattered_back_have_no_length_to_vary(plan, check):
    graph = """(float[n,8] x) => (float[?,8] y) { top = ReduceSum <keepdims = 0> (x, last)  picked = Greater(top, one)
        found = NonZero(picked)  at = Transpose(found)  rows = GatherND(x, at)  changed = Tanh(rows)  y = ScatterND(x, at, changed) }"""
    plan("m", make_model(graph, last=[1], one=1.0), models.ROWS)
    result = check("accuracy")
    assert (result.outcome, result.coverage.unexercised) == ("passed", [])


def test_any_check_fails_for_it_when_it_runs_alone(plan, check):
    plan("m", make_model(VALUES, table=weights(0, 2, 8)), {**RANGE, "a": bounds([5], [7], [9])})
    assert (
        check("timing", update_timings=True).headline == check("sequence").headline == "no valid input can be generated"
    )


def test_a_reference_that_is_never_finite_gets_one_red(engines, configure, failures):
    model = make_model("(float[4,8] x) => (float[4,8] y) { a = Abs(x)  b = Sub(less, a)  y = Sqrt(b) }", less=-1.0)
    for name in ("m.onnx", "copy.onnx"):
        onnx.save(model, engines / name)
    configure("engine = 'copy.onnx'\nonnx = 'm.onnx'")
    assert list(failures()) == ["accuracy[m-p0]"]


@pytest.mark.parametrize(("fault", "outcome"), [("", "passed"), ("y *= 1.1", "failed")])
def test_samples_are_checked_where_nothing_can_be_generated(plan, check, configure, engines, fault, outcome):
    plan("m", make_model(VALUES, table=weights(0, 2, 8)), {**RANGE, "a": bounds([5], [7], [9])}, fault=fault)
    np.savez(engines / "real.npz", x=np.ones((7, 8)), a=np.ones(7, int))
    configure("samples = 'real.npz'")
    result = check("accuracy")
    assert result.outcome == outcome and (fault or "generated cases" in result.not_checked[0])
    assert check("sequence").outcome == "skipped"
