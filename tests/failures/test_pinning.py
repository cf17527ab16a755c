"""Pinned bundles, which every later run tries."""

import shutil
import textwrap

import pytest

from tests import models
from trtcheck.core import tensors
from trtcheck.store import bundles


def test_a_pinned_bundle_is_tried_by_every_run(failing, plan, check, cli, tmp_path):
    folder = failing(fault="y += 1")
    secret = tensors.decode((folder / bundles.INPUTS).read_bytes(), folder)["0/x"][0, 0]
    assert cli("replay", folder, "--pin").code == 0
    shutil.rmtree(tmp_path / ".trtcheck")
    plan("m", models.dense(), models.ROWS, fault=f"if x[0, 0] == np.float32({secret}): y += 1")
    assert check("accuracy").counts == {"failed": 1}
    plan("m", models.dense(), models.ROWS)
    assert "pinned bundle" in check("accuracy").notes[0]


@pytest.mark.parametrize("name", models.EXPERIMENT_FAULTS)
def test_a_pinned_experiment_is_repeated_by_its_own_check(failing, plan, check, cli, name):
    fault = models.EXPERIMENT_FAULTS[name]
    folder = failing(name, fault)
    assert cli("replay", folder, "--pin").code == 0
    secrets = [
        float(value)
        for array in tensors.decode((folder / bundles.INPUTS).read_bytes(), folder).values()
        for value in array[:, 0]
    ]
    only_there = f"if float(x[0, 0]) in {secrets}:\n" + textwrap.indent(fault, "  ")
    plan("m", models.dense(), models.ROWS, fault=only_there)
    result = check(name, seed=7)
    assert result.outcome == "failed" and "These calls are pinned" in result.message and result.bundle
    assert "pinned" not in "".join(check("accuracy").notes)
    plan("m", models.dense(), models.ROWS)
    result = check(name, seed=7)
    assert result.outcome == "passed" and "pinned bundle" in result.notes[0]


@pytest.mark.parametrize("name", ["accuracy", "golden"])
def test_a_pinned_bundle_still_fails_with_no_reference_to_ask(plan, check, cli, engines, tmp_path, name):
    plan("m", models.dense(), models.ROWS)
    check("golden", update_golden=True)
    plan("m", models.dense(), models.ROWS, fault="y += 1")
    assert cli("replay", tmp_path / check(name).bundle, "--pin").code == 0
    (engines / "m.onnx").unlink()
    result = check("sequence")
    assert "'y' is wrong" in result.message and cli("replay", tmp_path / result.bundle).code == 1
    plan("m", models.dense(), models.ROWS, reference=None)
    assert check("sequence").outcome == "passed"


def test_a_bundle_whose_check_is_not_installed_is_neither_pinned_nor_passed_over(failing, plan, check, cli, engines):
    folder = failing()
    assert cli("replay", folder, "--pin").code == 0
    for manifest in (folder / bundles.MANIFEST, *engines.glob(f"pinned/*/{bundles.MANIFEST}")):
        manifest.write_text(manifest.read_text().replace('"check": "accuracy"', '"check": "theirs"'))
    for words in ((), ("--pin",)):
        done = cli("replay", folder, *words)
        assert done.code == 4 and "'theirs' is not installed" in done.text
    plan("m", models.dense(), models.ROWS)
    assert "no check 'theirs' is installed" in check("accuracy").not_checked[0]
    assert "Install the package that adds it" in check("accuracy", strict=True).message
