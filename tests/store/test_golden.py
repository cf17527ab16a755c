"""Keeping goldens whole and in their folder: through kills, a full disk and other runs."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck.core import DTYPES, RecordError, tensors
from trtcheck.session.session import Session
from trtcheck.store import goldens, storage
from trtcheck.store.folder import Folder


@pytest.mark.parametrize("name", ["../up", "/etc/passwd", "..", "a\\b", "con", "x" * 300, "", "-rf"])
def test_no_name_leaves_the_folder(golden, name):
    folder = goldens.folder_of(golden, name)
    assert folder.parent == golden and len(folder.name) < 80 and folder.name[0] not in ".-"
    assert folder != goldens.folder_of(golden, name + "/")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_stored_exactly(tmp_path, dtype):
    array = (np.arange(24).reshape(2, 3, 4) % 5).astype(DTYPES[dtype].numpy)
    originals = {"strided": array.transpose(2, 0, 1), "scalar": array[1, 1, 1, ...], "empty": array[:0]}
    for name, value in tensors.decode(tensors.encode(originals), tmp_path).items():
        assert (value.dtype, value.shape, value.tobytes()) == (
            array.dtype,
            originals[name].shape,
            originals[name].tobytes(),
        )


@pytest.fixture(scope="module")
def second_recording():
    return []


@pytest.fixture
def two_recordings(recorded, second_recording, plan, check, golden, tmp_path):
    """The old golden in its place, and a new one beside it, which is recorded once and then copied."""
    plan("m", models.dense(seed=3), models.ROWS, models.MORE_ROWS)
    if not second_recording:
        old = shutil.copytree(golden, tmp_path / "old")
        check("golden", update_golden=True)
        second_recording.append(golden.rename(tmp_path / "second"))
        shutil.copytree(old, golden)
    new = shutil.copytree(second_recording[0], tmp_path / "new")
    return goldens.read(golden, "m"), goldens.read(new, "m")


KILLED_AT = """
import os, sys
from pathlib import Path
from trtcheck.store import goldens as golden
manifest, files = golden.read(Path("new"), "m")
steps = [0]
def kill(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "fcntl.flock"):
        steps[0] -= 1
        if steps[0] < 0:
            os.kill(os.getpid(), 9)
data = golden.FORMAT.encode(manifest)
for step in range(1000):
    if not os.fork():
        steps[0] = step
        sys.addaudithook(kill)
        golden.write(Path(f"golden-{step}"), "m", data, files)
        os._exit(0)
    if os.wait()[1] == 0:
        break
print(step)
"""


def test_a_kill_at_any_step_leaves_the_old_or_the_new_golden_whole(two_recordings, golden, tmp_path):
    for step in range(60):
        shutil.copytree(golden, tmp_path / f"golden-{step}")
    last = int(subprocess.check_output([sys.executable, "-c", KILLED_AT], cwd=tmp_path))
    found = [two_recordings.index(goldens.read(tmp_path / f"golden-{step}", "m")) for step in range(last + 1)]
    assert 15 < last < 60 and found == sorted(found) and found[0] == 0 and found[-2:] == [1, 1]


@pytest.mark.parametrize("room", range(5))
def test_a_full_disk_keeps_the_old_golden(two_recordings, golden, monkeypatch, room):
    old, (manifest, files) = two_recordings
    writes = iter(range(99))

    def fsync(descriptor):
        if next(writes) == room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(RecordError, match="No space left on device"):
        goldens.write(golden, "m", goldens.FORMAT.encode(manifest), files)
    assert goldens.read(golden, "m") == old and not list(golden.rglob(f"*{storage.PARTIAL}"))


def test_recorders_and_readers_at_once_never_mix_two_goldens(two_recordings, golden):
    def turn(number):
        manifest, files = two_recordings[number % 2]
        goldens.write(golden, "m", goldens.FORMAT.encode(manifest), files)
        return goldens.read(golden, "m")

    with ThreadPoolExecutor(4) as threads:
        assert all(found in two_recordings for found in threads.map(turn, range(24)))


def test_recorders_that_share_only_the_golden_folder_wait_for_each_other(two_recordings, golden, tmp_path, monkeypatch):
    """As in two containers, each with its own temporary folder and its own path to the volume."""
    old, (manifest, files) = two_recordings
    monkeypatch.setattr("trtcheck.store.folder._LOCK_PATIENCE", 0.1)
    with Folder(golden).locked():
        (tmp_path / "tmp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
        mounted = golden.rename(tmp_path / "mounted")
        with pytest.raises(RecordError, match="another run has been writing"):
            goldens.write(mounted, "m", goldens.FORMAT.encode(manifest), files)
        assert goldens.read(mounted, "m") == old
    assert not list((tmp_path / "tmp").iterdir())


def test_the_lock_stays_out_of_git_and_checking_writes_nothing(recorded, check, golden):
    subprocess.run(["git", "init", "-q"], cwd=golden, check=True)
    seen = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=golden, text=True)
    assert {line.partition("/")[0] for line in seen.splitlines()} == {"m"}
    shutil.rmtree(golden / ".lock")
    before = snapshot(golden)
    assert check("golden").outcome == "passed" and snapshot(golden) == before


def test_a_reader_that_a_recorder_overtakes_gets_the_new_golden(two_recordings, golden, monkeypatch):
    manifest, files = new = two_recordings[1]

    def overtaken(blob, folder):
        monkeypatch.undo()
        goldens.write(golden, "m", goldens.FORMAT.encode(manifest), files)
        return blob.read(folder)

    monkeypatch.setattr(storage.Blob, "read", overtaken)
    assert goldens.read(golden, "m") == new


def test_a_check_keeps_to_the_golden_that_it_began_with(two_recordings, plan, check, golden, monkeypatch):
    manifest, files = two_recordings[1]
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS)

    def overtaken(run, *args, **kwargs):
        monkeypatch.undo()
        goldens.write(golden, "m", goldens.FORMAT.encode(manifest), files)
        return run.replay_stored(*args, **kwargs)

    monkeypatch.setattr(Session, "replay_stored", overtaken)
    assert check("golden").outcome == "passed"
    assert check("golden").outcome == "failed"


def test_recording_reads_the_old_golden_once(recorded, check, golden, monkeypatch):
    monkeypatch.setattr(goldens, "read", read := Mock(wraps=goldens.read))
    assert check("golden", update_golden=True).outcome == "passed"
    assert read.call_count == 1 and snapshot(golden) == recorded
