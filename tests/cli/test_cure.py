"""From a red engine to a green one, by what the commands print."""

import re
import shlex

import numpy as np
import onnx
import pytest
import tomlkit

from tests import models
from tests.narrowing import narrowed
from trtcheck import Engine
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

    def build(model, settings="", typed=True, half=True):
        (sources := tmp_path / "sources").mkdir()
        onnx.save(model, sources / "m.onnx")
        onnx.save(narrowed(model, "float16"), sources / "half.onnx")
        how = ("build_from = 'half.onnx'" if typed else "precision = 'fp16'") * half
        (sources / "trtcheck.toml").write_text(f"[engines.m]\nengine = 'm.engine'\n{PROFILE}\n{how}\n{settings}\n")
        done = cli("build", sources, "--out", engines)
        assert done.code == 0, done.text

    return build


def apply(text, home):
    if added := re.search(r"Add this to (.*):\n\n((?:.+\n)+)", text):
        with (home / added[1]).open("a") as file:
            file.write(added[2])
        return
    changed = re.search(r"In (.*), set this under \[engines.m\]:\n\n((?:.+\n)+)", text)
    assert changed, text
    document = tomlkit.parse((home / changed[1]).read_text())
    document["engines"]["m"].update(tomlkit.parse(changed[2]))
    (home / changed[1]).write_text(document.as_string())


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
        apply(located.text, engines.parent)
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
    assert "None of these makes it pass" in text and "keep_float32" not in text


def test_a_sample_that_overflows_is_cured(shipped, follow, tmp_path):
    model = normalizing()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights(0, 8, 32), "w"))
    np.save(tmp_path / "loud.npy", weights(5, 2, 8) * 900)
    shipped(model, f"samples = '{tmp_path / 'loud.npy'}'")
    assert '"squares"' in follow()


def miscompiled(factor):
    """The double's builder gets the Sigmoid wrong, by this factor."""
    graph = """(float[n,8] x) => (float[n,6] y) {
        a = MatMul(x, w)  b = Neg(a)  c = Sigmoid(b)  d = MatMul(c, u)  e = Tanh(d)  y = MatMul(e, v) }"""
    model = make_model(graph, w=weights(0, 8, 16), u=weights(1, 16, 16), v=weights(2, 16, 6))
    model.graph.node[2].doc_string = factor
    return model


@pytest.mark.parametrize(
    ("condition", "half", "tries", "setting"),
    [
        ("half", True, 1, 'keep_float32 = ["b", "c"]'),
        ("'b' not in marked", False, 1, 'unfuse = ["a", "b", "c"]'),
        ("level != 1", False, 3, 'trtexec = "trtexec --builderOptimizationLevel=1"'),
        ("len(profiles) == 1", False, 4, "profiles = [{x = {min = [1, 8], max = [1, 8], opt = [1, 8]}}, {x = {min"),
        (
            "any(limits['max'][0] > 1 for profile in profiles for limits in profile.values())",
            False,
            5,
            "a static profile, which takes only x [1,8]",
        ),
    ],
)
def test_a_fault_of_the_builder_gets_the_first_change_that_cures_it(shipped, follow, condition, half, tries, setting):
    shipped(miscompiled(f"factor: 1.5 if {condition} else 1"), half=half)
    text = follow()
    assert (
        "gives the engine's outputs bit for bit" in text and "Layer" in text and "makes 'c': relative error 50%" in text
    )
    assert text.count("\ntry ") == tries and setting in text and " ms, and took " in text, text


@pytest.mark.contract
def test_unfuse_keeps_the_outputs_and_refuses_an_unknown_tensor(shipped, cli, engines, configure):
    shipped(miscompiled(""), "build.unfuse = 'b'", half=False)
    assert list(Engine(engines / "m.engine").signature.outputs) == ["y"]
    assert re.search("not fused across +b +the configuration", cli("build", engines, "--dry-run").text)
    configure("build.unfuse = ['bb']")
    done = cli("build", engines, "--dry-run")
    assert done.code == 1 and "makes 'bb'" in done.text


def test_what_was_tried_is_listed_if_nothing_cures_it(shipped, check, cli, tmp_path):
    shipped(miscompiled("factor: 1.5"), half=False)
    done = cli("locate", tmp_path / check("accuracy").bundle)
    assert done.code == 0 and done.text.count("the bundle still fails") == 5
    assert "has 2 of 6 nodes" in done.text and done.text.endswith("None of these makes it pass.\n")


def test_a_change_that_only_moves_the_fault_is_no_cure(shipped, check, cli, tmp_path):
    moved = "if len(x) == (2 if context._engine._header['marked'] else 1): y *= 2"
    shipped(miscompiled(f"fault: if 'x' in locals() and 'y' in locals():\n  {moved}"), half=False)
    text = cli("locate", tmp_path / check("accuracy").bundle).text
    assert re.search(r"try 1: no fusion .*: the bundle passes, but x float32\[2,8\] .*fails", text), text


def test_a_cast_to_its_own_type_does_not_undo_float32(shipped, follow):
    model = normalizing()
    model.graph.node[2].input[0] = "same"
    model.graph.node.insert(2, onnx.helper.make_node("Cast", ["squares"], ["same"], to=onnx.TensorProto.FLOAT))
    shipped(model)
    assert 'keep_float32 = ["squares", "mean", "root"]' in follow()
