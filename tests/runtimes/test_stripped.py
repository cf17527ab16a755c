"""Plans with and without their weights, on the double and on real TensorRT alike."""

import re

import numpy as np
import pytest

from tests import models
from trtcheck import Engine, TrtcheckError
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.tensorrt.library import library

pytestmark = pytest.mark.contract


@pytest.fixture
def plan(plan):
    def write(*arguments, weights):
        if weights and library().is_rtx and re.search(r"H[12]00", open_gpu().name):
            pytest.skip("TensorRT-RTX builds no refittable plan for Hopper")
        return plan(*arguments, weights=weights)

    return write


@pytest.fixture(params=["current", "before_10_14"])
def version(request, monkeypatch):
    if request.param == "before_10_14":
        monkeypatch.delattr(library().trt.ICudaEngine, "get_engine_stat", raising=False)


@pytest.mark.parametrize("weights", ["stripped", "excluded"])
def test_a_plan_without_its_weights_is_refused(version, plan, weights):
    path = plan("m", models.dense(), models.ROWS, weights=weights)
    with pytest.raises(TrtcheckError, match=r"m.engine: this plan is weight-stripped.*Refit it from its ONNX file"):
        Engine(path)


@pytest.mark.parametrize("weights", [None, "refittable", "refitted"])
def test_a_plan_with_its_weights_runs(version, plan, reference, weights):
    inputs = {"x": np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)}
    with Engine(plan("m", models.dense(), models.ROWS, weights=weights)) as engine:
        got = engine.context().run(inputs)["y"]
    np.testing.assert_allclose(got, reference(models.dense()).run(inputs)["y"], atol=0.02)


def test_a_run_names_a_stripped_plan_and_does_not_call_it_wrong(plan, run_pytest, tmp_path):
    plan("m", models.dense(), models.ROWS, weights="stripped")
    done = run_pytest()
    (message,) = done.failures().values()
    assert done.code == 1 and "weight-stripped" in message
    assert "relative error" not in done.text and not list(tmp_path.glob("report/failures/*"))
