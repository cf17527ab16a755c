"""Warm and cold contexts, on the double as TensorRT-RTX."""

import runpy
import sys
from dataclasses import replace

import pytest

from tests import models
from trtcheck.checks.concurrency import Concurrency
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker

# As in the known fault, a kernel that is made after a smallest first call is wrong, and is kept.
WRONG_KERNEL = """
kernels = vars(context._cache or context).setdefault("kernels", {})
y *= kernels.setdefault(len(x), 1.1 if len(x) > 2 and history and len(history[0].inputs["x"]) == 1 else 1)"""


def cache_of(runner):
    return runner.runtime.caches


def run_two_cold_contexts(runner):
    space = runner.space(0)
    Concurrency().perform(runner, [replace(space.case(space.corner("opt"), seed), cold=True) for seed in (0, 1)])


@pytest.fixture(scope="module")
def worker():
    with pytest.MonkeyPatch.context() as patch, Worker() as own:
        patch.setenv("TRTCHECK_TENSORRT", "tensorrt_rtx")
        yield own


def test_most_contexts_are_warm_and_one_is_cold(plan, check, tmp_path):
    log = tmp_path / "contexts"
    plan("m", models.dense(), models.ROWS, on_context=f"open({str(log)!r}, 'a').write('w' if cache else 'c')")
    assert check("sequence", examples=50).outcome == "passed"
    assert log.read_text().count("c") == 1 and log.read_text().count("w") > 20


@pytest.mark.parametrize(("selected", "start"), [("accuracy or sequence", "wc"), ("accuracy or batch", "ww")])
def test_the_cold_context_is_made_early_and_only_if_it_is_needed(plan, run_pytest, tmp_path, selected, start):
    log = tmp_path / "contexts"
    plan("m", models.dense(), models.ROWS, on_context=f"open({str(log)!r}, 'a').write('w' if cache else 'c')")
    assert run_pytest("-k", selected, TRTCHECK_TENSORRT="tensorrt_rtx").code == 0
    assert log.read_text().startswith(start) and "c" not in log.read_text()[2:]


def test_contexts_that_run_together_do_not_each_compile_from_nothing(plan, configure, check, tmp_path):
    configure('precision = "fp32"')  # So no call is made to find it out.
    log = tmp_path / "calls"
    plan("m", models.dense(), models.ROWS, fault=f"open({str(log)!r}, 'a').write('w' if warm else 'c')")
    assert check("concurrency").outcome == "passed"
    assert log.read_text().count("c") == 1 and log.read_text().count("w") > 30


def test_cold_contexts_that_run_together_are_not_preceded_by_one_that_fills_the_cache(plan, engines, worker, tmp_path):
    log = tmp_path / "contexts"
    plan("m", models.dense(), models.ROWS, on_context=f"open({str(log)!r}, 'a').write('w' if cache else 'c')")
    Session(*discover([engines]), worker)._ask(run_two_cold_contexts)
    assert log.read_text().count("c") == 2


def test_the_call_that_fills_the_cache_counts_too(plan, configure, check):
    configure('precision = "fp32"')
    plan("m", models.dense(), models.ROWS, fault="if not warm: refusal = 'no kernel'")
    assert check("concurrency").outcome == "failed"


def test_a_cache_that_cannot_be_copied_only_costs_time(plan, check):
    plan("m", models.dense(), models.ROWS, on_context="if cache: cache.serialize = lambda: None")
    assert check("concurrency").outcome == "passed"


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("warm", "It shows with a warm runtime cache, and did not on 5 contexts without one."),
        ("not context._cache", "It shows with no runtime cache, and did not on 5 contexts with a warm one."),
        ("not warm", "It shows with no runtime cache, and did not on 5 contexts with a warm one."),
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


def test_a_crash_of_the_first_context_is_the_engines_although_the_reference_loads_beside_it(plan, check, configure):
    configure("precision = 'tf32'")  # So that no worker is spent on finding it out.
    plan("m", models.dense(), models.ROWS, on_context="os.abort()")
    result = check("batch")
    assert "the engine crashed" in result.message and "while creating a context" in result.message


def test_a_wrong_kernel_in_the_cache_misleads_no_shrinking_and_is_dropped(plan, check, cli, worker, engines, tmp_path):
    plan("m", models.dense(), models.ROWS, fault=WRONG_KERNEL)
    result = check("accuracy")
    assert "is wrong after a change of shape" in result.message and "call 2   x float32[3,8]" in result.message
    assert Session(*discover([engines]), worker)._ask(cache_of) == {}
    assert cli("replay", tmp_path / result.bundle).code == 1


def test_with_no_reference_a_fresh_context_gets_no_kernel_of_the_one_that_it_checks(plan, check):
    plan("m", models.dense(), models.ROWS, fault=WRONG_KERNEL.replace("len(x) > 2", "len(x) == 7"), reference=None)
    assert "is wrong after a change of shape" in check("sequence", examples=16).message


def test_every_check_passes_with_one_context_to_a_cache(plan, run_pytest):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS)
    plan("alone", models.dense(), models.ROWS, reference=None)
    done = run_pytest("--trt-update-golden", "--trt-update-timings", TRTCHECK_TENSORRT="tensorrt_rtx")
    assert done.code == 0 and list(done.outcomes().values()).count("passed") == 21, done.text


def test_the_largest_shape_meets_a_cold_context(plan, check):
    plan("m", models.dense(), models.ROWS, fault="if not context._cache and len(x) >= 12: y *= 1.1")
    assert "x float32[12,8]" in (message := check("sequence").message) and "with no runtime cache" in message


def test_a_fault_that_another_context_left_in_the_cache_says_so(plan, check):
    left = "if context._cache and not history and len(x) in (1, 16):\n y *= 1 + (context._cache.kernels.setdefault('first', len(x)) < len(x))"
    plan("m", models.dense(), models.ROWS, fault=left)
    assert "a runtime cache that earlier contexts had filled" in check("sequence").message


def test_a_failure_on_another_profile_names_it(plan, check):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault="y *= 1 + (len(x) > 16)")
    assert "call 1   profile 1, x" in check("sequence").message
