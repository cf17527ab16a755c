"""Faults in an engine never end the run, and the run's end leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import models
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.session.worker import Crash, Worker
from trtcheck.store.reports import read_report

CUDA_FAULT = """
from cuda.bindings import driver
driver.STATE.fault = driver.CUresult.CUDA_ERROR_ILLEGAL_MEMORY_ACCESS"""
LOGGED = "context._engine._logger.log(1, 'last words'); "
FAULTS = {
    "segfault": ({"fault": f"if len(x) > 2: {LOGGED}ctypes.string_at(0)"}, ["crashed", "SIGSEGV", "running the engine", "[3,8]", "TensorRT: last words"]),
    "abort": ({"fault": "os.abort()"}, ["crashed", "SIGABRT", "[1,8]"]),
    "exit": ({"fault": "os._exit(0)"}, ["crashed", "exited with code 0"]),
    "illegal": ({"fault": CUDA_FAULT}, ["caused a CUDA error", "illegal memory access"]),
    "gpu_full": ({"fault": "refusal = 'Cuda Runtime (out of memory)'"}, ["ran out of memory", "TensorRT: IExecutionContext: Cuda Runtime"]),
    "host_full": ({"fault": "os.kill(os.getpid(), 9)"}, ["SIGKILL", "out of memory"]),
    "hang": ({"fault": "ctypes.PyDLL(None).sleep(600)"}, ["hung", "no answer in 1 s", "--trt-timeout"]),
    "free_crash": ({"fault": "state['k'] = state.get('k') or type('K', (), {'__del__': lambda self, abort=os.abort: abort()})()"}, ["cannot be freed", "SIGABRT", "freeing the engine"]),
    "load_crash": ({"on_load": "ctypes.string_at(0)"}, ["cannot be loaded", "SIGSEGV", "while loading the engine"]),
}  # fmt: skip


# Each replay of a crash costs a new worker, and only the first fault has anything to shrink.
FEW_REPLAYS = """
from trtcheck.checks import suite
from trtcheck.failures import shrink
shrink._REPEATS = 1
suite.shrunk = lambda session, failure: shrink.shrunk(session, failure) if session.target.name == "segfault" else shrink.Failure(failure.calls)
"""


@pytest.mark.longest
def test_each_fault_gets_its_own_message_and_the_next_engine_passes(plan, run_pytest, tmp_path):
    for name, (header, _) in FAULTS.items():
        plan(name, models.dense(), models.ROWS, **header)
        plan(f"{name}_next", models.dense(), models.ROWS)
    # The calls that find out a precision would cost each engine one more worker. One is left to show that.
    told = "".join(f"{name}.precision = 'tf32'\n" for name in FAULTS if name != "abort")
    (tmp_path / "engines/trtcheck.toml").write_text(f"[engines]\n{told}")
    (tmp_path / "conftest.py").write_text(FEW_REPLAYS)
    done = run_pytest("-k", "accuracy", "--trt-timeout=1", "--trt-examples=0")
    assert done.code == 1
    for name, (_, words) in FAULTS.items():
        message = done.failures()[f"accuracy[{name}-p0]"]
        assert [word for word in words if word not in message] == [], message
        assert done.outcomes()[f"accuracy[{name}_next-p0]"] == "passed"


def test_loading_may_take_ten_times_a_call_and_the_next_engine_passes(plan, check, worker, monkeypatch):
    plan("hung", models.dense(), models.ROWS, on_load="time.sleep(600)")
    plan("next", models.dense(), models.ROWS)
    worker.release(Path())
    with monkeypatch.context() as patch, pytest.raises(Crash, match="no answer in 1 s while loading the engine"):
        patch.setattr(worker, "timeout", 0.1)
        check("accuracy", "hung")
    assert check("accuracy", "next", examples=0).outcome == "passed"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_run_leaves_no_worker_and_writes_what_it_has(plan, tmp_path, ending):
    plan("a", models.dense(), models.ROWS)
    plan(
        "b",
        models.dense(),
        models.ROWS,
        fault="os.mkdir(f'pid-{os.getpid()}'); ctypes.PyDLL(None).sleep(600)",
    )
    words = ["--engine-dir=engines", "-kaccuracy", "--trt-report=report", "--trt-examples=2"]
    # A shell leaves SIGINT ignored in what it starts in the background.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([sys.executable, "-m", "pytest", *words], cwd=tmp_path, preexec_fn=restore) as process:
        wait_for(lambda: list(tmp_path.glob("pid-*")))
        os.kill(process.pid, ending)
    pid = next(tmp_path.glob("pid-*")).name.removeprefix("pid-")
    wait_for(lambda: not is_running(pid))
    if ending != signal.SIGKILL:
        report = read_report(tmp_path / "report")
        assert report.interrupted and [(result.engine, result.outcome) for result in report.results] == [
            ("a", "passed")
        ]


def test_a_worker_that_leaks_is_replaced_between_engines(plan, engines):
    for number in range(8):
        plan(
            f"m{number}",
            models.doubler(),
            models.ROWS,
            on_load="os.leak = (getattr(os, 'leak', None), b'x' * (20 << 20))",
        )
    with Worker() as worker:
        pids = [Session(target, worker) and worker._process.popen.pid for target in discover([engines])]
    assert len(set(pids)) == 2 and len(set(pids[:4])) == 1
