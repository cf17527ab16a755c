"""From a failure to its cause: bundles, replay, pinning and locate."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import models
from trtcheck.commands.demo import models as demo
from trtcheck.commands.demo.text import make_model, narrowed, weights
from trtcheck.core import tensors
from trtcheck.records import bundle as bundles

HISTORY = "if history and len(history[0].inputs['x']) == 1 and len(x) > 2: y *= 1.06"


@pytest.fixture
def failing(plan, check, tmp_path):
    def make(name="accuracy", fault=HISTORY, model=None, profile=models.ROWS, **options):
        plan("m", model or models.dense(), profile, fault=fault, **options)
        return tmp_path / check(name).bundle

    return make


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
    ("name", "fault"),
    [
        ("accuracy", HISTORY),
        ("cuda_graph", "if captured: y = compute(captured)['y']"),
        ("batch", "y[1:2] *= 1.1"),
        ("concurrency", "state['row'] = y[0].copy()\ntime.sleep(0.01)\ny[0] = state['row']"),
    ],
)
def test_replay_exits_with_1_until_the_engine_is_mended(failing, plan, cli, name, fault):
    folder = failing(name, fault)
    done = cli("replay", folder)
    assert done.code == 1 and "'y' is wrong" in done.text
    assert cli("replay", folder, "--engine", plan("mended", models.dense(), models.MORE_ROWS, models.ROWS)).code == 0


def test_a_bundle_replays_elsewhere_without_its_onnx(failing, plan, cli, engines, tmp_path):
    folder = shutil.move(failing(), tmp_path / "sent")
    engine = shutil.move(engines / "m.engine", tmp_path / "theirs.plan")
    (engines / "m.onnx").unlink()
    assert "Pass --engine FILE" in cli("replay", folder).text
    done = cli("replay", folder, "--engine", engine)
    assert done.code == 1 and "outputs that the bundle holds" in done.text
    assert cli("replay", folder, "--engine", plan("mended", models.dense(), models.ROWS)).code == 0


def test_a_golden_failure_replays(plan, check, cli, tmp_path):
    plan("m", models.dense(), models.ROWS)
    check("golden", update_golden=True)
    plan("m", models.dense(seed=4), models.ROWS)
    assert cli("replay", tmp_path / check("golden").bundle).code == 1


def test_a_bundle_cannot_load_code_and_damage_is_named(failing, cli, tmp_path):
    folder = failing()
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    manifest = json.loads((folder / "bundle.json").read_text())
    manifest["settings"].update(plugins=[str(tmp_path / "trap.py")], adjust=f"{tmp_path}/trap.py:f")
    (folder / "bundle.json").write_text(json.dumps(manifest))
    assert cli("replay", folder).code == 1 and not (tmp_path / "sprung").exists()
    (folder / bundles.INPUTS).write_bytes(b"torn")
    done = cli("replay", folder)
    assert done.code == 4 and "inputs.safetensors: is damaged" in done.text
    assert "is no failure bundle" in cli("replay", tmp_path).text


def test_a_pinned_bundle_is_tried_by_every_run(failing, plan, check, cli, tmp_path):
    folder = failing(fault="y += 1")
    secret = tensors.decode((folder / bundles.INPUTS).read_bytes(), folder)["0/x"][0, 0]
    assert cli("replay", folder, "--pin").code == 0
    shutil.rmtree(tmp_path / "examples")
    plan("m", models.dense(), models.ROWS, fault=f"if x[0, 0] == np.float32({secret}): y += 1")
    assert check("accuracy").counts == {"failed": 1}
    plan("m", models.dense(), models.ROWS)
    assert "pinned bundle" in check("accuracy").notes[0]


@pytest.mark.parametrize(
    ("model", "profile", "fault"),
    [
        (models.dense(), models.ROWS, HISTORY),
        (demo.detector(), models.ANCHORS, "if not len(boxes): boxes = np.ones((1, 4))"),
        (make_model("(bfloat16[n,8] x) => (bfloat16[n,8] y) { y = Neg(x) }"), models.ROWS, "y = x"),
    ],
)
def test_the_bundles_own_script(failing, plan, monkeypatch, model, profile, fault):
    script = failing(model=model, profile=profile, fault=fault) / "repro.py"
    assert "trtcheck" not in "".join(re.findall(r"^(?:import|from) .*", script.read_text(), re.MULTILINE))
    main = runpy.run_path(str(script))["main"]
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    assert main("cpu") == 1
    plan("m", model, profile)
    assert main("cpu") == 0


@pytest.fixture
def candidate(engines, configure, check, tmp_path):
    def make(source, reference, settings=""):
        onnx.save(source, engines / "source.onnx")
        onnx.save(reference, engines / "m.onnx")
        configure(f"engine = 'source.onnx'\nonnx = 'm.onnx'\n{settings}")
        return tmp_path / check("accuracy").bundle

    return make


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


def residual_chain(altered=None, depth=30):
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})\n" for n in range(depth))
    constants = {f"w{n}": weights(n, 8, 8) * (0.6 if n == altered else 0.3) for n in range(depth)}
    return make_model(f"(float[n,8] h0) => (float[n,8] h{depth}) {{ {body} }}", **constants)


@pytest.mark.parametrize(("altered", "precision"), [(0, "float32"), (17, "float16"), (29, "float32")])
def test_locate_finds_an_altered_node_in_few_builds(candidate, cli, altered, precision):
    source = residual_chain(altered)
    folder = candidate(narrowed(source, precision) if precision != "float32" else source, residual_chain())
    done = cli("locate", folder)
    assert done.code == 0 and f"has 1 of 90 nodes:\n  MatMul, which makes 'm{altered}'" in done.text
    assert done.text.count("\nbuild ") < 11
    assert len(onnx.load(folder / "located/piece.onnx").graph.node) == 1
    assert cli("replay", folder / "located/m-p0-locate").code == 1
    assert "not an empty folder" in cli("locate", folder).text


def test_locate_says_when_a_rebuild_does_not_show_the_fault(candidate, cli, engines):
    done = cli("locate", candidate(residual_chain(3), residual_chain()), "--source", engines / "m.onnx")
    assert done.code == 1 and "does not show the failure" in done.text


def test_locate_says_when_cutting_hides_the_fault(candidate, cli):
    graph = "(float[n,8] x) => (float[n,8] y) {{ a = Tanh(x)  {} = Neg(a)  c = Exp({})  y = Add(c, c) }}"
    done = cli("locate", candidate(make_model(graph.format("z", "a")), make_model(graph.format("b", "b"))))
    assert "has 2 of 4 nodes" in done.text and "Cutting further hides the fault" in done.text


def test_locate_names_the_first_tensor_that_overflows(failing, cli):
    model = make_model(
        "(float[n,8] x) => (float[n,8] y) { a = Abs(x)  b = Add(a, big)  c = Mul(b, b)  y = Sqrt(c) }",
        big=300.0,
    )
    for header in ({}, {"layers": '"Datatype": "Half"'}):
        folder = failing(model=model, fault="y *= np.inf", **header)
        assert "first tensor to leave float16's range is 'c'" in cli("locate", folder).text
