"""Searching for a failure, shrinking it, and trying it again."""

import re
import time

import pytest

from tests import models
from tests.plans import bounds
from trtcheck.cli.demo import models as demo


def calls(result):
    return re.findall(r"call \d+ +(?:profile \d, )?x float32\[(\d+),8\]", result.message)


@pytest.mark.parametrize("name", ["accuracy", "sequence"])
def test_a_failure_is_shrunk_to_its_least_size(plan, check, name):
    plan("m", models.dense(), models.MORE_ROWS, fault="if len(x) > 20: y[-1] += 1")
    result = check(name)
    assert calls(result) == ["21"]
    assert "normal" in result.message and "Reproduced 5 times in 5." in result.message


@pytest.mark.parametrize("name", ["accuracy", "sequence"])
@pytest.mark.parametrize("reference", [True, None])
def test_a_failure_that_needs_history_is_shrunk_to_two_calls(plan, check, name, reference):
    fault = "if history and len(history[0].inputs['x']) == 1 and len(x) > 2: y *= 1.06"
    plan("m", models.dense(), models.ROWS, fault=fault, reference=reference)
    result = check(name)
    if name == "accuracy" and not reference:
        assert result.outcome == "failed" and result.is_unchecked
        return
    assert calls(result) == ["1", "3"]
    assert "'y' is wrong after a change of shape" in result.message
    assert "Call 2 is right on a fresh context." in result.message


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_on_two_contexts_in_five_is_found_and_has_its_rate(plan, check, seed):
    fault = f"""
rng = state.setdefault('rng', np.random.default_rng({seed}))
if not history: context.cursed = len(x) == 1 and rng.random() < 0.4
if context.cursed and len(x) > 1: y *= 1.06"""
    plan("m", models.dense(), models.ROWS, fault=fault)
    result = check("sequence", examples=50, seed=seed)
    assert len(calls(result)) == 2 and re.search(r"Reproduced \d times? in \d+", result.message)


def test_a_failure_that_never_comes_back_is_still_one(plan, check):
    plan(
        "m",
        models.dense(),
        models.ROWS,
        fault="state['n'] = state.get('n', 0) + 1\nif state['n'] == 5: y += 1",
    )
    result = check("accuracy")
    assert "It comes and goes" in result.message and "Flaky" not in result.message


def test_an_earlier_failure_is_tried_first(plan, check):
    plan("m", models.dense(), models.MORE_ROWS, fault="if len(x) > 60: y += 1")
    assert check("accuracy").counts["ok"] > 0
    assert check("accuracy", seed=5).counts == {"failed": 1}


def test_data_dependent_outputs_are_steered_to_empty_single_and_largest(plan, check):
    plan("m", demo.detector(), {"features": bounds([200, 8], [250, 8], [300, 8])})
    assert re.fullmatch(
        r"'boxes' had \d+ lengths from 0 to 300: empty reached, single reached.", check("accuracy").notes[0]
    )


def test_a_time_budget_runs_the_bounds_first_and_says_what_it_reached(plan, check):
    plan("m", models.dense(), models.ROWS)
    spent = check("accuracy", deadline=0.0)
    assert spent.counts == {"ok": 3} and "the time budget is spent" in spent.not_checked[0]
    ample = check("accuracy", deadline=time.monotonic() + 600, examples=7)
    assert ample.notes == ["In its share of the time budget: every corner and 7 generated cases."]


def test_shrinking_stops_at_its_time_limit(plan, check, monkeypatch):
    monkeypatch.setattr("trtcheck.failures.shrink.SECONDS", 0)
    plan("m", models.dense(), models.ROWS, fault="if len(x) > 2: y += 1")
    assert "Shrinking ran out of time." in check("accuracy").message
