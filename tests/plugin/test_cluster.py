"""pytest-xdist: several GPUs, and several hosts."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.goldens import snapshot
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.cli.demo import models as demo
from trtcheck.plugin.cluster import Node


def verdicts(run):
    return [
        (result.subject, result.check, result.outcome, result.counts, result.trials, result.worst)
        for result in run.report.results
    ]


@pytest.fixture
def fleet(plan):
    # The session's worker, which a serial run borrows, is in another folder and leaves no mark.
    mark = "open(f'ran-{}-' + os.environ.get('CUDA_VISIBLE_DEVICES', ''), 'w').close()"
    where = f"milliseconds = 9\nif os.path.isdir('engines'): {mark}\n"
    plan("dense", models.dense(), models.ROWS, models.MORE_ROWS, fault=where.format("dense"))
    plan("text", demo.encoder(), models.TOKENS, fault=where.format("text"))
    plan("wrong", models.dense(), models.ROWS, fault=where.format("wrong") + "if len(x) > 5: y += 1")


def test_workers_share_out_the_visible_gpus_and_give_the_serial_verdicts(fleet, run_pytest, run_inline, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    parallel = run_pytest("-n", "2", CUDA_VISIBLE_DEVICES="3,5", TMPDIR=str(temporary))
    assert not list(temporary.glob("trtcheck*"))
    places = [path.name.split("-")[1:] for path in tmp_path.glob("ran-*")]
    assert sorted(name for name, _ in places) == ["dense", "text", "wrong"]
    assert {gpu for _, gpu in places} == {"3", "5"}
    shutil.rmtree(tmp_path / ".trtcheck")
    serial = run_inline()
    assert verdicts(parallel) == verdicts(serial) and parallel.failures() == serial.failures()


@contextlib.contextmanager
def socket_worker(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield f"--tx=socket={address}//chdir={folder}"
        finally:
            server.kill()


def test_two_hosts_with_no_shared_folder_give_the_serial_runs_goldens_and_report(
    fleet, run_pytest, run_inline, engines, tmp_path, tmp_path_factory
):
    serial = run_inline("--trt-update-golden", "--trt-update-timings")
    goldens = {path: data for path, data in snapshot(tmp_path / "golden").items() if "timings" not in path.name}
    for folder in ("golden", "report", ".trtcheck"):
        shutil.rmtree(tmp_path / folder)
    hosts = [tmp_path_factory.mktemp("host") for _ in range(2)]
    for host in hosts:
        shutil.copytree(engines, host / "engines")
    shutil.rmtree(engines)

    def spread(*words):
        with socket_worker(hosts[0]) as first, socket_worker(hosts[1]) as second:
            return run_pytest("--dist=load", first, second, *words)

    remote = spread("--trt-update-golden", "--trt-update-timings")
    assert verdicts(remote) == verdicts(serial) and remote.failures() == serial.failures()
    assert goldens.items() <= snapshot(tmp_path / "golden").items()
    assert (tmp_path / "report/failures/wrong-p0-accuracy/bundle.json").exists()
    assert all(
        list(host.glob("ran-*")) and not (host / "golden").exists() and not (host / "report").exists() for host in hosts
    )
    checked = spread("--trt-strict", "-k", "(golden or timing) and not wrong")
    assert checked.code == 0 and set(checked.outcomes().values()) == {"passed"}


def test_timing_has_its_gpu_to_itself(tmp_path):
    inside, overlaps = set(), []

    def work(name):
        node = Node(Options(), tmp_path / f"{name}.lock")
        for turn in range(6):
            with node.gpu_turn(alone=(alone := turn % 3 == 2)):
                inside.add((name, alone))
                time.sleep(0.03)
                overlaps.append(frozenset(inside))
                inside.remove((name, alone))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, "abc"))
    assert all(len(seen) == 1 for seen in overlaps if any(alone for _, alone in seen))
    assert any(len(seen) > 1 for seen in overlaps)


def test_a_time_budget_is_shared_among_the_engines(plan, run_inline):
    for name in "abc":
        plan(name, models.dense(), models.ROWS)
    done = run_inline("-k", "accuracy", "--trt-time-budget=0.001")
    assert done.code == 0 and [result.counts for result in done.report.results] == [{"ok": 3}] * 3
    assert "the time budget is spent" in done.text


def test_a_search_gets_its_share_of_a_budget_that_is_not_yet_spent(plan, run_inline, monkeypatch):
    for name in "ab":
        plan(name, models.doubler(), models.ROWS)
    shares, run = [], Suite.run

    def noting(suite, check, profile, deadline, **options):
        shares.append(deadline and round(deadline - time.monotonic(), -3))
        return run(suite, check, profile, deadline=deadline and 0.001, **options)

    monkeypatch.setattr(Suite, "run", noting)
    assert run_inline("-k", "signature or accuracy", "--trt-time-budget=8000").code == 0
    assert shares == [None, 4000, None, 8000]


def test_each_engine_is_loaded_once_to_collect_it_and_once_to_check_it(plan, run_pytest, tmp_path):
    for name in "abc":
        plan(name, models.dense(), models.ROWS, on_load=f"open({str(tmp_path / 'loads')!r}, 'a').write({name!r})")
    plan("broken", models.dense(), models.ROWS, version="9")
    done = run_pytest("-n", "3", "-k", "signature")
    assert sorted((tmp_path / "loads").read_text()) == list("aabbcc")
    assert list(done.failures()) == ["signature[broken-p0]"] and "another version" in done.text
