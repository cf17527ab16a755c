"""The pytest command, as a user runs it."""

import json
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import onnx
import pytest

from tests import models
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model


def test_an_idle_plugin_imports_nothing_heavy(run_pytest, tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "import sys\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('trtcheck')\n"
        "    assert not {'numpy', 'onnx', 'torch', 'rich', 'jinja2', 'trtcheck.checks'} & set(sys.modules)\n"
        "def test_own(trt_runner): pass\n"
    )
    done = run_pytest("-p", "no:hypothesispytest", folder=None)
    assert done.code == 0 and "1 passed, 1 skipped" in done.text


def test_the_libraries_that_run_models_stay_in_the_worker(plan, run_pytest, tmp_path):
    plan("m", models.dense(), models.ROWS, fault="milliseconds = 9\nif captured: y += 1")
    (tmp_path / "test_last.py").write_text(
        "import sys\ndef test_it(): assert not {'onnx', 'onnxruntime', 'torch', 'tensorrt'} & set(sys.modules)"
    )
    done = run_pytest("--trt-update-golden")
    assert list(done.failures()) == ["cuda_graph[m-p0]"] and "1 failed, " in done.text and "test_last.py ." in done.text


def test_one_command_gives_a_verdict_for_each_engine_and_profile(plan, run_pytest, run_inline, engines, tmp_path):
    plan("good", models.dense(), models.ROWS, models.MORE_ROWS)
    plan("altered", demo.classifier(damage=0.01), models.IMAGES, reference=demo.classifier())
    (engines / "torn.plan").write_bytes((engines / "good.engine").read_bytes()[:99])
    engines.rename(tmp_path / "mes modèles")
    done = run_pytest("--junitxml=junit.xml", folder="mes modèles")
    assert done.code == 1
    assert set(done.failures()) == {"accuracy[altered-p0]", "signature[torn-p0]"}
    assert done.outcomes()["accuracy[good-p1]"] == "passed" and done.outcomes()["golden[good-p0]"] == "skipped"
    for text in (
        "trtcheck: seed 1",
        "image float32[1,3,8,8] normal",
        "torn.plan",
        "reference on ONNX Runtime",
        "--trt-seed=1",
    ):
        assert text in done.text
    assert ".py:" not in done.text
    case = ET.parse(tmp_path / "junit.xml").find(".//testcase[@name='test_accuracy[good-p0]']")
    assert {"runtime", "precision", "cases_ok", "error", "allowed"} <= {
        entry.get("name") for entry in case.iter("property")
    }
    assert set(run_inline("--lf", folder="mes modèles").outcomes()) == set(done.failures())
    assert list(run_inline("-k", "timing", "-m", "trtcheck(engine='torn')", folder="mes modèles").failures()) == [
        "timing[torn-p0]"
    ]


@pytest.mark.parametrize(
    ("words", "folder", "message"),
    [
        ([], "nowhere", "does not exist"),
        ([], "engines", "No engines in"),
        (["--trt-config=none.toml"], "engines", "none.toml: does not exist"),
        (["--trt-examples=many"], "engines", "--trt-examples is 'many'"),
        (["--trt-timeout=0"], "engines", "a number over 0"),
        (["--engine-dir="], None, "--engine-dir is empty"),
        (["--trt-strict"], None, "checks nothing without --engine-dir"),
    ],
)
def test_usage_errors_exit_with_4(run_inline, run_pytest, engines, words, folder, message):
    run = run_pytest if "--trt-timeout=0" in words else run_inline  # A borrowed worker has its timeout already.
    done = run(*words, folder=folder)
    assert done.code == 4 and message in done.text


def test_a_misspelt_tensor_exits_with_4_and_the_other_engines_run(plan, run_inline, configure):
    plan("m", models.dense(), models.ROWS)
    plan("n", models.dense(), models.ROWS)
    configure("outputs.Y.atol = 1")
    done = run_inline("-k", "accuracy")
    assert done.code == 4 and "Did you mean 'y'?" in done.text and done.outcomes()["accuracy[n-p0]"] == "passed"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"PYTHONPATH": ""}, "TensorRT is not installed"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "No GPU is usable"),
    ],
)
def test_plans_with_nothing_to_run_them_are_red(plan, run_pytest, environment, message):
    plan("m", models.dense(), models.ROWS)
    done = run_pytest(**environment)
    assert done.code == 1 and message in done.text


def test_a_run_that_checks_nothing_is_red(plan, run_inline):
    plan("m", models.dense(), models.ROWS, reference=None)
    done = run_inline("-k", "golden")
    assert done.code == 1 and "nothing was checked" in done.text


def test_an_engine_that_was_compared_with_nothing_is_red_once_and_has_its_own_word(plan, run_inline):
    plan("m", models.dense(), models.ROWS, reference=None)
    done = run_inline()
    assert done.code == 1 and list(done.failures()) == ["accuracy[m-p0]"] and " UNCHECKED " in done.text
    assert run_inline("--trt-update-golden").code == run_inline().code == 0


def test_accuracy_has_the_red_in_any_order_of_tests(plan, run_inline, tmp_path):
    plan("m", models.dense(seed=1), models.ROWS, reference=models.dense())
    (tmp_path / "conftest.py").write_text("def pytest_collection_modifyitems(items): items.reverse()")
    assert list(run_inline().failures()) == ["accuracy[m-p0]"]


def test_record_then_check_strictly_from_ini_keys(plan, run_inline, engines, tmp_path):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault="milliseconds = 9")
    plan("gone", models.dense(), models.ROWS, fault="milliseconds = 9")
    plan(
        "bad",
        models.dense(),
        models.ROWS,
        fault="milliseconds = 9\nif history and len(history[0].inputs['x']) == 16: y += 1",
    )
    done = run_inline("-k", "golden or timing", "--trt-update-golden", "--trt-update-timings", "--trt-golden-dir=kept")
    assert "not recorded, since the engine fails test_sequence[bad-p0]" in done.failures()["golden[bad-p0]"]
    for name in ("gone", "bad"):
        (engines / f"{name}.engine").unlink()
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nengine_dir = engines\ntrt_strict = true\ntrt_golden_dir = kept\ntrt_report = report\ntrt_examples = 2\n"
    )
    done = run_inline(folder=None)
    assert list(done.failures()) == ["golden[gone-p0]"] and "has vanished" in done.text
    assert set(done.outcomes().values()) == {"passed", "failed"}


OWN_TESTS = """
import pytest
from hypothesis import given, settings, strategies as st
import trtcheck

@settings(max_examples=15, deadline=None, derandomize=True)
@given(data=st.data())
def test_matches(trt_runner, trt_profile, trt_reference, data):
    inputs = data.draw(trtcheck.inputs(trt_profile))
    assert trt_runner.profile == trt_profile
    trtcheck.assert_matches(trt_runner.run(inputs), trt_reference, inputs)

@pytest.mark.trtcheck(engine="den*", profile=1)
def test_narrowed(trt_profile):
    assert trt_profile.bounds["x"].max == (64, 8)

def test_engine(trt_engine):
    assert trt_engine.profiles
"""


def test_fixtures(plan, run_inline, tmp_path):
    plan("dense", models.dense(), models.ROWS, models.MORE_ROWS)
    plan("text", demo.encoder(), models.TOKENS)
    plan("wrong", models.dense(), models.ROWS, fault="y += 1")
    (tmp_path / "test_own.py").write_text(OWN_TESTS)
    done = run_inline("-v", "-k", "test_own")
    passed = {line.split()[0].partition("::")[2] for line in done.text.splitlines() if " PASSED" in line}
    assert passed == {
        *(f"test_matches[{name}]" for name in ("dense-p0", "dense-p1", "text-p0")),
        *(f"test_engine[{name}]" for name in ("dense", "text", "wrong")),
        "test_narrowed[dense-p1]",
    }
    assert "1 failed" in done.text and "'y' is wrong" in done.text
    (tmp_path / "test_own.py").write_text(OWN_TESTS.replace("den*", "dens"))
    assert "Did you mean 'dense'" in run_inline("-k", "test_own").text
    for marker, words in (("profile=7", "No such engine has that profile"), ("profiles=1", "takes only engine=")):
        (tmp_path / "test_own.py").write_text(OWN_TESTS.replace("profile=1", marker))
        assert words in run_inline("-k", "test_own").text


def test_progress_shows_on_a_long_run(plan, run_inline, monkeypatch):
    plan("m", models.dense(), models.ROWS)
    monkeypatch.setattr("trtcheck.session.worker.PROGRESS_SECONDS", 0)
    assert re.search(r"test_accuracy\[m-p0\]: 5 of about \d+ cases", run_inline("-k", "accuracy").text)


def test_runs_explore_new_cases_in_ci(plan, engines, tmp_path, monkeypatch):
    plan("m", demo.classifier(), models.IMAGES)
    monkeypatch.setenv("CI", "true")

    def shapes():
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "--engine-dir=engines",
                "-kaccuracy",
                "--trt-examples=8",
                "--trt-report=r",
            ],
            cwd=tmp_path,
            check=True,
        )
        return json.loads((tmp_path / "r/report.json").read_text())["results"][0]["trials"]

    assert shapes() != shapes()


@pytest.mark.contract
def test_nothing_imports_torch(plan, run_pytest, tmp_path):
    """Polygraphy catches an ImportError, so this torch leaves a mark too."""
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "torch.py").write_text("open(__file__ + '.imported', 'w')\nraise ImportError('torch is blocked')")
    path = os.pathsep.join([str(blocked), os.environ.get("PYTHONPATH", "")])
    plan("honest", models.dense(), models.ROWS)
    plan("wrong", models.dense(seed=1), models.ROWS, reference=models.dense())
    done = run_pytest("-k", "honest or accuracy", "--trt-update-golden", PYTHONPATH=path)
    assert list(done.failures()) == ["accuracy[wrong-p0]"] and [
        test for test, outcome in done.outcomes().items() if outcome == "skipped"
    ] == ["timing[honest-p0]"]
    for words in (["repro.py"], ["-m", "trtcheck", "replay", "."]):
        again = subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path / "report/failures/wrong-p0-accuracy",
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert again.returncode == 1 and "relative error" in again.stdout, again.stderr
    assert not (blocked / "torch.py.imported").exists()


PIPELINE = """
import numpy as np
import trtcheck
from hypothesis import Phase, given, settings, strategies as st

def test_two_stages(trt_engines):
    assert sorted(trt_engines) == ["first", "second", "wide"]
    x = {"x": np.ones((2, 8), np.float32)}
    middle = {"x": trt_engines["first"].context().run(x)["y"]}
    trtcheck.assert_matches(trt_engines["second"].context().run(middle), trt_engines.reference("second"), middle)

def test_misspelt(trt_engines):
    trt_engines["frist"]

@settings(max_examples=3, deadline=None, phases=[Phase.generate])
@given(data=st.data())
def test_wide(trt_engines, data):
    inputs = data.draw(trtcheck.inputs(trt_engines.profile("wide")))
    trtcheck.assert_matches(trt_engines["wide"].context().run(inputs), trt_engines.reference("wide"), inputs)
"""


def test_a_pipeline_opens_engines_by_name_and_fails_in_a_few_lines(plan, run_inline, engines, configure, tmp_path):
    def wide(operator):
        sides = (", ".join(f"float[9,99] {letter}{number}" for number in range(60)) for letter in "xy")
        return make_model(
            "({}) => ({})".format(*sides) + f"{{ {' '.join(f'y{n} = {operator}(x{n})' for n in range(60))} }}"
        )

    plan("first", models.doubler(), models.ROWS)
    plan("wide", wide("Neg"), reference=wide("Abs"))
    onnx.save(models.dense(), engines / "dense.onnx")
    configure("engine = 'dense.onnx'\nonnx = 'dense.onnx'", "second")
    (tmp_path / "test_own.py").write_text(PIPELINE)
    done = run_inline("-k", "test_own")
    assert done.outcomes() == {
        "test_own.py::test_two_stages[second-p0]": "passed",
        "test_own.py::test_wide[wide-p0]": "failed",
    }
    assert "Did you mean 'first'" in done.text and "57 more outputs" in done.text
    assert len(done.text.partition("_ test_wide _")[2].partition("= trtcheck =")[0].splitlines()) < 40, done.text


def test_the_worker_gets_what_a_hook_sets_after_it_has_started(plan, run_pytest, tmp_path):
    plan("m", models.doubler(), models.ROWS, fault="assert os.environ['LICENCE'] == 'late'")
    (tmp_path / "conftest.py").write_text("import os\ndef pytest_sessionstart(): os.environ['LICENCE'] = 'late'")
    assert run_pytest("-k", "accuracy").code == 0
