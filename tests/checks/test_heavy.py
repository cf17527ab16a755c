"""Profiles whose cases are large get them from a few rows, and must not see less for it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.plans import bounds
from trtcheck.cases.rows import rows_of
from trtcheck.cases.strategies import draw_cases
from trtcheck.cases.values import make_inputs
from trtcheck.cli.demo.models import make_model
from trtcheck.config.discover import discover
from trtcheck.session.runner import Runner

PROFILE = {"x": bounds([1, 1, 64], [4, 16, 64], [32, 1030, 64])}
ROW_BY_ROW = "y = Tanh(x)"
ACROSS_ROWS = "mean = ReduceMean <axes = [0]> (x)  d = Sub(x, mean)  e = Add(d, x)  y = Tanh(e)"
# As an expert with a capacity does, it drops the rows that come after the first eight.
IN_LARGE_BATCHES = """
    one = Constant <value = float {1}> ()  axis = Constant <value = int64 {0}> ()  most = Constant <value = float {8}> ()
    zeros = Sub(x, x)  ones = Add(zeros, one)  place = CumSum(ones, axis)  late = Greater(place, most)
    t = Tanh(x)  y = Where(late, x, t)"""
# These make it heavy, and ONNX Runtime's optimizer removes them.
BALLAST = "".join(f"b{n + 1} = Identity(b{n})  " for n in range(130))


def heavy_model(body, more=""):
    body = body.replace("(x", "(b130").replace("x)", "b130)").replace(" x,", " b130,")
    return make_model(f"(float[n,t,64] x{more}) => (float[n,t,64] y) {{ b0 = Identity(x)  {BALLAST} {body} }}")


@pytest.fixture
def heavy(plan):
    return lambda body=ROW_BY_ROW, **options: plan("m", heavy_model(body), PROFILE, **options)


@pytest.fixture
def runner(heavy, engines):
    heavy()
    with Runner(*discover([engines])) as runner:
        yield runner


@pytest.mark.parametrize(("body", "batch"), [(ROW_BY_ROW, "n"), (ACROSS_ROWS, ""), (IN_LARGE_BATCHES, "")])
def test_rows_are_taken_apart_only_if_the_reference_keeps_them_apart(heavy, engines, check, body, batch):
    heavy(body)
    with Runner(*discover([engines])) as runner:
        assert (runner.space(0).is_heavy, runner.space(0).batch) == (True, batch)
    assert "failed" not in [check(name, examples=4).outcome for name in ("accuracy", "sequence", "batch")]


def test_an_engine_that_lacks_what_large_batches_do_fails(plan, check):
    plan("m", heavy_model(ROW_BY_ROW), PROFILE, reference=heavy_model(IN_LARGE_BATCHES))
    assert "'y' is wrong" in check("accuracy").message


def test_large_tensors_alone_are_not_heavy_and_a_label_is_never_shared(plan, engines):
    plan("m", make_model("(float[n,t,64] x) => (float[n,t,64] y) { y = Tanh(x) }"), PROFILE)
    with Runner(*discover([engines])) as runner:
        assert not runner.space(0).is_heavy
    labelled = PROFILE | {"label": bounds([1, 1, 1], [4, 1, 1], [32, 1, 1])}
    plan("m", heavy_model("y = Add(x, label)", ", float[n,1,1] label"), labelled)
    with Runner(*discover([engines])) as runner:
        space = replace(runner.space(0), pool=1)
        assert space.batch and len(np.unique(make_inputs(space, space.case({"n": 32, "t": 9}, 1))["label"])) == 32


@pytest.mark.parametrize(
    "fault",
    [
        "y[16:] = y[:len(y[16:])]",
        "y[1:] += 0.02 * y[:-1]",
        "y[29:30] = y[28:29]",
        "y[:] = history[-1].outputs['y'] if history and history[-1].outputs['y'].shape == y.shape else y",
        "y[20:, 700:] *= 1.1",
    ],
)
def test_a_fault_of_some_rows_is_still_found(heavy, check, monkeypatch, fault):
    monkeypatch.setattr("trtcheck.failures.shrink.SECONDS", 0)
    heavy(fault=fault)
    assert "'y' is wrong" in check("accuracy").message


def test_the_reference_computes_each_row_once_and_gives_the_whole_batch(runner, monkeypatch):
    space = runner.space(0)
    runs = []
    run = runner.reference.run
    monkeypatch.setattr(runner.reference, "run", lambda inputs: runs.append(len(inputs["x"])) or run(inputs))
    for seed, count in enumerate((32, 5, 17), 1):
        call = runner.prepare(replace(space, pool=7).case({"n": count, "t": 9}, seed))
        np.testing.assert_allclose(call.expected["y"], np.tanh(call.inputs["x"]), atol=1e-6)
    assert runs == [1] * 4


def test_each_run_has_other_rows_but_at_seed_0_and_seeds_in_a_row_differ(runner):
    def values(pool, seed):
        space = replace(runner.space(0), pool=pool)
        return make_inputs(space, space.case({"n": 1, "t": 3}, seed))["x"].tobytes()

    assert values(1, 0) == values(2, 0)
    assert len({values(pool, seed) for pool in (1, 2) for seed in range(5, 9)}) == 8
    space = replace(runner.space(0), pool=1)
    assert len(set(rows_of(space, space.case({"n": 4, "t": 3}, 1)))) == 4


def test_each_dimension_is_drawn_large_but_only_one_at_a_time(runner):
    sizes = [dict(case.sizes) for case in draw_cases(runner.space(0), 60, 0)]
    assert {(size["n"] > 4, size["t"] > 128) for size in sizes} == {(False, False), (True, False), (False, True)}
