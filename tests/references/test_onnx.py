"""ONNX files as references."""

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck import Reference, TrtcheckError
from trtcheck.commands.demo.text import make_model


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


def test_float_indices_of_a_one_hot_are_truncated(reference):
    model = make_model("(float[2] x) => (float[2,3] y) { y = OneHot(x, depth, values) }", depth=3.0, values=[0.0, 1.0])
    assert reference(model).run({"x": np.float32([1.25, -1.5])})["y"].tolist() == [[0, 1, 0], [0, 0, 1]]


def test_tensors_of_different_sizes_may_share_a_dimensions_name(reference):
    body = "p = Sin(a)  q = ReduceSum(p)  r = Add(b, q)  s = Neg(r)  y = ReduceSum(s)"
    model = make_model(f"(float[n,4] a, float[n,4] b) => (float[1,1] y) {{ {body} }}")
    assert reference(model).run({"a": np.zeros((2, 4), "f"), "b": np.ones((9, 4), "f")})["y"].item() == -36
