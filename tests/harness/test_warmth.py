"""Warm and cold contexts, and scouts, on the double as TensorRT-RTX."""

import runpy
import sys

import pytest

from tests import models
from tests.plans import bounds
from trtcheck.harness.engine_worker import EngineWorker

WIDE = {"x": bounds([1, 8], [4, 8], [200, 8])}
ON_A_SCOUT = "__import__('threading').current_thread().name != 'MainThread'"
# It needs two scouts, however few cores there are, and gives them time to get ahead.
SCOUTS = "import trtcheck.execution.scouts as scouts; scouts.MOST = 2"
SLOW = f"time.sleep(0 if {ON_A_SCOUT} else 0.01)\n"


@pytest.fixture(scope="module")
def worker():
    with pytest.MonkeyPatch.context() as patch, EngineWorker() as own:
        patch.setenv("TRTCHECK_TENSORRT", "tensorrt_rtx")
        yield own


def test_most_contexts_are_warm_and_one_is_cold(plan, check, tmp_path):
    log = tmp_path / "contexts"
    plan("m", models.dense(), models.ROWS, on_context=f"open({str(log)!r}, 'a').write('w' if cache else 'c')")
    assert check("sequence", examples=50).outcome == "passed"
    assert log.read_text().count("c") == 1 and log.read_text().count("w") > 20


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("warm", "It shows with a warm runtime cache, and did not on 5 contexts without one."),
        ("not context._cache", "It shows with no runtime cache, and did not on 5 contexts with a warm one."),
        ("True", "It shows with and without a runtime cache."),
    ],
)
def test_a_failure_says_which_it_needs_and_is_replayed_so(plan, check, cli, tmp_path, monkeypatch, condition, words):
    plan("m", models.dense(), models.ROWS, fault=f"if {condition} and len(x) == 3: y *= 1.1")
    result = check("sequence")
    assert words in result.message and "call 2" not in result.message
    assert words in check("sequence", examples=0).message
    folder = tmp_path / result.bundle
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    assert cli("replay", folder).code == runpy.run_path(str(folder / "repro.py"))["main"]() == 1
    assert cli("replay", folder, "--pin").code == 0
    assert "call 1   x float32[3,8] (m-sequence-" in check("accuracy", examples=0).message
    plan("m", models.dense(), models.ROWS)
    assert cli("replay", folder).code == 0


def test_an_experiment_and_a_golden_say_it_too(plan, check):
    plan("m", models.dense(), models.ROWS, fault="if context._cache: y[1:2] *= 1.1")
    assert "with a warm runtime cache, and did not" in check("batch").message
    plan("m", models.dense(), models.ROWS)
    check("golden", update_golden=True)
    plan("m", models.dense(), models.ROWS, fault="y *= 1.1")
    assert "with and without a runtime cache" in check("golden").message


def test_a_crash_of_the_first_context_is_the_engines_although_the_reference_loads_beside_it(plan, check):
    plan("m", models.dense(), models.ROWS, on_context="os.abort()")
    result = check("batch")
    assert "the engine crashed" in result.message and "while creating a context" in result.message


def test_scouts_run_the_coming_shapes_and_change_no_result(plan, check, tmp_path):
    log, results = tmp_path / "shapes", []
    for on_load in (SCOUTS, SCOUTS.replace("= 2", "= 0")):
        fault = f"{SLOW}if {ON_A_SCOUT}: open({str(log)!r}, 'a').write(f'{{len(x)}} ')"
        plan("m", models.dense(), WIDE, on_load=on_load, fault=fault)
        results.append(check("accuracy", seed=1))
    scouted, tried = log.read_text().split(), {str(trial.sizes["n"]) for trial in results[0].trials}
    assert len(scouted) == len(set(scouted)) > 10 and set(scouted) <= tried
    assert results[0].outcome == "passed" and results[0].trials == results[1].trials


def test_a_scouts_crash_is_put_down_to_its_shape(plan, check):
    plan("m", models.dense(), WIDE, on_load=SCOUTS, fault=f"{SLOW}if len(x) == 129: os.abort()")
    result = check("accuracy", examples=0)
    assert "the engine crashed" in result.message and "call 1   x float32[129,8]" in result.message


def test_a_crash_that_comes_only_beside_scouts_is_still_red(plan, check):
    fault = f"state['out'] = state.get('out') or {ON_A_SCOUT}\n{SLOW}if state['out'] and not {ON_A_SCOUT}: os.abort()"
    plan("m", models.dense(), WIDE, on_load=SCOUTS, fault=fault)
    assert "It comes and goes" in check("accuracy", examples=0).message


def test_memory_that_scouts_use_up_is_not_the_engines_fault(plan, check):
    fault = f"state['out'] = state.get('out') or {ON_A_SCOUT}\n{SLOW}if state['out']: refusal = 'out of memory'"
    plan("m", models.dense(), WIDE, on_load=SCOUTS, fault=fault)
    result = check("accuracy", examples=0)
    assert result.outcome == "passed" and "compiled ahead" in result.notes[-1]
