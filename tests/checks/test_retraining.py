"""What a golden does when the model is trained again, and how small it is."""

import shlex

import numpy as np
import pytest

from tests import models
from tests.goldens import snapshot
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model
from trtcheck.store import goldens

PHOTOS = {"x": bounds([1, 3, 224, 224], [4, 3, 224, 224], [8, 3, 224, 224])}
FILTER = make_model("(float[n,3,224,224] x) => (float[n,3,224,224] y) { a = Tanh(x)  y = Mul(a, x) }")


def test_a_stale_golden_is_one_red_with_the_command(recorded, plan, run_inline, tmp_path):
    plan("m", models.dense(seed=5), models.ROWS, models.MORE_ROWS)
    run = run_inline()
    (message,) = run.failures().values()
    assert "the golden is stale" in message and "pytest --engine-dir=engines --trt-update-golden" in message
    assert "locate" not in message and not (tmp_path / "report/failures").exists()
    plan("other", models.doubler(), models.ROWS)
    assert run_inline(*shlex.split(message.partition("record:  pytest")[2]), folder=None).code == 0
    assert run_inline("-k", "golden").code == 0 and not (tmp_path / "golden/other").exists()


def test_an_engine_that_agrees_with_neither_is_wrong(recorded, plan, check):
    plan("m", models.dense(seed=5), models.ROWS, models.MORE_ROWS, fault="y *= 1.1")
    assert check("golden").headline == "'y' is wrong against its golden"


@pytest.mark.parametrize("reference", [True, None])
def test_large_tensors_are_stored_short_and_still_show_a_fault(
    plan, check, configure, golden, cli, tmp_path, reference
):
    plan("m", FILTER, PHOTOS, reference=reference)
    configure("golden_budget_mb = 1")
    assert check("golden", update_golden=True).outcome == "passed"
    (profile,) = goldens.read_manifest(golden, "m").profiles
    assert [case.label for case in profile.cases[:3]] == ["min", "opt", "max"] and len(profile.cases) > 15
    assert sum(map(len, snapshot(golden).values())) < 1.1 * 2**20
    plan("m", FILTER, PHOTOS, reference=reference, fault="y *= 1 + 1e-7")
    assert check("golden").outcome == "passed"
    plan("m", FILTER, PHOTOS, reference=reference, fault="if len(x) == 8: y[7, :, :, 220:] = 0")
    result = check("golden")
    assert "(golden: max)" in result.message and "worst    y[7," in result.message
    assert cli("replay", tmp_path / result.bundle).code == 1
    plan("m", FILTER, PHOTOS, reference=reference)
    assert cli("replay", tmp_path / result.bundle).code == 0
    plan("m", FILTER, PHOTOS, reference=reference, fault="if len(x) == 8: y[3, 1, 100, 100] = np.nan")
    assert "'y' has NaN against its golden" in check("golden").headline


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_a_sample_that_fits_no_profile_is_one_red_and_the_others_run(plan, configure, engines, run_inline, suffix):
    from safetensors.numpy import save_file

    plan("m", models.dense(), models.ROWS, models.MORE_ROWS)
    (engines / "samples").mkdir()
    save = np.save if suffix == ".npy" else lambda path, value: save_file({"x": value}, path)
    for name, rows in (("a", 2), ("large", 99), ("z", 10)):
        save(engines / f"samples/{name}{suffix}", np.random.default_rng(rows).random((rows, 8), np.float32))
    configure("samples = 'samples'\nmetrics = { cosine = 0.9 }")
    run = run_inline("--trt-update-golden")
    (red,) = (result for result in run.report.results if result.outcome == "failed")
    assert run.code == 1 and red.is_unchecked and f"samples/large{suffix}: No profile takes" in red.message
    assert [figure.count for result in run.report.results for figure in result.quality] == [12, 10]
    assert run.outcomes()["golden[m-p0]"] == "passed"
