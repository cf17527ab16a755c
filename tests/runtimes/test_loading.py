"""Plans and plugins that cannot be loaded."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests import models
from trtcheck import Engine, TrtcheckError
from trtcheck.cli.demo.models import make_model


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"version": "9"}, "another version of TensorRT. Rebuild it here with `trtcheck build`"),
        ({"other_gpu": True}, "built for another GPU"),
        ({"plugin": "NMS"}, "needs a plugin.*\n  TensorRT: .*Cannot find plugin: NMS"),
        ({"host_code": True}, "set allow_host_code = true"),
        ({"dtypes": {"x": "INT4"}}, "'x' is INT4"),
        ({"formats": {"y": "DLA_HWC4"}}, "'y' has the layout DLA_HWC4"),
    ],
)
def test_a_refused_plan_has_its_cause(plan, header, message):
    with pytest.raises(TrtcheckError, match=f"m.engine: .*{message}"):
        Engine(plan("m", models.doubler(), models.ROWS, **header))


def test_host_code_runs_when_allowed(plan):
    assert Engine(plan("m", models.doubler(), models.ROWS, host_code=True), allow_host_code=True).profiles


def test_plugins_in_python_and_in_a_library(plan, tmp_path, monkeypatch):
    (module := tmp_path / "ops.py").write_text("import tensorrt\ntensorrt.CREATORS.add('FromPython')")
    assert Engine(plan("a", models.doubler(), models.ROWS, plugin="FromPython"), plugins=[module]).profiles
    library = tmp_path / "libops.so"
    monkeypatch.setattr("ctypes.CDLL", lambda path, mode: SimpleNamespace(getCreators=None))
    assert Engine(plan("b", models.doubler(), models.ROWS, plugin="libops.so"), plugins=library).profiles


def test_chw16(plan):
    model = make_model("(float16[2,35,3,5] x) => (float16[2,35,3,5] y) { y = Neg(x) }")
    value = np.arange(1050, dtype=np.float16).reshape(2, 35, 3, 5)
    context = Engine(plan("m", model, formats={"x": "CHW16", "y": "CHW16"})).context()
    np.testing.assert_array_equal(context.run({"x": value})["y"], -value)


@pytest.mark.parametrize(("room", "budget"), [(100, 100), (5000, 1024)])
def test_weights_are_streamed_only_if_they_do_not_fit(plan, room, budget):
    path = plan("m", models.doubler(), models.ROWS, built={"flags": ["WEIGHT_STREAMING"]}, room_for_weights=room)
    with Engine(path) as engine:
        assert engine.context().run({"x": np.ones((1, 8), np.float32)})["y"].tolist() == [[2] * 8]
        assert engine.handle.weight_streaming_budget_v2 == budget
