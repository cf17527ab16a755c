"""What users stored with a release opens in every later one. The files in tests/frozen never change."""

from pathlib import Path

import numpy as np

from trtcheck.records import bundle, golden, tensors, timings
from trtcheck.records.results import read_report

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
