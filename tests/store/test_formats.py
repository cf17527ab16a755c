"""What users stored with a release opens in every later one. The files in tests/frozen never change."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest

from tests import models
from tests.plans import bounds
from trtcheck.config.settings import Settings
from trtcheck.core import RecordError, tensors
from trtcheck.store import baselines, benches, bundles, goldens, origins, reports
from trtcheck.store.reports import read_report

V1, V2, V3, V4, V5, V6, V7, V8 = (Path(__file__).parents[1] / "frozen" / f"v{number}" for number in range(1, 9))


def test_golden():
    manifest, files = goldens.read(V1 / "golden", "m")
    (profile,) = manifest.profiles
    assert (manifest.inputs, profile.bounds["x"].max, profile.cases[0].label) == (
        {"x": "float32[?,8]"},
        (16, 8),
        "min",
    )
    inputs, outputs = (tensors.split(tensors.decode(files[blob.file], V1)) for blob in manifest.blobs)
    assert len(inputs) == len(profile.cases) > 1
    for call, result in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(result["y"], call["x"] * 2)


def test_timings():
    baseline = baselines.read(V1 / "golden", "m", "Double GPU")
    assert [(entry.method, entry.median, len(entry.samples)) for entry in baseline.timings[:2]] == [
        ("queued", 50, 20),
        ("graph", 50, 20),
    ]


def test_bundle():
    stored = bundles.read(V1 / "bundle")
    assert (stored.check, stored.calls[0].findings[0].kind, stored.profiles[0]["x"].opt) == (
        "accuracy",
        "value",
        (4, 8),
    )


def test_report():
    accuracy, timing = read_report(V1 / "report.json").results
    assert (accuracy.outcome, accuracy.error_map.tensor, timing.speed.baselines[0].median) == ("failed", "y", 50)


def test_the_golden_and_the_baseline_still_judge_an_engine(plan, check, tmp_path):
    shutil.copytree(V1 / "golden", tmp_path / "golden")
    for fault, outcome in (("milliseconds = 50", "passed"), ("milliseconds = 60\ny *= 1.1", "failed")):
        plan("m", models.doubler(), models.ROWS, fault=fault, reference=None)
        assert check("golden").outcome == check("timing").outcome == outcome


def test_a_version_2_golden_and_a_version_3_bundle_still_know_their_padding(plan, check, cli, tmp_path):
    shutil.copytree(V2 / "golden", tmp_path / "golden")
    profile = {"x": bounds([1, 4, 4]), "hide": bounds([1, 4])}
    for fault, outcome, code in ((models.AT_PADDING, "passed", 0), (models.AFTER_PADDING, "failed", 1)):
        path = plan("m", models.hiding(), profile, fault=fault, reference=None)
        assert (check("golden").outcome, cli("replay", V3 / "bundle", "--engine", path).code) == (outcome, code)


def test_a_version_1_golden_and_baseline_still_serve_a_rebuild(plan, cli, check, tmp_path):
    shutil.copytree(V1 / "golden", tmp_path / "golden")
    plan("m", models.doubler(), models.ROWS).write_bytes(b"of an older TensorRT")
    assert "profiles from the golden" in cli("build", "engines", "--out", "new").text
    (tmp_path / "new/m.engine").replace(tmp_path / "engines/m.engine")
    assert check("golden").outcome == check("timing").outcome == "passed"


def test_diff_takes_the_report(cli):
    done = cli("diff", V1, V1)
    assert done.code == 0 and "accuracy still fails" in done.text and "50.000 -> 50.000" in done.text


def test_bench_still_writes_every_field(plan, cli, tmp_path):
    path = plan("m", models.doubler(), models.ROWS, fault="milliseconds = 50")
    assert cli("bench", path, "--shape", "x=4x8", "--iterations", 3, "--json", "bench.json").code == 0
    old, new = (json.loads((folder / "bench.json").read_text()) for folder in (V1, tmp_path))
    assert [entry["method"] for entry in old["measurements"]] == ["queued", "graph"]
    for then, now in zip(old["measurements"], new["measurements"], strict=True):
        assert {key: now[key] for key in then} == {**then, "enqueue": now["enqueue"]}


def frozen_at(path):
    """The timings in the version 1 samples leave out their last field, as that version allows."""
    return json.loads(
        path.read_text(), object_hook=lambda table: {"power_limit_w": None, **table} if "median" in table else table
    )


FILES = [
    (goldens.FORMAT, V1 / "golden/m/manifest.json"),
    (baselines.FORMAT, V1 / "golden/m/timings-Double-GPU.json"),
    (bundles.FORMAT, V1 / "bundle/bundle.json"),
    (benches.FORMAT, V1 / "bench.json"),
    (bundles.FORMAT, V2 / "bundle/bundle.json"),
    (goldens.FORMAT, V2 / "golden/m/manifest.json"),
    (bundles.FORMAT, V3 / "bundle/bundle.json"),
    (goldens.FORMAT, V4 / "golden/m/manifest.json"),
    (origins.FORMAT, V4 / "golden/m/origin.json"),
    (goldens.FORMAT, V5 / "golden/m/manifest.json"),
    (baselines.FORMAT, V5 / "golden/m/timings-Double-GPU.json"),
    (benches.FORMAT, V5 / "bench.json"),
    (benches.PAIR_FORMAT, V5 / "pair.json"),
    (goldens.FORMAT, V6 / "golden/m/manifest.json"),
    (bundles.FORMAT, V6 / "bundle/bundle.json"),
    (reports.FORMAT, V6 / "report.json"),
    (reports.FORMAT, V7 / "report.json"),
    (goldens.FORMAT, V8 / "golden/m/manifest.json"),
    (bundles.FORMAT, V8 / "bundle/bundle.json"),
    (reports.FORMAT, V8 / "report.json"),
]


@pytest.mark.parametrize(("kind", "path"), FILES, ids=lambda value: getattr(value, "name", None))
def test_a_file_is_written_again_with_all_that_it_had_and_the_newest_with_no_more(kind, path):
    frozen, written = frozen_at(path), json.loads(kind.encode(kind.read(path)))
    if frozen["version"] < kind.version:
        written = only_what_is_in(frozen, written) | {"version": frozen["version"]}
    assert written == frozen


def only_what_is_in(old, new):
    if isinstance(old, dict):
        return {key: only_what_is_in(old[key], new[key]) for key in old}
    return [only_what_is_in(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_the_newest_version_of_every_format_is_frozen():
    newest = {kind.name: json.loads(path.read_text())["version"] for kind, path in FILES}
    assert newest == {kind.name: kind.version for kind, _ in FILES} and len(newest) == 7


def test_a_new_setting_stays_out_of_bundles(monkeypatch):
    stored = bundles.read(V1 / "bundle")
    before = bundles.FORMAT.encode(stored)
    monkeypatch.setitem(Settings.__dataclass_fields__, "novel", Settings.__dataclass_fields__["adjust"])
    vars(stored.settings)["novel"] = "code.py:run"
    assert bundles.FORMAT.encode(stored) == before and "novel" not in vars(bundles.without_code(stored.settings))


def test_a_version_5_golden_and_a_version_4_bundle_find_their_sample(plan, check, cli, engines, tmp_path):
    shutil.copytree(V6, tmp_path, dirs_exist_ok=True)
    np.save(engines / "scan.npy", np.full((2, 8), 3.21, "f4"))
    for fault, outcome, code in (("", "passed", 0), ("if (x == np.float32(3.21)).all(): y += 1", "failed", 1)):
        plan("m", models.doubler(), models.ROWS, fault=fault)
        assert (check("golden").outcome, cli("replay", "bundle").code) == (outcome, code)


def test_a_version_6_golden_and_a_version_5_bundle_spread_their_short_tensors(plan, check, cli, tmp_path):
    shutil.copytree(V8, tmp_path, dirs_exist_ok=True)
    for fault, outcome, code in (("", "passed", 0), ("y[-100:] += 1", "failed", 1)):
        plan("m", models.doubler(), {"x": models.bounds([2500, 8])}, reference=None, fault=fault)
        assert (check("golden").outcome, cli("replay", "bundle").code) == (outcome, code)


def test_a_version_1_report_gains_its_headline_and_loses_nothing():
    old = frozen_at(V1 / "report.json")["results"]
    new = json.loads(reports.FORMAT.encode(read_report(V1)))["results"]
    assert [(result.pop("headline"), result.pop("precision_name")) for result in new] == [
        ("'y' is wrong", "tf32"),
        ("", "tf32"),
    ]
    added = {"detects": {}, "sizes": {}, "unexercised": [], "is_compared": ANY, "quality": [], "drift": []}
    added |= {"layers": [], "baseline_layers": [], "has_medians": False, "is_unchecked": False, "inside": []}
    added |= {"known": [], "digests": {}}
    assert new == [{**result, **added} for result in old]


@pytest.mark.parametrize("folder", [V2, V3, V4, V5], ids=["2", "3", "4", "5"])
def test_a_later_report_loses_nothing(folder):
    old, new = frozen_at(folder / "report.json"), json.loads(reports.FORMAT.encode(read_report(folder)))
    for row in old["results"]:
        row["notes"][:0] = [f"weak: {text}" for text in row.pop("weak")]
    rows = [
        {
            "has_medians": False,
            "is_unchecked": False,
            "sizes": {},
            "unexercised": [],
            "is_compared": ANY,
            "quality": [],
            "drift": [],
            "layers": [],
            "baseline_layers": [],
            "inside": [],
            "known": [],
            "digests": {},
            **row,
        }
        for row in old["results"]
    ]
    assert new == {"problems": [], **old, "version": 8, "results": rows}


def test_an_earlier_report_has_compared_where_accuracy_counted_a_case(tmp_path):
    old = json.loads((V3 / "report.json").read_text())
    rows = [("accuracy", {"ok": 3}), ("accuracy", {}), ("sequence", {"ok": 3})]
    old["results"] = [{**old["results"][0], "check": check, "counts": counts} for check, counts in rows]
    (tmp_path / "report.json").write_text(json.dumps(old))
    assert [result.is_compared for result in read_report(tmp_path).results] == [True, False, False]


@pytest.mark.parametrize("results", [None, 3, [3], [{"outcome": "failed"}], [{"precision": 1}]])
def test_a_version_1_report_that_cannot_be_migrated_is_damaged(tmp_path, results):
    (tmp_path / "report.json").write_text(
        json.dumps({**json.loads((V1 / "report.json").read_text()), "results": results})
    )
    with pytest.raises(RecordError, match=r"report.json: is damaged"):
        read_report(tmp_path)


def test_a_name_that_is_no_unicode_reads_back(tmp_path):
    original = read_report(V2)
    original.results[0].engine = name = os.fsdecode(b"mod\xe8le")
    original.results[0].counts[name] = 1
    (tmp_path / "report.json").write_bytes(reports.FORMAT.encode(original))
    assert read_report(tmp_path) == original
