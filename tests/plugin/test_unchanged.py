"""--trt-changed"""

import os

import numpy as np
import onnx
import pytest

from tests import models

OWN = """
import importlib.util
import helper

spec = importlib.util.spec_from_file_location("by_path", r"{0}/library/by_path.py")
spec.loader.exec_module(importlib.util.module_from_spec(spec))

def adjust(inputs, rng):
    open(r"{0}/library/words.txt").close()
"""


def left_out(run):
    assert run.code == 0, run.text
    return {result.engine for result in run.report.results if result.outcome == "unchanged"}


@pytest.fixture
def passed(plan, configure, engines, run_pytest, tmp_path):
    """Two engines that have had a full run. `m` has a sample, and code that imports a module from elsewhere."""
    plan("other", models.doubler(), models.ROWS)
    plan("m", models.dense(), models.ROWS)
    onnx.save(models.dense(), engines / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for folder in ("samples", "code", "library"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "samples/a.npy", np.ones((2, 8), np.float32))
    (tmp_path / "library/helper.py").write_text("SCALE = 1\n")
    (tmp_path / "code/own.py").write_text(OWN.format(tmp_path))
    for name in ("library/by_path.py", "library/words.txt", "code/front.onnx"):
        (tmp_path / name).write_text("")
    configure("samples = '../samples'\nadjust = '../code/own.py:adjust'")

    def run(*words, **environment):
        path = os.pathsep.join([str(tmp_path / "library"), os.environ.get("PYTHONPATH", "")])
        return run_pytest("--trt-examples=0", *words, PYTHONPATH=path, **environment)

    assert not left_out(run())
    return run


@pytest.mark.longest
def test_each_thing_that_a_verdict_depends_on_runs_its_engine_again(passed, plan, engines, tmp_path):
    same = passed("--trt-changed")
    assert {result.outcome for result in same.report.results} == {"unchanged"} and same.code == 0
    assert "unchanged from their last full run: m, other" in same.text and " passed" not in same.text

    def append(name, data=b"\n"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("ab") as file:
            file.write(data)

    (engines / "m.engine").write_bytes((engines / "m.engine").read_bytes())  # As a new checkout does.
    assert left_out(passed("--trt-changed", "-n2")) == {"m", "other"}
    changes = [
        lambda: (engines / "m.engine").write_bytes(plan("new", models.dense(), models.MORE_ROWS, models.ROWS, reference=None).rename(tmp_path / "x").read_bytes()),
        lambda: append("engines/weights"),
        lambda: np.save(tmp_path / "samples/b.npy", np.ones((3, 8), np.float32)),
        lambda: append("library/helper.py"),
        lambda: append("library/by_path.py"),
        lambda: append("library/words.txt"),
        lambda: append("library/more words.txt"),
        lambda: append("code/.labels"),
        lambda: append("code/front.onnx"),
        lambda: append("engines/trtcheck.toml", b"max_tolerance = 0.04"),
        lambda: append("golden/m/timings-Another.json"),
    ]  # fmt: skip
    for change in changes:
        change()
        assert left_out(passed("--trt-changed")) == {"other"}
    assert not left_out(passed("--trt-changed", "-k", "signature", DOUBLE_GPU="Another"))
    assert not left_out(passed("--trt-changed", "-k", "signature", DOUBLE_VERSION="10.17.0"))
    assert not left_out(passed("--trt-changed", "-k", "signature", "--trt-strict"))


def test_only_a_full_pass_counts_and_any_failure_ends_it(plan, run_inline, tmp_path):
    flag = tmp_path / "is wrong"
    plan("m", models.dense(), models.ROWS, fault=f"if __import__('os').path.exists({str(flag)!r}): y *= 2")
    for words in (["-k", "not batch"], ["trtcheck::test_accuracy"], ["--trt-time-budget=0.01"]):
        assert not left_out(run_inline("--trt-changed", *words))
    assert not left_out(run_inline("--trt-changed"))
    assert left_out(run_inline("--trt-changed")) == {"m"}
    assert not left_out(run_inline("--trt-changed", "--trt-update-golden"))
    assert not left_out(run_inline("--trt-changed"))
    flag.touch()
    assert run_inline("-k", "accuracy").code == 1
    assert run_inline("--trt-changed").code == 1


def test_a_function_as_the_reference_always_runs(plan, configure, engines, run_inline):
    plan("m", models.doubler(), models.ROWS, reference=None)
    (engines / "truth.py").write_text("def run(inputs): return {'y': 2 * inputs['x']}")
    configure("reference = 'truth.py:run'")
    assert not left_out(run_inline()) and not left_out(run_inline("--trt-changed"))
