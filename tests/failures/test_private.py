"""Reports, bundles and goldens are shared. They hold no sample and no absolute path."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck.core import with_relative_paths

SECRET = np.full((2, 8), 3.21, "f4")
ON_THE_SAMPLE = "if (x == np.float32(3.21)).all(): y += 1"
PREPROCESS = "import numpy as np\ndef load(path): return np.load(path) * {}"


def holding(folder, *secrets):
    return [str(path) for path, data in snapshot(folder).items() if any(secret in data for secret in secrets)]


@pytest.fixture
def scan(plan, engines, configure):
    (engines / "scans").mkdir()
    np.save(path := engines / "scans/scan.npy", SECRET)
    plan("m", models.doubler(), models.ROWS, fault=ON_THE_SAMPLE)
    configure("samples = 'scans'")
    return path


def test_a_bundle_names_its_sample_and_replays_pins_and_locates_from_there(scan, plan, check, cli, engines, tmp_path):
    folder = tmp_path / check("accuracy").bundle
    assert "copy_samples = true" in (folder / "README.txt").read_text() and not (folder / "repro.py").exists()
    assert cli("replay", folder).code == 1 and cli("replay", folder, "--pin").code == 0
    assert cli("locate", folder).code == 1
    for shared in (folder, engines / "pinned"):
        assert not holding(shared, SECRET.tobytes(), (2 * SECRET).tobytes(), (2 * SECRET + 1).tobytes())
    assert cli("replay", next((engines / "pinned").iterdir())).code == 1
    (engines / "trtcheck.toml").unlink()
    assert "scan.npy" in check("accuracy").message
    plan("m", models.doubler(), models.ROWS)
    assert cli("replay", folder).code == 0 and check("accuracy").outcome == "passed"


def test_locate_keeps_its_piece_of_a_sample_out_of_the_bundle(scan, candidates, cli, tmp_path):
    (tmp_path / "engines/m.engine").unlink()
    wrong = "(float[n,8] x) => (float[n,8] y) { odd = Equal(x, value)  a = Add(x, x)  y = Where(odd, x, a) }"
    folder = tmp_path / candidates(models.make_model(wrong, value=3.21), models.doubler(), "samples = 'scans'\ninputs.x.range = [0, 1]").bundle  # fmt: skip
    before = snapshot(folder)
    done = cli("locate", folder)
    assert done.code == 0 and ".trtcheck/located/m-p0-accuracy/piece.onnx" in done.text and snapshot(folder) == before


@pytest.mark.parametrize(("spoil", "words"), [(Path.unlink, "is missing"), (lambda path: np.save(path, -SECRET), "has changed")])  # fmt: skip
def test_a_sample_that_is_missing_or_changed_is_named_and_no_pass(scan, plan, check, cli, tmp_path, spoil, words):
    np.save(scan.with_name("other.npy"), SECRET / 2)
    folder = tmp_path / check("accuracy").bundle
    plan("m", models.doubler(), models.ROWS)
    assert check("golden", update_golden=True).outcome == "passed" and cli("replay", folder, "--pin").code == 0
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(scan, tmp_path / "elsewhere")
    spoil(scan)
    done = cli("replay", folder)
    assert done.code == 4 and f"scans/scan.npy {words}" in done.text
    for result in (check("golden"), check("accuracy")):
        assert result.outcome == "failed" and f"scans/scan.npy {words}" in result.message
    assert cli("replay", folder, "--samples", "elsewhere").code == 0


def test_a_golden_names_its_samples_and_still_judges_them(scan, plan, check, cli, configure, golden, tmp_path):
    plan("m", models.doubler(), models.ROWS, reference=None).with_suffix(".onnx").unlink()
    assert check("golden", update_golden=True).outcome == "passed" and not holding(golden, SECRET.tobytes())
    scan.parent.rename(scan.parent.with_name("moved"))
    configure("samples = 'moved'")
    assert check("golden").outcome == "passed"
    plan("m", models.doubler(), models.ROWS, reference=None, fault=ON_THE_SAMPLE)
    folder = tmp_path / check("golden").bundle
    assert not holding(folder, SECRET.tobytes()) and cli("replay", folder).code == 1


def test_copy_samples_makes_both_stand_alone(scan, plan, check, cli, configure, golden, tmp_path):
    configure("samples = 'scans'\ncopy_samples = true")
    folder = tmp_path / check("accuracy").bundle
    plan("m", models.doubler(), models.ROWS)
    assert check("golden", update_golden=True).outcome == "passed" and (folder / "repro.py").exists()
    scan.unlink()
    configure("")
    plan("m", models.doubler(), models.ROWS, fault=ON_THE_SAMPLE)
    assert check("golden").headline == "'y' is wrong against its golden" and cli("replay", folder).code == 1


def test_a_sample_goes_through_preprocess_only_if_the_command_says_so(scan, plan, engines, configure, check, cli):
    (engines / "prep.py").write_text(PREPROCESS.format(1))
    configure("samples = 'scans'\npreprocess = 'prep.py:load'")
    words = shlex.split(check("accuracy").message.partition("replay:  trtcheck")[2].splitlines()[0])
    assert cli(*words).code == 1 and "`preprocess`, which is not given" in cli(*words[:2]).text
    plan("m", models.doubler(), models.ROWS)
    assert check("golden", update_golden=True).outcome == check("golden").outcome == "passed"
    (engines / "other.py").write_text(PREPROCESS.format(2))
    configure("samples = 'scans'\npreprocess = 'other.py:load'")
    assert "`preprocess` has changed" in check("golden").message


@pytest.mark.parametrize(("settings", "deadline"), [("metrics.cosine = 0.5", None), ("", 0.0)])
def test_accuracy_compares_every_sample(scan, configure, check, settings, deadline):
    for number in range(70):
        np.save(scan.with_name(f"{'az'[number % 2]}{number}.npy"), SECRET / (2 + number))
    configure(f"samples = 'scans'\n{settings}")
    assert "scan.npy" in check("accuracy", deadline=deadline).message


def test_a_red_report_holds_no_absolute_path_and_replays_after_a_move(scan, plan, engines, run_pytest, cli, tmp_path):
    plan("lone", models.dense(), models.ROWS, reference=None)
    plan("wrong", models.dense(), models.ROWS, fault="y *= 2")
    (engines / "torn.engine").write_bytes(b"torn")
    (engines / "ops.py").touch()
    (engines / "trtcheck.toml").write_text("[engines]\nm.samples = 'scans'\nwrong.plugins = 'ops.py'")
    (tmp_path / "test_own.py").write_text("def test_own(trt_engine): assert not __file__, __file__")
    assert run_pytest("-k", "accuracy or golden or test_own").code == 1
    assert not holding(tmp_path / "report", str(tmp_path).encode(), str(tmp_path.parent).encode())
    shutil.move(tmp_path / "report/failures", downloads := tmp_path / "some/where/else")
    assert cli("replay", downloads / "wrong-p0-accuracy").code == cli("replay", downloads / "m-p0-accuracy").code == 1
    assert json.loads((downloads / "m-p0-accuracy/bundle.json").read_text())["engine_path"] == "engines/m.engine"


def test_only_paths_are_made_relative(tmp_path, monkeypatch):
    (here := tmp_path / "my work/run").mkdir(parents=True)
    (here / "a b.onnx").touch()
    monkeypatch.chdir(here)
    texts = {
        f"{here}/a b.onnx: bad. See '{here.parent}/gone.toml'.": "a b.onnx: bad. See '../gone.toml'.",
        f"--engine-dir={here}, or {tmp_path}.": "--engine-dir=., or ../...",
        "'/usr/Conv_output_0' is wrong, at 1 / 2 of /head/lib": "'/usr/Conv_output_0' is wrong, at 1 / 2 of /head/lib",
    }
    assert with_relative_paths(list(texts)) == list(texts.values())
