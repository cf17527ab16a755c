"""Nothing in an engine folder is passed over in silence."""

import numpy as np
import onnx
import pytest

from tests import models
from tests.config.test_discovery import touch
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model
from trtcheck.config.discover import discover
from trtcheck.core import ConfigError

ROWS = np.ones((2, 8), np.float32)


def test_a_subfolders_configuration_is_read_and_inherits_the_defaults(engines):
    touch(engines, "top.engine a/m.engine b/m.engine b/new.onnx b/deep/n.engine")
    (engines / "trtcheck.toml").write_text("[defaults]\nexamples = 7\nplugins = 'ops.py'")
    (engines / "b/trtcheck.toml").write_text(
        "[defaults]\nprecision = 'fp16'\n[engines.m]\nexamples = 9\n[engines.extra]\nengine = 'new.onnx'"
    )
    found = {target.name: target.settings for target in discover([engines])}
    assert {name: (settings.examples, settings.precision) for name, settings in found.items()} == {
        "top": (7, None),
        "a.m": (7, None),
        "b.m": (9, "fp16"),
        "n": (7, "fp16"),
        "extra": (7, "fp16"),
    }
    assert found["n"].plugins == (str(engines / "ops.py"),) and found["extra"].engine == str(engines / "b/new.onnx")


def test_a_mistake_in_a_subfolders_configuration_names_that_file(engines):
    touch(engines, "top.engine team/m.engine")
    (engines / "team/trtcheck.toml").write_text("engines.top.examples = 1")
    with pytest.raises(ConfigError, match=r"team/trtcheck.toml: engines.top matches no engine"):
        discover([engines])


def test_init_leaves_a_subfolders_engines_to_its_file(plan, cli, engines):
    plan("top", models.dense(), models.ROWS)
    plan("team/m", models.dense(), models.ROWS)
    (engines / "team/trtcheck.toml").write_text("engines.m.examples = 3")
    assert "left to that file" in cli("init", engines).text
    assert {target.name: target.settings.examples for target in discover([engines])} == {"m": 3, "top": 50}


def test_dangling_links_fail_by_name(plan, engines, run_pytest):
    plan("m", models.dense(), models.ROWS)
    for name in ("lost.engine", "unmounted", "notes.txt"):
        (engines / name).symlink_to(f"/nowhere/{name}")
    failures = run_pytest("-k", "signature").failures()
    assert list(failures) == ["signature[lost-p0]", "signature[unmounted-p0]"]
    assert all("is a link to /nowhere/" in text for text in failures.values())


def test_a_dangling_engine_folder_is_named(tmp_path):
    (tmp_path / "latest").symlink_to("build-7")
    with pytest.raises(ConfigError, match="latest is a link to build-7, which is not there"):
        discover([tmp_path / "latest"])


@pytest.fixture
def photos(plan, engines, configure):
    plan("m", models.dense(), models.ROWS, fault="if (x == 42).all(): y += 1")
    (engines / "photos/cats").mkdir(parents=True)
    np.savez(engines / "photos/a.npz", x=ROWS)
    configure("samples = 'photos'")
    return engines / "photos"


def test_samples_in_subfolders_are_run_and_told_apart(photos, check):
    np.savez(photos / "cats/a.npz", x=ROWS * 42)
    assert "(cats/a.npz)" in check("accuracy").message


@pytest.mark.parametrize("pattern", ["photos", "photos/**/*.npz"])
def test_sidecar_files_are_no_samples(photos, check, configure, pattern):
    (photos / "._a.npz").write_bytes(b"\0\5\x16\7")
    configure(f"samples = '{pattern}'")
    result = check("accuracy")
    assert result.outcome == "passed" and not result.not_checked


def test_other_files_among_the_samples_are_listed(photos, check):
    touch(photos, "cats/1.jpg cats/2.jpg README.md")
    assert "1.jpg and 1 more, since samples end in" in check("accuracy").not_checked[0]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("b.npz", lambda path: path.symlink_to("gone.npz"), "b.npz is a link to gone.npz"),
        ("dogs", lambda path: path.symlink_to("gone"), "dogs is a link to gone"),
        ("b.npz", lambda path: path.touch(), "b.npz: the file is empty"),
        ("b.json", lambda path: path.write_text("[]"), "b.json: it holds no case"),
        ("b.npz", np.savez, "b.npz: "),
    ],
)
def test_a_sample_that_holds_nothing_is_named(photos, check, name, make, message):
    make(photos / name)
    result = check("accuracy", "m")
    assert result.outcome == "failed" and message in result.message


def test_one_pattern_of_two_that_matches_nothing_is_named(photos, check, configure):
    configure("samples = ['photos', 'fotos/*.npz']")
    assert "no file matches" in (message := check("accuracy").message) and "fotos/*.npz" in message


@pytest.mark.parametrize(("engine", "is_guess"), [("net_b4", True), ("net-1x8x8", True), ("net_fp16", False), ("net.onnx_b4_gpu0_fp16", False)])  # fmt: skip
def test_a_pairing_that_was_a_guess_says_so(plan, check, engines, engine, is_guess):
    plan(engine, models.dense(), models.ROWS, reference=None)
    onnx.save(models.dense(), engines / "net.onnx")
    result = check("signature")
    assert result.outcome == "passed" and any("net.onnx is a guess" in note for note in result.notes) == is_guess


def test_a_guess_is_dropped_if_the_signatures_differ(plan, check, engines):
    graph = "(float[1,{0}] x) => (float[1,{0}] y) {{ y = Tanh(x) }}"
    plan("efficientnet_b4", make_model(graph.format(380)), {"x": bounds([1, 380])}, reference=None)
    onnx.save(make_model(graph.format(224)), engines / "efficientnet.onnx")
    for name in ("signature", "accuracy"):
        result = check(name)
        assert (
            result.is_unchecked == (name == "accuracy")
            and "efficientnet.onnx has a similar name, but does not fit" in result.message
        )


@pytest.mark.parametrize(("name", "reference"), [("accuracy", models.dense(1)), ("signature", models.doubler())])
def test_a_failure_names_the_references_file(plan, check, engines, name, reference):
    plan("net_fp32", models.dense(), models.ROWS, reference=None)
    onnx.save(reference, engines / "net.onnx")
    assert f"net_fp32.engine, reference {engines / 'net.onnx'}" in check(name).message


@pytest.mark.parametrize(
    "line",
    [r'onnx = "models\unet.onnx"', r'onnx = "models\net.onnx"', r"onnx = 'models\m.onnx'", r"samples = 'a\*.npz'"],
)
def test_a_windows_path_gets_a_hint(engines, configure, line):
    touch(engines, "m.engine")
    configure(line)
    with pytest.raises(ConfigError, match=r"trtcheck.toml: .*Write a path with / between its folders"):
        discover([engines])


def test_init_writes_valid_toml_whatever_the_names(plan, cli, engines):
    model, name = models.dense(), 'x"\\\n\x1b\x7f'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n\r\x00"
    plan("m\x1b[31m\x7f", model, {name: models.ROWS["x"]})
    assert cli("init", engines).code == 0
    (target,) = discover([engines])
    assert target.table == "m\x1b[31m\x7f" and list(target.settings.profiles[0]) == [name]
