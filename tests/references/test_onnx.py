"""ONNX files as references."""

import os

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck import Reference, TrtcheckError
from trtcheck.cli.demo.models import make_model


def test_external_data(engines, check, plan):
    plan("m", models.dense(), models.ROWS, reference=None)
    onnx.save(models.dense(), engines / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert check("accuracy").outcome == "passed"
    (engines / "m.data").write_bytes(b"short")
    assert "m.onnx: its external data cannot be loaded" in check("accuracy").message
    (engines / "m.data").unlink()
    assert "m.data: does not exist" in check("accuracy").message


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


def test_float_indices_of_a_one_hot_are_truncated(reference):
    model = make_model("(float[2] x) => (float[2,3] y) { y = OneHot(x, depth, values) }", depth=3.0, values=[0.0, 1.0])
    assert reference(model).run({"x": np.float32([1.25, -1.5])})["y"].tolist() == [[0, 1, 0], [0, 0, 1]]


def test_tensors_of_different_sizes_may_share_a_dimensions_name(reference):
    body = "p = Sin(a)  q = ReduceSum(p)  r = Add(b, q)  s = Neg(r)  y = ReduceSum(s)"
    model = make_model(f"(float[n,4] a, float[n,4] b) => (float[1,1] y) {{ {body} }}")
    assert reference(model).run({"a": np.zeros((2, 4), "f"), "b": np.ones((9, 4), "f")})["y"].item() == -36


@pytest.mark.parametrize("links", ["symbolic", "hard", "only the graph"])
def test_a_model_cache_keeps_its_files_behind_links(engines, check, plan, tmp_path, links):
    plan("m", models.dense(), models.ROWS, reference=None)
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(models.dense(), blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    if links == "only the graph":
        (blobs / "m.onnx").symlink_to((blobs / "m.onnx").rename(tmp_path / "blob"))
        (engines / "m.onnx").symlink_to(blobs / "m.onnx")
    else:
        for name in ("m.onnx", "m.data"):
            blob = (blobs / name).rename(blobs / f"{len(name)}-{name[-1]}")
            (os.symlink if links == "symbolic" else os.link)(blob, engines / name)
    assert check("accuracy").outcome == check("golden", update_golden=True).outcome == "passed"


@pytest.mark.parametrize("location", ["../m.data", "/m.data"])
def test_external_data_is_not_read_from_another_folder(tmp_path, location):
    onnx.save(model := models.dense(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(TrtcheckError, match="lies outside its folder"):
        Reference(tmp_path / "m.onnx")


def test_a_newer_ir_version_alone_is_no_obstacle(candidates):
    model = models.dense()
    model.ir_version = 99
    assert candidates(model, model).outcome == "passed"


def needing_a_plugin():
    model = make_model("(float[n,8] x) => (float[n,6] y) { y = trt.plugins.Custom(x) }")
    model.opset_import.add(domain="trt.plugins", version=1)
    return model


def test_a_reference_that_cannot_load_stops_only_accuracy(plan, run_pytest, tmp_path):
    plan("m", models.dense(), models.ROWS, reference=needing_a_plugin(), fault="milliseconds = 9")
    (tmp_path / "test_own.py").write_text("def test_own(trt_reference): pass")
    done = run_pytest("--trt-update-golden", "--trt-update-timings")
    skipped = {result.check: result.message for result in done.report.results if result.outcome != "passed"}
    assert done.code == 1 and set(skipped) == {"accuracy", "batch", "test_own.py::test_own[m-p0]"}
    assert "The reference cannot be loaded" in skipped["accuracy"] and "Custom" in skipped["accuracy"]
    assert " UNCHECKED " in done.text and (tmp_path / "golden/m/manifest.json").exists()
    strict = run_pytest("--trt-strict", "-m", "trtcheck")
    assert list(strict.failures()) == ["accuracy[m-p0]"] and "No values were compared" not in strict.text


def test_the_other_checks_still_find_faults_then(plan, check):
    plan("m", models.dense(), models.ROWS, reference=needing_a_plugin(), fault="y += len(history)")
    assert check("sequence").outcome == "failed"
