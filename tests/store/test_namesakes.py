"""A recording replaces neither another engine's golden nor another program's file."""

import shutil

import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck import TrtcheckError

SLOW = "milliseconds = 9"


def record(run_inline, folder, *words):
    return run_inline(
        "-k", "golden or timing", *words or ("--trt-update-golden", "--trt-update-timings"), folder=folder
    )


@pytest.mark.parametrize("with_origin", [True, False], ids=["current", "released"])
def test_a_namesake_replaces_no_golden_and_no_baseline(plan, run_inline, golden, with_origin):
    for seed, name in enumerate(("cats", "dogs")):
        plan(f"{name}/model", models.dense(seed), models.ROWS, fault=SLOW)
    assert record(run_inline, "engines/cats").code == 0
    if not with_origin:
        (golden / "model/origin.json").unlink()
    before = snapshot(golden)
    failures = record(run_inline, "engines/dogs").failures()
    assert len(failures) == 2 and all("belongs to engines/cats/model.engine" in text for text in failures.values())
    assert snapshot(golden) == before
    assert "The golden is that of engines/cats/model.engine" in record(run_inline, "engines/dogs", "--trt-strict").text


@pytest.fixture
def cats(plan, check):
    path = plan("cats/model", models.dense(), models.ROWS)
    assert check("golden", update_golden=True).outcome == "passed"
    return path


def test_a_moved_or_rebuilt_engine_finds_its_golden_and_may_record(cats, plan, check, engines):
    cats.parent.rename(engines / ".old")
    plan("new/model", models.dense(), models.ROWS, fault=SLOW)
    assert check("golden", strict=True).outcome == check("golden", update_golden=True).outcome == "passed"


def test_a_retrained_model_records_over_its_own_golden(cats, plan, check):
    plan("cats/model", models.dense(seed=5), models.ROWS)
    assert check("golden").outcome == "failed"
    assert check("golden", update_golden=True).outcome == check("golden").outcome == "passed"


@pytest.mark.parametrize("model", [models.dense(5), models.doubler()])
def test_a_golden_stays_although_its_engine_is_absent(cats, plan, check, golden, model):
    shutil.rmtree(cats.parent)
    plan("dogs/model", model, models.ROWS)
    before, result = snapshot(golden), check("golden", update_golden=True)
    assert result.outcome == "failed" and "cats/model.engine" in result.message and snapshot(golden) == before


@pytest.mark.parametrize("name", ["manifest.json", "origin.json"])
@pytest.mark.parametrize("text", ['{"name": "mine"}', "[1, 2]", "// mine\n{}"])
def test_another_programs_file_is_never_recorded_over(plan, check, golden, name, text):
    plan("m", models.doubler(), models.ROWS)
    (golden / "m").mkdir(parents=True)
    (theirs := golden / "m" / name).write_text(text)
    result = check("golden", update_golden=True)
    assert result.outcome == "failed" and f"{name}: this is not a trtcheck" in result.message
    assert theirs.read_text() == text


def test_another_programs_timings_are_kept(plan, check, golden):
    plan("m", models.doubler(), models.ROWS, fault=SLOW)
    (golden / "m").mkdir(parents=True)
    (theirs := golden / "m/timings-Double-GPU.json").write_text("hello")
    with pytest.raises(TrtcheckError, match="not a trtcheck timings file"):
        check("timing", update_timings=True)
    assert theirs.read_text() == "hello"


def test_a_wider_run_keeps_an_engines_name_and_misses_it_when_it_goes(plan, run_inline):
    plan("cats/model", models.dense(), models.ROWS)
    assert run_inline("-k", "golden", "--trt-update-golden", folder="engines/cats").code == 0
    cats = plan("cats/model", models.dense(), models.ROWS, fault="y *= 2")
    dogs = plan("dogs/model", models.dense(seed=1), models.ROWS)
    assert run_inline("-k", "golden").outcomes() == {"golden[dogs.model-p0]": "skipped", "golden[model-p0]": "failed"}
    cats.unlink()
    dogs.rename(dogs.with_stem("other"))
    assert "has vanished" in run_inline("-k", "golden").failures()["golden[model-p0]"]
