"""Whether an engine is recorded does not depend on which tests ran, or in what order."""

import functools

import pytest

from tests import models
from tests.goldens import snapshot

# Only `sequence` starts a context on the largest shape.
AFTER_LARGEST = "if history and len(history[0].inputs['x']) == 64: y += 1"


@pytest.fixture
def recording(in_order):
    return functools.partial(in_order, examples=0, update_golden=True)


@pytest.mark.parametrize("reference", [True, None])
@pytest.mark.parametrize(
    "names", [["golden"], ["golden", "sequence"], ["sequence", "golden"], ["accuracy", "golden"]], ids=" ".join
)
def test_an_engine_that_fails_sequence_is_refused(plan, recording, names, reference):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=AFTER_LARGEST, reference=reference)
    runs = recording(*names)
    for profile in (0, 1):
        assert "not recorded, since the engine fails test_sequence[m-p" in runs["golden", profile].result.message
    assert {write["kind"] for run in runs.values() for write in run.writes} == {"bundle", "example"}


def test_a_search_that_a_time_budget_cut_short_does_not_count(plan, recording):
    plan("m", models.dense(), models.MORE_ROWS, fault=AFTER_LARGEST)
    runs = recording("sequence", "golden", deadline=0.0)
    assert [run.result.outcome for run in runs.values()] == ["passed", "failed"]


def test_a_gate_runs_once_whether_its_test_comes_before_or_after(plan, recording, tmp_path):
    counter, sizes = tmp_path / "calls", []
    plan("m", models.dense(), models.ROWS, fault=f"open({str(counter)!r}, 'a').write('.')")
    for names in (["golden"], ["golden", "sequence", "accuracy"], ["accuracy", "sequence", "golden"]):
        counter.write_text("")
        assert {run.result.outcome for run in recording(*names).values()} == {"passed"}
        sizes.append(counter.stat().st_size)
    assert len(set(sizes)) == 1


def test_selecting_only_golden_keeps_the_good_one(recorded, plan, run_pytest, golden, tmp_path):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=AFTER_LARGEST)
    done = run_pytest("-k", "golden", "--trt-update-golden")
    assert done.code == 1 and "fails test_sequence[m-p1]: 'y' is wrong after" in done.failures()["golden[m-p0]"]
    assert snapshot(golden) == recorded and (tmp_path / "report/failures/m-p1-sequence/bundle.json").exists()
