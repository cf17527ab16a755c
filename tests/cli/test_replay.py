"""trtcheck replay."""

import json
import shutil

import pytest

from tests import models
from trtcheck.store import bundles


@pytest.mark.parametrize(("name", "fault"), [("accuracy", models.HISTORY), *models.EXPERIMENT_FAULTS.items()])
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
    plan("m", models.dense(seed=4), models.ROWS, reference=None)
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
