"""From a red FP16 engine to a green one, by what the commands print."""

import re
import shlex

import numpy as np
import onnx
import pytest

from tests import models
from tests.narrowing import narrowed
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.discover import discover

PROFILE = "profiles = [{ x = { min = [1, 8], opt = [4, 8], max = [16, 8] } }]"


def normalizing():
    """Its squares leave float16's range."""
    graph = """(float[n,8] x) => (float[n,6] y) {
        a = MatMul(x, w)  squares = Mul(a, a)  mean = ReduceMean <axes = [1]> (squares)  root = Sqrt(mean)
        unit = Div(a, root)  b = Tanh(unit)  y = MatMul(b, v) }"""
    return make_model(graph, w=weights(0, 8, 32) * 200, v=weights(1, 32, 6))


def cancelling():
    """Between its offset and the way back, float16 has too few digits."""
    graph = """(float[n,8] x) => (float[n,6] y) {
        a = MatMul(x, w)  b = Tanh(a)  up = Add(b, far)  down = Sub(up, far)  c = Tanh(down)  y = MatMul(c, v) }"""
    return make_model(graph, w=weights(0, 8, 32), v=weights(1, 32, 6), far=500.0)


@pytest.fixture
def shipped(engines, cli, tmp_path):
    """Builds engines/ from a float32 model and, unless the builder is to lower it, its float16 form."""

    def build(model, settings="", typed=True):
        (sources := tmp_path / "sources").mkdir()
        onnx.save(model, sources / "m.onnx")
        onnx.save(narrowed(model, "float16"), sources / "half.onnx")
        how = "build_from = 'half.onnx'" if typed else "precision = 'fp16'"
        (sources / "trtcheck.toml").write_text(f"[engines.m]\nengine = 'm.engine'\n{PROFILE}\n{how}\n{settings}\n")
        done = cli("build", sources, "--out", engines)
        assert done.code == 0, done.text

    return build


@pytest.fixture
def follow(cli, check, outcomes, run_pytest, engines):
    """Does what a red run and each later command say. Gives what `locate` has printed."""

    def run(*options, by_pytest=False):
        if by_pytest:
            red = run_pytest("-k", "accuracy")
            assert red.code == 1, red.text
            message = red.text
        else:
            message = check("accuracy", seed=1, examples=4).message
        located = cli(*shlex.split(re.search(r"locate: +trtcheck (.*)", message)[1]), *options)
        setting = re.search(r"Add this to (.*):\n\n((?:.+\n)+)", located.text)
        assert setting, located.text
        with (engines.parent / setting[1]).open("a") as file:
            file.write(setting[2])
        built = cli(*shlex.split(re.search("Then: trtcheck (.*)", located.text)[1]))
        assert built.code == 0, built.text
        if by_pytest:
            green = run_pytest(*shlex.split(re.search("Next: pytest (.*)", built.text)[1]), "-rs", folder=None)
            assert green.code == 0, green.text
        else:
            found = outcomes(re.search("Next: pytest --engine-dir=(.*)", built.text)[1], examples=50)
            assert found["accuracy"] == "passed" and "failed" not in found.values(), found
        return located.text

    return run


@pytest.mark.contract
def test_an_overflow_is_cured(shipped, follow, tmp_path):
    shipped(normalizing())
    text = follow(by_pytest=True)
    assert "first tensor to leave float16's range is 'squares'" in text and text.count("\ntry ") == 1
    (target,) = discover([tmp_path / "engines-2"])
    assert target.settings.build.keep_float32 == ("squares", "mean", "root")
    kinds = {tensor.name: tensor.data_type for tensor in onnx.load(target.settings.build_from).graph.initializer}
    assert kinds == {"w": onnx.TensorProto.FLOAT16, "v": onnx.TensorProto.FLOAT16}


@pytest.mark.modelopt
def test_an_overflow_of_a_float32_file_is_cured_through_model_optimizer(shipped, follow, modelopt):
    shipped(normalizing(), typed=False)
    text = follow("--modelopt-python", modelopt, by_pytest=True)
    assert 'keep_float32 = ["squares", "mean", "root"]\nconvert = "autocast"' in text


def test_without_model_optimizer_the_setting_is_still_printed(shipped, check, cli, tmp_path):
    shipped(normalizing(), typed=False)
    text = cli("locate", tmp_path / check("accuracy").bundle).text
    assert "could not be tried" in text and "nvidia-modelopt[onnx]" in text and '["squares", "mean", "root"]' in text


def test_a_loss_of_accuracy_is_cured_by_the_fewest_nodes(shipped, follow):
    shipped(cancelling(), "outputs.y = { atol = 0.02 }\ninputs.x = { range = [-3, 3] }")
    assert 'keep_float32 = ["up", "down"]' in follow()


def test_a_wrong_weight_is_not_cured(candidate, cli):
    text = cli("locate", candidate(narrowed(models.dense(seed=1), "float16"), models.dense())).text
    assert "Keeping nodes in float32 does not cure it" in text and "keep_float32" not in text


def test_a_sample_that_overflows_is_cured(shipped, follow, tmp_path):
    model = normalizing()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights(0, 8, 32), "w"))
    np.save(tmp_path / "loud.npy", weights(5, 2, 8) * 900)
    shipped(model, f"samples = '{tmp_path / 'loud.npy'}'")
    assert '"squares"' in follow()
