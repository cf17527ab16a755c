"""Plans, plugins and ONNX files that cannot be loaded, and where the precision comes from."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck import Engine, Reference, TrtcheckError
from trtcheck.commands.demo.text import make_model, narrowed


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


def test_external_data(engines, check, plan):
    plan("m", models.dense(), models.ROWS, reference=None)
    onnx.save(models.dense(), engines / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert check("accuracy").outcome == "passed"
    (engines / "m.data").write_bytes(b"short")
    assert "m.onnx: its external data cannot be loaded" in check("accuracy").message
    (engines / "m.data").unlink()
    assert "m.data: cannot be read" in check("accuracy").message


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (models.dense().SerializeToString()[:300], "not an ONNX model, or it is truncated"),
        (b"<html>404</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            make_model("(float[2] x) => (float[2] y) { y = Frobnicate(x) }").SerializeToString(),
            "cannot load this model.*Frobnicate",
        ),
    ],
)
def test_a_broken_onnx(tmp_path, data, message):
    (path := tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(TrtcheckError, match=f"m.onnx: .*{message}"):
        Reference(path)


@pytest.mark.parametrize(
    ("name", "model", "options", "settings", "precision"),
    [
        ("m", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_fp32", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_half", models.dense(), {}, "", "fp16 (from the file's name)"),
        ("m", narrowed(models.dense(), "bfloat16"), {}, "", "bf16 (from the ONNX)"),
        ("m", models.dense(), {"layers": '"Format/Datatype": "Half"'}, "", "fp16 (from the engine)"),
        ("m_half", models.dense(), {}, "precision = 'fp32'", "fp32 (configured)"),
    ],
)
def test_precision(plan, check, configure, name, model, options, settings, precision):
    plan(name, model, models.ROWS, **options)
    configure(settings, name)
    result = check("accuracy", examples=0)
    assert (result.precision, result.outcome) == (precision, "passed")
