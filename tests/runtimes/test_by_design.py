"""Outputs that an engine writes only in part, and inputs that it writes to."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import models
from trtcheck import Engine
from trtcheck.cli.demo.models import make_model

CHECKS = ["accuracy", "sequence", "batch", "concurrency", "cuda_graph", "golden", "timing"]
SKIPS_ZEROS = "unwritten['y'] = y == 0\n"
WRITE = "ctypes.memset(context._addresses['{}'] + {}, 1, 4)\n"
BOTH = "outputs.y.partly_written = true\ninputs.x.modified = true"


def sparse():
    """Its second output is never zero, and its first always has elements that are and elements that are not."""
    graph = "(float[n,8] x) => (float[n,8] y, float[n,8] z) { a = Sin(x)  z = Add(a, two)  y = Mul(z, gate) }"
    return make_model(graph, two=2.0, gate=[1.0, 1, 1, 0, 0, 1, 0, 0])


def test_every_check_passes_with_the_settings(plan, configure, check):
    plan("m", sparse(), models.ROWS, fault=SKIPS_ZEROS + WRITE.format("x", 0) + "milliseconds = 9")
    configure(BOTH)
    assert check("golden", update_golden=True).outcome == check("timing", update_timings=True).outcome == "passed"
    outcomes = {name: check(name, examples=4).outcome for name in ("signature", *CHECKS)}
    assert set(outcomes.values()) == {"passed"}, outcomes


@pytest.mark.parametrize("name", CHECKS)
def test_a_failure_names_the_settings(plan, check, name):
    plan("m", sparse(), models.ROWS, fault=SKIPS_ZEROS + WRITE.format("x", 0))
    message = check(name, update_golden=True, update_timings=True).message
    assert "`partly_written` allows that" in message and "`modified` allows that" in message


@pytest.mark.parametrize(
    ("fault", "headline"),
    [
        ("y *= 1.1", "'y' is wrong"),
        ("unwritten['y'][:, 0] = True", "'y' is wrong"),
        ("unwritten['y'][:] = True", "'y' has elements that were never written"),
        ("unwritten['z'] = y == 0", "'z' has elements that were never written"),
        (WRITE.format("y", "y.nbytes"), "wrote out of bounds of 'y'"),
        (WRITE.format("x", "x.nbytes"), "wrote out of bounds of 'x'"),
    ],
)
def test_the_settings_excuse_nothing_else(plan, configure, check, fault, headline):
    plan("m", sparse(), models.ROWS, fault=SKIPS_ZEROS + fault)
    configure(BOTH)
    result = check("accuracy")
    assert result.outcome == "failed" and headline in result.message.partition("\n")[0]


def test_a_reference_engine_may_leave_the_same_elements_unwritten(plan, configure, check):
    for name in ("m", "old"):
        plan(name, sparse(), models.ROWS, fault=SKIPS_ZEROS, reference=None)
    configure("reference = 'old.engine'\noutputs.y.partly_written = true")
    result = check("accuracy", "m")
    assert (result.outcome, result.message) == ("passed", "")


@pytest.mark.parametrize("model", [models.leading(), make_model("(float[n,3] x, float[n] scores) => (float[n,3] y) { y = Abs(x) }")])  # fmt: skip
def test_no_call_shows_what_an_earlier_one_wrote(plan, model):
    with Engine(plan("m", model, models.LEADING, fault=SKIPS_ZEROS), partly_written=["y"]) as engine:
        context = engine.context()
        for run in (context.run, lambda inputs: context.guarded_run(inputs)[0]):
            for shift in range(4):
                x = np.roll(np.eye(4, 3, dtype=np.float32), shift, 0)
                assert_array_equal(run({"x": x, "scores": np.ones(4, np.float32)})["y"], x)
