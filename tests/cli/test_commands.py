"""demo, doctor, inspect, init and bench. `build` needs a builder, so most of it is in runtimes/test_bindings.py."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck.cli import COMMANDS
from trtcheck.cli import demo as demo_folder
from trtcheck.cli.demo import models as demo

GOLDEN = Path(__file__).parents[2] / "golden"


def test_the_demos_goldens_hold(run_pytest, tmp_path):
    demo_folder.write(tmp_path / "engines", as_plans=False, broken=False)
    done = run_pytest("--trt-strict", f"--trt-golden-dir={GOLDEN}")
    assert done.code == 0, done.text
    assert [outcome for test, outcome in done.outcomes().items() if "golden" in test] == ["passed"] * 4
    assert sum(map(len, snapshot(GOLDEN).values())) < 1_000_000


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_refuses_nonsense(cli, name):
    assert cli(name, "--help").code == 0
    assert cli(name, "--nonsense").code == 4


def test_doctor(cli):
    done = cli("doctor")
    assert done.code == 0 and "Double GPU" in done.text and re.search(r"reference +ONNX Runtime", done.text)


def test_inspect(plan, cli, engines):
    plan("text", demo.encoder(), models.TOKENS)
    (engines / "torn.engine").write_bytes(b"torn")
    done = cli("inspect", engines)
    assert done.code == 1 and "not a plan" in done.text
    for words in (
        "input      input_ids int64[?,?]",
        "input_ids [1,1] / [2,16] / [4,70]",
        "input_ids: 0 to 99",
    ):
        assert words in done.text
    assert cli("inspect", engines / "text.engine").code == cli("inspect", engines / "text.onnx").code == 0


def test_init_writes_what_was_inferred_and_never_overwrites(plan, cli, check, engines):
    plan("texte é", demo.encoder(), models.TOKENS)
    before = check("accuracy")
    assert cli("init", engines).code == 0
    text = (engines / "trtcheck.toml").read_text(encoding="utf-8")
    assert "# inputs.input_ids = {range = [0, 99]}" in text and '# inputs.attention_mask = {true_is = "keep"}' in text
    again = cli("init", engines)
    assert again.code == 4 and (engines / "trtcheck.toml").read_text(encoding="utf-8") == text
    (engines / "trtcheck.toml").write_text(re.sub(r"(?m)^# ", "", text), encoding="utf-8")
    after = check("accuracy")
    assert (after.outcome, after.trials, after.precision) == ("passed", before.trials, "tf32 (configured)")


@pytest.mark.parametrize("out", ["engines", "engines/new", ".", "full"])
def test_build_refuses_a_destination_that_holds_other_files(plan, cli, tmp_path, out):
    plan("m", models.dense(), models.ROWS)
    shutil.copytree(tmp_path / "engines", tmp_path / "full")
    before = snapshot(tmp_path)
    assert cli("build", "engines", "--out", out).code == 4
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("is_there", [True, False])
def test_build_hands_its_golden_folder_on_to_the_next_command(engines, configure, cli, tmp_path, is_there):
    onnx.save(models.dense(), engines / "m.onnx")
    configure("engine = 'm.onnx'")
    (tmp_path / ("my goldens" if is_there else "other")).mkdir()
    done = cli("build", "engines", "--out", "new", "--golden-dir", "my goldens")
    assert done.code == 0 and ("there is no folder my goldens" in done.text) != is_there
    assert shlex.split(done.text.rpartition("Next:")[2]) == [
        "pytest",
        "--engine-dir=new",
        "--trt-golden-dir=my goldens",
        "--trt-strict",
    ]


def test_build_names_an_engine_that_has_a_golden_and_no_plan(recorded, engines, configure, cli):
    (engines / "m.engine").unlink()
    configure("engine = 'm.onnx'", "other")
    assert "Not built: m, which has a golden but no plan in engines" in cli("build", "engines", "--out", "new").text


def test_bench(plan, cli, tmp_path):
    path = plan("m", models.doubler(), models.ROWS, models.MORE_ROWS, fault="milliseconds = 5 * (1 + len(x) / 100)")
    done = cli(
        "bench",
        path,
        "--shape",
        "x=20x8",
        "--iterations",
        7,
        "--warm-up",
        10,
        "--no-cuda-graph",
        "--json",
        "b.json",
    )
    assert done.code == 0 and "p1 given" in done.text
    (entry,) = json.loads((tmp_path / "b.json").read_text())["measurements"]
    assert entry["samples"] == [6.0] * 7 and entry["mean"] == entry["min"] == entry["max"] == 6
    assert entry["tensors"]["y"] == {"shape": [20, 8], "dtype": "float32"}
    wrong = cli("bench", path, "--shape", "x=99x8")
    assert wrong.code == 4 and "No profile takes these inputs" in wrong.text


def test_a_reader_that_leaves_early_gets_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "trtcheck", "doctor"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
