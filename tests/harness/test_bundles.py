"""What a failure's bundle holds."""

import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck.commands.demo import models as demo
from trtcheck.commands.demo.text import make_model
from trtcheck.core import tensors
from trtcheck.records import bundle as bundles


def test_a_bundle_holds_the_calls_both_outputs_and_the_environment(failing):
    folder = failing()
    bundle = bundles.read(folder)
    assert [call.status for call in bundle.calls] == ["ok", "failed"] and bundle.environment["gpu"] == "Double GPU"
    inputs, got, wanted = (
        tensors.split(tensors.decode(blob.read(folder), folder))
        for blob in (bundle.inputs, bundle.outputs, bundle.expected)
    )
    assert [call["x"].shape for call in inputs] == [(1, 8), (3, 8)]
    for call, factor in enumerate((1, 1.06)):
        np.testing.assert_allclose(got[call]["y"], wanted[call]["y"] * factor, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "profile", "fault"),
    [
        (models.dense(), models.ROWS, models.HISTORY),
        (demo.detector(), models.ANCHORS, "if not len(boxes): boxes = np.ones((1, 4))"),
        (make_model("(bfloat16[n,8] x) => (bfloat16[n,8] y) { y = Neg(x) }"), models.ROWS, "y = x"),
    ],
)
def test_the_bundles_own_script(failing, plan, monkeypatch, model, profile, fault):
    script = failing(model=model, profile=profile, fault=fault) / "repro.py"
    assert "trtcheck" not in "".join(re.findall(r"^(?:import|from) .*", script.read_text(), re.MULTILINE))
    main = runpy.run_path(str(script))["main"]
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    assert main() == 1
    plan("m", model, profile)
    assert main() == 0


def test_the_printed_polygraphy_command_reproduces_a_failure(candidate, engines):
    folder = candidate(demo.classifier(damage=0.01), demo.classifier())
    words = shlex.split((folder / "README.txt").read_text().splitlines()[-1])
    command = [
        sys.executable,
        "-c",
        "import sys; from polygraphy.tools._main import main; sys.exit(main())",
        *words[1:],
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and "Difference exceeds tolerance" in done.stdout
    onnx.save(demo.classifier(), engines / "source.onnx")
    assert subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


def test_a_bundle_keeps_the_values_that_were_configured(failing, configure):
    configure("inputs.x.values = [1, 2]")
    assert bundles.read(failing(fault="y *= 2")).settings.inputs["x"].values == (1, 2)


def stored_tensors(folder):
    bundle = bundles.read(folder)
    blobs = (bundle.inputs, bundle.outputs, bundle.expected)
    return bundle, *(tensors.split(tensors.decode(blob.read(folder), folder), len(bundle.calls)) for blob in blobs)


@pytest.mark.parametrize("has_reference", [True, None])
@pytest.mark.parametrize(("name", "fault"), [*models.EXPERIMENT_FAULTS.items(), ("batch", "y += 0.2 * y.mean(0)")])
def test_an_experiments_bundle_holds_every_call_as_it_was_made(
    failing, configure, reference, name, fault, has_reference
):
    configure("independent_rows = true")
    bundle, inputs, got, wanted = stored_tensors(failing(name, fault, reference=has_reference))
    assert any(call.findings for call in bundle.calls)
    for call, given, outputs, expected in zip(bundle.calls, inputs, got, wanted, strict=True):
        assert outputs["y"].shape == expected["y"].shape == (len(given["x"]), 6)
        if call.findings:
            assert abs(outputs["y"] - expected["y"]).max() > 1e-2
        if call.findings and name != "batch":
            np.testing.assert_allclose(expected["y"], reference(models.dense()).run(given)["y"], atol=1e-5)


def test_a_batch_bundle_pairs_the_moved_rows_with_their_outputs(failing, reference):
    _, (first, moved), (_, got), (_, wanted) = stored_tensors(failing("batch", "y[1:2] *= 1.1"))
    np.testing.assert_array_equal(moved["x"], np.roll(first["x"], 1, 0))
    right = reference(models.dense()).run(moved)["y"]
    np.testing.assert_allclose(got["y"], right * [[1], [1.1], [1]], atol=1e-5)
    np.testing.assert_allclose(wanted["y"], right * [[1], [1], [1.1]], atol=1e-5)


def test_a_failure_that_never_came_back_has_the_outputs_that_were_wrong(failing):
    folder = failing(fault="state['n'] = state.get('n', 0) + 1\nif state['n'] == 5: y += 1")
    _, _, got, wanted = stored_tensors(folder)
    errors = [
        round(float(abs(outputs["y"] - expected["y"]).max())) for outputs, expected in zip(got, wanted, strict=True)
    ]
    assert errors == [0, 0, 0, 0, 1]
