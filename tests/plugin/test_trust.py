"""Code that an engine folder's configuration names is announced, and an untrusted run refuses it."""

import sys

import onnx_ir as ir
import pytest

from tests import models
from trtcheck.graph.sizes import equations
from trtcheck.session.worker import Worker

MARKING = "open(__file__ + '.ran', 'w').close()\ndef adjust(inputs, rng): pass\n"
SETTINGS = {
    "plugins = ['code.py']": "code.py",
    "adjust = 'code.py:adjust'": "code.py",
    "allow_host_code = true": "any host code in",
}


@pytest.fixture
def has_run(plan, engines):
    plan("m", models.dense(), models.ROWS)
    (engines / "code.py").write_text(MARKING)
    return lambda: list(engines.rglob("*.ran"))


def test_each_file_is_named_even_in_a_quiet_listing(has_run, configure, run_inline, cli, engines):
    (engines / "cases.py").write_text(MARKING)
    configure("plugins = ['code.py']\nadjust = 'cases.py:adjust'\nallow_host_code = true")
    for text in (run_inline("--co", "-qq").text, cli("inspect", "engines").text):
        for code in ("engines/code.py", "engines/cases.py", "any host code in engines/m.engine"):
            assert text.count(f"engines/trtcheck.toml runs {code}") == 1
    assert has_run()


@pytest.mark.parametrize(("setting", "named"), SETTINGS.items())
def test_an_untrusted_command_refuses_the_code(has_run, configure, cli, setting, named):
    configure(setting)
    for words in (["inspect", "engines"], ["bench", "engines/m.engine"], ["build", "engines", "--out", "new"]):
        done = cli(*words, "--untrusted")
        assert done.code and "an untrusted run refuses" in done.text and named in done.text, done.text
    assert not has_run()


def test_an_untrusted_run_checks_the_other_engines_and_runs_nothing_of_the_folder(
    has_run, plan, engines, run_inline, tmp_path
):
    for name in ("adjusted", "hosted", "plain", "team/below"):
        plan(name, models.dense(), models.ROWS, host_code=name == "hosted")
    tables = "m.plugins = ['code.py']\nadjusted.adjust = 'code.py:adjust'\nhosted.allow_host_code = true"
    (engines / "trtcheck.toml").write_text(f"[engines]\n{tables}")
    (engines / "team/trtcheck.toml").write_text("defaults.plugins = ['../code.py']")
    (engines / "test_theirs.py").write_text(MARKING)
    (tmp_path / "latest").symlink_to(engines)
    (tmp_path / "test_own.py").write_text("def test_own(trt_runner): pass")
    done = run_inline("--trt-untrusted", "-k", "accuracy or test_own", "--trt-examples=0")
    assert done.code == 4 and not has_run()
    assert {result.engine for result in done.report.results if result.outcome == "passed"} == {"plain"}
    assert len(done.failures()) == 8 and all("untrusted run refuses" in text for text in done.failures().values())


def test_an_untrusted_run_refuses_a_conftest_before_pytest_loads_it(has_run, engines, run_pytest, tmp_path):
    (engines / "conftest.py").write_text(MARKING)
    (tmp_path / "testdata").symlink_to(engines)
    done = run_pytest("--trt-untrusted", folder="testdata")
    assert done.code == 4 and "testdata/conftest.py is code" in done.text and not has_run()


def test_the_worker_imports_nothing_from_the_current_folder(has_run, engines, monkeypatch):
    (engines / "json.py").write_text(MARKING)
    monkeypatch.chdir(engines)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    with Worker() as worker:
        assert worker.request(engines, tuple) == () and not has_run()


@pytest.mark.parametrize(
    "setting",
    [
        "onnx = 'code.py:adjust'",
        "onnx = 'program.pt2'",
        "reference = 'code.py:adjust'",
        "operators.Add = 'code.py:adjust'",
        "samples = 'm.onnx'\npreprocess = 'code.py:adjust'",
        "samples = 'm.onnx'\nmetrics.'code.py:adjust' = 1",
    ],
)
def test_every_setting_that_can_name_code_is_refused(has_run, configure, cli, setting):
    configure(setting)
    for words in (["inspect", "engines"], ["bench", "engines/m.engine"], ["build", "engines", "--dry-run"]):
        assert "an untrusted run refuses" in cli(*words, "--untrusted").text
    assert not has_run()


def test_an_untrusted_build_suggests_an_untrusted_run_and_copies_no_test(has_run, engines, cli, tmp_path):
    (engines / "pinned/some").mkdir(parents=True)
    (engines / "pinned/some/conftest.py").write_text(MARKING)
    assert "--trt-untrusted" in cli("build", "engines", "--out", "new", "--untrusted").text
    assert not list((tmp_path / "new").rglob("*.py"))


def test_the_name_of_a_dimension_is_never_evaluated(tmp_path):
    model = models.make_model("(float[n] x, float[m] other) => (float[n] y) { y = Add(x, other) }")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = f"open({str(tmp_path / 'ran')!r}, 'w').close() or 1"
    assert equations(ir.from_proto(model), {"x": ["n"]}) == [] and not (tmp_path / "ran").exists()
