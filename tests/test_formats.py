"""What users stored with a release opens in every later one. The files in tests/frozen never change."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests import models
from trtcheck.core import tensors
from trtcheck.records import bundle, golden, timings
from trtcheck.records.report import read_report

V1 = Path(__file__).parent / "frozen" / "v1"


def test_golden():
    manifest, files = golden.read(V1 / "golden", "m")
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
    baseline = timings.read(V1 / "golden", "m", "Double GPU")
    assert [(entry.method, entry.median, len(entry.samples)) for entry in baseline.timings[:2]] == [
        ("queued", 50, 20),
        ("graph", 50, 20),
    ]


def test_bundle():
    stored = bundle.read(V1 / "bundle")
    assert (stored.check, stored.calls[0].findings[0].kind, stored.profiles[0]["x"].opt) == (
        "accuracy",
        "value",
        (4, 8),
    )


def test_report():
    accuracy, timing = read_report(V1 / "report.json").results
    assert (accuracy.outcome, accuracy.error_map.tensor, timing.baselines[0].median) == ("failed", "y", 50)


def test_the_golden_and_the_baseline_still_judge_an_engine(plan, check, tmp_path):
    shutil.copytree(V1 / "golden", tmp_path / "golden")
    for fault, outcome in (("milliseconds = 50", "passed"), ("milliseconds = 60\ny *= 1.1", "failed")):
        plan("m", models.doubler(), models.ROWS, fault=fault, reference=None)
        assert check("golden").outcome == check("timing").outcome == outcome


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
