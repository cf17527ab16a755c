"""Whether an engine is recorded does not depend on which tests ran, or in what order."""

import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.store.writes import Folders

# Only `sequence` starts a context on the largest shape.
AFTER_LARGEST = "if history and len(history[0].inputs['x']) == 64: y += 1"


@pytest.fixture
def in_order(engines, worker, tmp_path):
    def run(*names, deadline=None):
        (target,), checks = discover([engines]), registry()
        folders = Folders(tmp_path / "golden", tmp_path / "examples", tmp_path / "failures")
        worker.release(target.engine)
        suite = Suite(Session(target, worker), Options(examples=0, update_golden=True, folders=folders, checks=checks))
        profiles = range(len(suite.session.description.profiles))
        return {
            (name, index): suite.run(checks[name], index, deadline=deadline) for name in names for index in profiles
        }

    return run


@pytest.mark.parametrize("reference", [True, None])
@pytest.mark.parametrize(
    "names", [["golden"], ["golden", "sequence"], ["sequence", "golden"], ["accuracy", "golden"]], ids=" ".join
)
def test_an_engine_that_fails_sequence_is_refused(plan, in_order, names, reference):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=AFTER_LARGEST, reference=reference)
    runs = in_order(*names)
    for profile in (0, 1):
        assert "not recorded, since the engine fails test_sequence[m-p" in runs["golden", profile].result.message
    assert {write["kind"] for run in runs.values() for write in run.writes} == {"bundle", "example"}


def test_a_search_that_a_time_budget_cut_short_does_not_count(plan, in_order):
    plan("m", models.dense(), models.MORE_ROWS, fault=AFTER_LARGEST)
    runs = in_order("sequence", "golden", deadline=0.0)
    assert [run.result.outcome for run in runs.values()] == ["passed", "failed"]


def test_a_gate_runs_once_whether_its_test_comes_before_or_after(plan, in_order, tmp_path):
    counter, sizes = tmp_path / "calls", []
    plan("m", models.dense(), models.ROWS, fault=f"open({str(counter)!r}, 'a').write('.')")
    for names in (["golden"], ["golden", "sequence", "accuracy"], ["accuracy", "sequence", "golden"]):
        counter.write_text("")
        assert {run.result.outcome for run in in_order(*names).values()} == {"passed"}
        sizes.append(counter.stat().st_size)
    assert len(set(sizes)) == 1


def test_selecting_only_golden_keeps_the_good_one(recorded, plan, run_pytest, golden, tmp_path):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=AFTER_LARGEST)
    done = run_pytest("-k", "golden", "--trt-update-golden")
    assert done.code == 1 and "fails test_sequence[m-p1]: 'y' is wrong after" in done.failures()["golden[m-p0]"]
    assert snapshot(golden) == recorded and (tmp_path / "report/failures/m-p1-sequence/bundle.json").exists()
