"""No command loses or changes a file of the user's, wherever links, `..` and reruns lead it."""

import json
import os
import random
import select
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import models
from tests.goldens import snapshot
from tests.plans import double_plan
from trtcheck.config.discover import discover
from trtcheck.core import RecordError
from trtcheck.report.written import clear
from trtcheck.store import bundles
from trtcheck.store.folder import Folder, ListedFolder

PROFILES = "profiles = [{ x = { min = [1, 8], max = [4, 8] } }]"


def everything(root):
    """Each file's bytes and each link's target. No link is followed."""
    found = {}
    for folder, children, names in os.walk(root):
        for path in (os.path.join(folder, name) for name in (*children, *names)):  # noqa: PTH118
            if os.path.islink(path):  # noqa: PTH114
                found[path] = os.readlink(path)  # noqa: PTH115
            elif os.path.isfile(path):  # noqa: PTH113
                with open(path, "rb") as file:  # noqa: PTH123
                    found[path] = file.read()
    return found


def lay_out(root, rng):
    """An engine folder whose files each lie in it, beside it, or behind a link."""
    engines, outside = root / "engines", root / "outside"
    engines.mkdir(exist_ok=True)
    outside.mkdir()
    (engines / "linked").symlink_to(outside)

    def put(name, data):
        way = rng.choice(["inside", "beside", "file link", "folder link", "round about"])
        (engines if way in ("inside", "round about") else outside).joinpath(name).write_bytes(data)
        if way == "file link":
            (engines / name).symlink_to(outside / name)
        return {"beside": "../outside/", "folder link": "linked/", "round about": "../engines/"}.get(way, "") + name

    np.save(root / "rows.npy", np.ones((2, 8), "f4"))
    table = {
        "engine": put("m.engine", double_plan(models.dense(), [models.ROWS], fault="y *= 2")),
        "onnx": put("m.onnx", models.dense().SerializeToString()),
        "samples": put("a.npy", (root / "rows.npy").read_bytes()),
        "adjust": put("cases.py", b"def same(inputs, rng): pass") + ":same",
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    if rng.random() < 0.5:
        script = put("make.py", b"import sys; open(sys.argv[1], 'w').write('plan')")
        lines.append(f"build.command = {json.dumps([sys.executable, script, '{engine}'])}")
    (engines / "trtcheck.toml").write_text("\n".join(["[engines.m]", *lines]))


@pytest.mark.parametrize("seed", range(8))
def test_no_command_changes_a_file_of_the_users(cli, check, tmp_path, seed):
    rng = random.Random(seed)
    lay_out(tmp_path, rng)
    users, (target,) = everything(tmp_path), [t for t in discover([tmp_path / "engines"]) if t.name == "m"]
    bundle = tmp_path / check("accuracy", "m", examples=0).bundle
    assert cli("build", "engines", "--out", "new").code < 4
    report = os.path.join(os.path.dirname(__file__), "../frozen/v5")  # noqa: PTH118, PTH120
    for _ in range(8):
        # The user takes over something that trtcheck wrote: by an edit, or by a link to a file or a folder.
        ours = [path for top in ("new", "failures") for path in sorted((tmp_path / top).glob("**/[!.]*"))]
        ours = [path for path in ours if path.resolve() == path and str(path) not in users]
        taken = rng.choice(ours)
        if taken.is_file() and taken.is_relative_to(tmp_path / "new") and taken.suffix != ".toml":
            taken.write_bytes(mine := f"mine {rng.random()}".encode())
            users[str(taken)] = mine
        elif taken != bundle and not any(path.startswith(str(taken)) for path in users):
            theirs = tmp_path / "outside" if taken.is_dir() else target.onnx.resolve()
            taken.rename(tmp_path / f".moved-{rng.random()}")
            taken.symlink_to(theirs)
            users[str(taken)] = str(theirs)

        file = rng.choice(sorted(users))
        folder = rng.choice(["new", "new", "outside", "engines/linked", "new/../engines", ".", file])
        for words in rng.sample(
            [
                ["build", "engines", "--out", folder],
                ["build", "engines", "--out", "new"],
                ["bench", "--json", file, target.engine],
                ["diff", report, report, "--html", file],
                ["init", "engines"],
                ["demo", "--out", folder],
                ["locate", bundle, "--out", folder],
                ["replay", bundle, "--pin", folder],
            ],
            3,
        ):
            cli(*words)
        for attempt in (lambda: clear(tmp_path / folder), lambda: check("accuracy", "m", examples=0)):  # noqa: B023
            try:  # noqa: SIM105
                attempt()
            except RecordError:
                pass
        now = everything(tmp_path)
        assert {path: now.get(path) for path in users} == users


@pytest.mark.parametrize("name", ["../theirs.txt", "out/theirs.txt", "link.txt", "out/new.txt", "inner.txt"])
def test_a_folder_is_never_left_and_no_link_is_replaced(tmp_path, name):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "theirs.txt").write_text("theirs")
    (root / "own.txt").write_text("own")
    for link, target in {"out": tmp_path, "link.txt": tmp_path / "theirs.txt", "inner.txt": "own.txt"}.items():
        (root / link).symlink_to(target)
    before, folder = everything(tmp_path), Folder(root, lambda path: True)
    for change in (lambda: folder.write({"first.txt": b"1", name: b"2"}), lambda: folder.remove(name)):
        with pytest.raises(RecordError, match="left as it is"):
            change()
    assert everything(tmp_path) == before


def test_a_list_clears_all_of_its_files_or_none(tmp_path):
    ListedFolder(tmp_path).write({"a": b"1", "deep/b\n": b"2"})
    (tmp_path / "mine").write_text("3")
    (tmp_path / "a").write_text("edited")
    with pytest.raises(RecordError, match="has been changed"):
        ListedFolder(tmp_path).clear()
    assert (tmp_path / "deep/b\n").exists()
    (tmp_path / "a").unlink()
    ListedFolder(tmp_path).clear()
    assert list(map(str, snapshot(tmp_path))) == ["mine"]


def test_a_summary_that_someone_has_quoted_or_added_to_is_theirs(plan, run_inline, tmp_path):
    plan("m", models.dense(), models.ROWS)
    assert run_inline("-k", "signature").code == 0
    path = tmp_path / "report/summary.md"
    ours = path.read_text()
    for text in (f"# Notes\n\n{ours}", f"{ours}\nMy remark.", f"{ours.splitlines()[0]}\nis what it said."):
        path.write_text(text)
        with pytest.raises(RecordError, match=r"summary\.md is not trtcheck's"):
            clear(path.parent)
        assert path.read_text() == text
    path.write_text(ours)
    clear(path.parent)
    assert not path.exists()


def test_an_output_file_replaces_only_its_own_kind(plan, cli, tmp_path):
    engine = plan("m", models.dense(), models.ROWS, fault="milliseconds = 9")
    words = ("bench", engine, "--shape", "x=1x8", "--iterations", 1, "--warm-up", 1, "--json")
    assert cli(*words, "b.json").code == cli(*words, "b.json").code == 0
    (tmp_path / "mine.json").write_text(text := f'{{"runs": [{(tmp_path / "b.json").read_text()}]}}')
    done = cli(*words, "mine.json")
    assert done.code == 4 and "median" not in done.text and (tmp_path / "mine.json").read_text() == text


def test_a_rewritten_bundle_keeps_no_file_of_the_old_one(failing):
    folder = failing(fault="y *= 2")
    (folder / "notes.txt").write_text("mine")
    (folder / bundles.NOT_COMPARED).write_bytes(b"of an earlier failure")
    assert failing(fault="y *= 3") == folder
    assert (folder / "notes.txt").exists() and not (folder / bundles.NOT_COMPARED).exists()


def test_a_script_that_someone_has_edited_stays(failing):
    script = failing(fault="y *= 2") / "repro.py"
    script.write_text(mine := f"{script.read_text()}\nprint('mine')")
    with pytest.raises(RecordError, match=r"repro\.py is not trtcheck's, or has been changed"):
        failing(fault="y *= 3")
    assert script.read_text() == mine and bundles.read(script.parent)


def test_a_rewritten_bundle_keeps_no_piece_of_the_old_failure(candidate, cli):
    folder = candidate(models.dense(1), models.dense())
    assert cli("locate", folder).code == 0 and snapshot(folder / "located")
    assert not snapshot(candidate(models.dense(2), models.dense()) / "located")


def test_a_pin_in_a_rebuilt_folder_is_about_the_rebuilt_engine(failing, cli, tmp_path):
    assert cli("replay", failing(fault="y *= 2"), "--pin").code == cli("build", "engines", "--out", "new").code == 0
    assert [cli("replay", *(tmp_path / home).glob("pinned/*")).code for home in ("engines", "new")] == [1, 0]


def test_a_rebuilt_plan_is_not_replaced_by_the_old_one_that_another_engine_names(plan, engines, configure, cli):
    old = plan("a", models.dense(), models.ROWS, fault="milliseconds = 9")
    plan("b", models.dense(), models.ROWS)
    configure("reference = 'a.engine'", "b")
    assert cli("build", "engines", "--out", "new").code == 0
    rebuilt = discover([engines.with_name("new")])
    assert rebuilt[1].reference == rebuilt[0].engine and rebuilt[0].engine.read_bytes() != old.read_bytes()


def test_a_second_build_leaves_nothing_of_the_first(plan, cli, failing, tmp_path):
    assert cli("replay", failing(fault="y *= 2"), "--pin").code == 0
    for path in (tmp_path / "engines/pinned").glob("*/*"):
        path.chmod(0o444)
    gone = plan("gone", models.dense(), models.ROWS)
    assert cli("build", "engines", "--out", "new").code == 0
    gone.unlink()
    assert cli("build", "engines", "--out", "new").code == cli("build", "engines", "--out", "fresh").code == 0
    assert snapshot(tmp_path / "new").keys() == snapshot(tmp_path / "fresh").keys()
    assert all(path.stat().st_mode & 0o200 for path in (tmp_path / "new/pinned").glob("*/*"))


def test_a_build_does_not_clear_a_file_that_it_needs(plan, configure, cli, tmp_path):
    plan("m", models.dense(), models.ROWS)
    assert cli("build", "engines", "--out", "new").code == 0
    configure("onnx = '../new/m.onnx'")
    done = cli("build", "engines", "--out", "new")
    assert done.code == 4 and "new/m.onnx overlap" in done.text and (tmp_path / "new/m.onnx").exists()


def test_a_build_brings_what_the_code_imports_and_reads(plan, engines, configure, cli, run_inline, tmp_path):
    plan("m", models.doubler(), models.ROWS)
    (engines / "lib").mkdir()
    (engines / "lib/gain.txt").write_text("2")
    (engines / "lib/gain.py").write_text("import pathlib\nGAIN = int(pathlib.Path(__file__, '../gain.txt').resolve().read_text())")  # fmt: skip
    (engines / "truth.py").write_text("from lib.gain import GAIN\ndef run(inputs): return GAIN * inputs['x']")
    (engines / "test_mine.py").write_text("def test_mine(): pass")
    configure("reference = 'truth.py:run'")
    assert cli("build", "engines", "--out", "new").code == 0
    engines.rename(tmp_path / ".gone")
    assert run_inline("-k", "accuracy", folder="new").code == 0 and not (tmp_path / "new/test_mine.py").exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_all_that_a_build_command_starts_ends_with_trtcheck(engines, configure, tmp_path, ending):
    onnx.save(models.dense(), engines / "m.onnx")
    os.mkfifo(engines / "alive")
    words = ["sh", "-c", "sleep 600 > alive & wait", "{engine}"]
    configure(f"engine = 'm.engine'\nprecision = 'tf32'\n{PROFILES}\nbuild.command = {json.dumps(words)}")
    with (
        subprocess.Popen([sys.executable, "-m", "trtcheck", "build", "engines", "--out", "new"], cwd=tmp_path) as build,
        (engines / "alive").open() as alive,
    ):
        build.send_signal(ending)
        assert select.select([alive], [], [], 60)[0] and alive.read() == ""
