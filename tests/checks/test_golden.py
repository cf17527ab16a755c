"""Recording goldens, and checking against them."""

import json
import shutil

import pytest

from tests import models
from tests.goldens import NOISE, snapshot
from tests.plans import bounds
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model
from trtcheck.config.discover import discover
from trtcheck.core import tensors
from trtcheck.store import goldens
from trtcheck.store.origins import vanished


def test_no_golden_is_a_skip_with_the_command_and_fails_when_strict(plan, check):
    plan("m", models.dense(), models.ROWS)
    result = check("golden")
    assert result.outcome == "skipped" and "--trt-update-golden" in result.message
    assert check("golden", strict=True).outcome == "failed"


def test_recording_again_leaves_no_diff_even_if_the_last_bits_move(plan, check, golden):
    plan("m", models.dense(), models.ROWS, fault="y *= 1 + np.random.normal(0, 1e-6, y.shape)")
    check("golden", update_golden=True, seed=1)
    first = snapshot(golden)
    assert "Nothing has changed" in check("golden", update_golden=True, seed=2).notes[0]
    assert snapshot(golden) == first


def test_a_golden_outlives_a_rebuild_a_move_a_reordering_and_its_onnx(recorded, plan, check, engines):
    for path in engines.iterdir():
        path.unlink()
    wider = {"x": bounds([1, 8], [5, 8], [20, 8])}
    plan("moved/m", models.dense(), models.MORE_ROWS, wider, fault=NOISE.format(-1.5e-4), reference=None)
    for profile in (0, 1):
        result = check("golden", profile=profile)
        assert result.outcome == "passed" and result.counts["ok"] > 20


@pytest.mark.parametrize("reference", [True, None])
@pytest.mark.parametrize(
    ("model", "profiles", "fault", "message"),
    [
        (models.dense(), [models.ROWS, models.MORE_ROWS], "y *= 1.01", "'y' is wrong against its golden"),
        (
            models.dense(),
            [models.ROWS, models.MORE_ROWS],
            NOISE.format(1e-3),
            "has grown, although it is within tolerance",
        ),
        (models.dense(), [models.ROWS], "", "narrowed or lost"),
        (models.dense(), [{"x": bounds([2, 8], [4, 8], [16, 8])}, models.MORE_ROWS], "", "narrowed or lost"),
        (
            models.doubler(),
            [models.ROWS, models.MORE_ROWS],
            "",
            "output 'y' was float32[?,6] and is float32[?,8]",
        ),
    ],
)
def test_what_fails(recorded, plan, check, engines, reference, model, profiles, fault, message):
    (engines / "m.onnx").unlink()
    plan("m", model, *profiles, fault=fault, reference=reference)
    assert message in check("golden").message


def test_a_changed_onnx_is_named(recorded, plan, check):
    plan("m", models.dense(seed=5), models.ROWS, models.MORE_ROWS)
    assert "m.onnx has changed since the golden" in check("golden").message


def test_a_failing_engine_is_not_recorded(recorded, plan, check, golden):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault="if profile == 1: y += 1")
    message = check("golden", update_golden=True).message
    assert "not recorded, since the engine fails test_accuracy[m-p1]: 'y' is wrong" in message
    assert snapshot(golden) == recorded


def test_a_fault_in_a_recorded_case_alone_is_not_recorded(recorded, plan, check, golden):
    manifest, files = goldens.read(golden, "m")
    secret = tensors.decode(files[manifest.profiles[1].inputs.file], golden)["3/x"][0, 0]
    plan(
        "m",
        models.dense(),
        models.ROWS,
        models.MORE_ROWS,
        fault=f"if profile and x[0, 0] == np.float32({secret}): y += 1",
    )
    assert "not recorded, since on profile 1 'y' is wrong" in check("golden", update_golden=True).message
    assert snapshot(golden) == recorded


def test_an_engine_with_no_onnx_can_be_recorded(plan, check):
    plan("m", demo.detector(), models.ANCHORS, reference=None)
    assert check("golden", update_golden=True).outcome == check("golden").outcome == "passed"
    plan("m", demo.detector(), models.ANCHORS, reference=None, fault="boxes *= 1.1")
    assert check("golden").outcome == "failed"


def test_a_tie_at_recording_time_is_no_failure_later(plan, check, engines):
    model = make_model("(float[n,8] x) => (int64[n] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }")
    plan("m", model, models.ROWS)
    check("golden", update_golden=True)
    (engines / "m.onnx").unlink()
    plan("m", model, models.ROWS, fault="y = 7 - x[:, ::-1].argmax(1)", reference=None)
    assert check("golden").outcome == "passed"
    plan("m", model, models.ROWS, fault="y = x.argmin(1)", reference=None)
    assert check("golden").outcome == "failed"


def test_the_size_budget_holds_and_says_what_it_left_out(plan, check, configure, golden):
    plan("m", demo.classifier(), models.IMAGES)
    configure("golden_budget_mb = 0.05")
    check("golden", update_golden=True)
    assert "tile edges (over the size budget)" in (golden / "m/manifest.json").read_text()
    assert sum(path.stat().st_size for path in golden.rglob("*.safetensors")) < 0.052 * 2**20
    assert "the golden leaves out" in check("golden").not_checked[0]
    configure("golden_budget_mb = 0")
    assert check("golden", update_golden=True).counts == {"ok": 3}
    assert [case.label for case in goldens.read_manifest(golden, "m").profiles[0].cases] == ["min", "opt", "max"]


def edit_manifest(golden, change):
    manifest = json.loads((golden / "m/manifest.json").read_text())
    change(manifest)
    (golden / "m/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda golden: next(golden.glob("m/outputs-*")).write_bytes(b"x"),
            "safetensors: is damaged (its checksum",
        ),
        (lambda golden: next(golden.glob("m/inputs-*")).unlink(), "safetensors: is damaged"),
        (lambda golden: (golden / "m/manifest.json").write_text("<<<<<<< HEAD"), "manifest.json: is damaged"),
        (lambda golden: edit_manifest(golden, lambda m: m.pop("profiles")), "needs the key 'profiles'"),
        (
            lambda golden: edit_manifest(golden, lambda m: m["profiles"][0]["inputs"].update(file="../x")),
            "not in the folder",
        ),
        (lambda golden: edit_manifest(golden, lambda m: m["profiles"].clear()), "it has no profile"),
        (lambda golden: edit_manifest(golden, lambda m: m["profiles"][0]["bounds"].clear()), "bounds do not fit"),
        (
            lambda golden: edit_manifest(golden, lambda m: m["profiles"][0]["bounds"]["x"]["opt"].pop()),
            "bounds do not fit",
        ),
        (lambda golden: edit_manifest(golden, lambda m: m["profiles"][1]["cases"].pop()), "is damaged (it lists"),
        (
            lambda golden: edit_manifest(golden, lambda m: m["profiles"][0]["cases"].append({"label": ""})),
            "is damaged (it lists",
        ),
    ],
)
def test_damage_is_named_and_recording_mends_it(recorded, check, golden, spoil, message):
    spoil(golden)
    assert message in check("golden").message
    (golden / "m/notes.txt").write_text("mine")
    assert check("golden", update_golden=True).outcome == check("golden").outcome == "passed"
    assert (golden / "m/notes.txt").exists()


def test_a_newer_format_is_neither_read_nor_recorded_over(recorded, check, golden):
    edit_manifest(golden, lambda manifest: manifest.update(version=goldens.FORMAT.version + 1))
    before = snapshot(golden)
    for update in (False, True):
        assert "Install a newer trtcheck" in check("golden", update_golden=update).message
    assert snapshot(golden) == before


def test_a_vanished_engine_is_missed_but_not_by_a_run_on_another_folder(
    recorded, plan, check, engines, golden, tmp_path
):
    plan("sub/other", models.dense(), models.ROWS)
    check("golden", "other", update_golden=True)

    def missed(folder):
        return list(vanished(golden, {target.name: target for target in discover([folder])}, [folder]))

    assert missed(engines) == missed(engines / "sub") == []
    assert missed(shutil.copytree(engines / "sub", tmp_path / "rebuilt")) == ["m"]
    (engines / "m.engine").unlink()
    assert missed(engines) == ["m"]
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated/x.engine").touch()
    assert missed(tmp_path / "unrelated") == []
