"""What a failure's bundle holds."""

import re
import runpy
import shlex
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model
from trtcheck.core import tensors
from trtcheck.store import bundles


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


def test_a_failure_that_never_came_back_has_the_outputs_that_were_wrong(failing, configure):
    configure("precision = 'tf32'")  # So that no call is spent on finding it out.
    folder = failing(fault="state['n'] = state.get('n', 0) + 1\nif state['n'] == 5: y += 1")
    _, _, got, wanted = stored_tensors(folder)
    errors = [
        round(float(abs(outputs["y"] - expected["y"]).max())) for outputs, expected in zip(got, wanted, strict=True)
    ]
    assert errors == [0, 0, 0, 0, 1]


def readme_commands(folder):
    text = (folder / "README.txt").read_text(encoding="utf-8")
    return [shlex.split(line) for line in text.partition("In this folder:\n")[2].splitlines()]


def python(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def test_the_readmes_commands_load_the_plugins_and_allow_host_code(failing, configure, engines):
    (engines / "my ops.py").write_text("import tensorrt\ntensorrt.CREATORS.add('Mine')")
    configure("plugins = ['my ops.py']\nallow_host_code = true")
    folder = failing(fault="y *= 2", plugin="Mine", host_code=True)
    replay, (_, *repro), _ = readme_commands(folder)
    for words in (repro, ["-m", *replay]):
        done = python(folder, *words)
        assert done.returncode == 1 and "relative error" in done.stdout, done.stderr
    for words, logged in ((repro[:-1], "host executable code"), (["repro.py", repro[-1]], "Cannot find plugin")):
        done = python(folder, *words)
        assert done.returncode == 2 and logged in done.stdout and "m.engine" in done.stderr


@pytest.mark.parametrize(
    ("words", "plugin"),
    [
        (["--plugin", "liba.so"], "liba.so"),
        (["engines/m.engine", "--plugin", "libb.so.1"], "libb.so.1"),
        (["--plugin=c"], "c"),
    ],
)
def test_the_script_loads_a_library_or_a_module(failing, plan, tmp_path, monkeypatch, words, plugin):
    main = runpy.run_path(str(failing(fault="y *= 2") / "repro.py"))["main"]
    plan("m", models.dense(), models.ROWS, plugin=plugin)
    (tmp_path / "c.py").write_text("import tensorrt\ntensorrt.CREATORS.add('c')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ctypes.CDLL", lambda path, mode: SimpleNamespace(getCreators=None))
    monkeypatch.setattr(sys, "argv", ["repro.py", *words])
    assert main() == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--plugin", "libgone.so"], "'libgone.so' cannot be loaded"), (["gone.engine"], "'gone.engine' cannot be read")],
)
def test_the_script_names_what_it_cannot_load(failing, words, message):
    done = python(failing(fault="y *= 2"), "repro.py", *words)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_no_control_character_reaches_the_readme(plan, check, tmp_path):
    model = models.dense()
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J"
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y\x07\r\n\x9b\u202e"
    wrong = onnx.ModelProto()
    wrong.CopyFrom(model)
    wrong.graph.node[1].op_type = "Sigmoid"
    plan("m\x1b[31m", wrong, {"x\x1b[2J": models.ROWS["x"]}, reference=model)
    folder = tmp_path / check("accuracy").bundle
    text = (folder / "README.txt").read_bytes().decode()
    assert text.replace("\n", "").isprintable() and r"x\x1b[2J" in text and r"m\x1b[31m.engine" in text
    assert [words[0] for words in readme_commands(folder)] == ["trtcheck", "python", "polygraphy"]


def test_with_60_inputs_the_error_comes_first_and_fits_a_terminal(plan, check):
    names = [f"past_key_values_{number}" for number in range(60)]
    inputs = ", ".join(f"float[2,8] {name}" for name in names)
    plan("m", make_model(f"({inputs}) => (float[2,8] y) {{ y = Sum({', '.join(names)}) }}"), {}, fault="y *= 2")
    _, first, *listed = check("accuracy").message.splitlines()[:6]
    assert first.startswith("  call 1   relative error") and max(map(len, listed)) <= 102
    assert "past_key_values_0 float32[2,8]" in listed[0] and listed[-1].endswith("the bundle has them all")
