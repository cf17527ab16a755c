import contextlib
import functools
import importlib
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest

from tests import models
from tests.goldens import NOISE, snapshot
from tests.plans import double_plan, real_plan
from trtcheck import Engine, Reference
from trtcheck.checks import registry
from trtcheck.checks.added import Added
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.cli import main
from trtcheck.config.discover import discover
from trtcheck.runtimes.device import open_gpu
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store.reports import read_report
from trtcheck.store.writes import Folders, perform


@pytest.fixture
def engines(tmp_path):
    folder = tmp_path / "engines"
    folder.mkdir()
    return folder


@pytest.fixture
def plan(engines, pytestconfig):
    """Writes NAME.engine and, unless `reference` is None, NAME.onnx. The plan is real under --gpu."""

    def write(name, model, *profiles, reference=True, **options):
        path = engines / f"{name}.engine"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((real_plan if pytestconfig.getoption("gpu") else double_plan)(model, profiles, **options))
        if reference is not None:
            onnx.save(model if reference is True else reference, path.with_suffix(".onnx"))
        return path

    return write


@pytest.fixture(scope="session")
def worker():
    with Worker() as worker:
        worker.show_progress(lambda text: None)  # Its lines would fall into whichever test runs every 15 seconds.
        yield worker


@pytest.fixture
def check(engines, worker, tmp_path):
    """Runs one check on the only engine in the folder, or the named one, and stores what it asks to."""

    def run(name, engine=None, profile=0, deadline=None, extra=(), **options):
        (target,) = [target for target in discover([engines]) if engine in (None, target.name)]
        folders, checks = (
            Folders(tmp_path / "golden", tmp_path / ".trtcheck/examples", tmp_path / "failures"),
            registry(),
        )
        checks |= {added.name: Added(added.name, added) for added in extra}
        worker.release(target.engine)  # The files may have changed under the engine that it holds.
        options.setdefault("examples", 0 if name == "golden" else 10)  # `golden` has only its gates to spend them on.
        suite = Suite(Session(target, worker), Options(**options, folders=folders, checks=checks))
        done = suite.run(checks[name], profile, deadline=deadline)
        for write in done.writes:
            perform(write, folders)
        return done.result

    return run


@pytest.fixture
def configure(engines):
    def write(text, engine="m"):
        (engines / "trtcheck.toml").write_text(f"[engines.{engine}]\n{text}\n", encoding="utf-8")

    return write


class Run(SimpleNamespace):
    def outcomes(self):
        return {f"{result.check}[{result.subject}]": result.outcome for result in self.report.results}

    def failures(self):
        return {
            f"{result.check}[{result.subject}]": result.message
            for result in self.report.results
            if result.outcome == "failed"
        }


@pytest.fixture
def run_pytest(tmp_path):
    """The real command, in the folder that holds engines/."""

    def run(*words, folder="engines", **environment):
        (tmp_path / "pytest.ini").touch()
        report = tmp_path / "report" / "report.json"
        ours = [f"--engine-dir={folder}", "--trt-examples=4", "--trt-seed=1", "--trt-report=report"] if folder else []
        command = [sys.executable, "-m", "pytest", *ours, *words]
        done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **environment}, capture_output=True, text=True)
        text = done.stdout + done.stderr
        assert "Traceback" not in text and "INTERNALERROR" not in text, text
        return Run(code=done.returncode, text=text, report=read_report(report) if report.exists() else None)

    return run


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch, worker):
    """A command, in this process. It borrows the session's worker: starting one takes seconds, and test_docs.py does."""
    monkeypatch.chdir(tmp_path)

    def borrowed(timeout=None):
        worker.release(tmp_path)
        return contextlib.nullcontext(worker)

    for name in ("accept", "bench", "build", "init", "inspect", "layers", "locate", "replay"):
        monkeypatch.setattr(f"trtcheck.cli.{name}.Worker", borrowed)

    def run(*words):
        capfd.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as ending:
            code = ending.code
        return SimpleNamespace(code=code, text="".join(capfd.readouterr()))

    return run


@pytest.fixture
def golden(tmp_path):
    return tmp_path / "golden"


@pytest.fixture(scope="session")
def first_recording():
    return {}


@pytest.fixture
def recorded(plan, check, golden, first_recording):
    """An engine with its golden, which is recorded once and then copied."""
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=NOISE.format(1e-4))
    if not first_recording:
        assert check("golden", update_golden=True).outcome == "passed"
        first_recording.update(snapshot(golden))
    for path, data in first_recording.items():
        (golden / path).parent.mkdir(parents=True, exist_ok=True)
        (golden / path).write_bytes(data)
    return snapshot(golden)


@pytest.fixture
def failing(plan, check, tmp_path):
    def make(name="accuracy", fault=models.HISTORY, model=None, profile=models.ROWS, **options):
        plan("m", model or models.dense(), profile, fault=fault, **options)
        return tmp_path / check(name).bundle

    return make


@pytest.fixture
def candidates(engines, configure, check):
    """The result of `accuracy` for one ONNX model against another."""

    def run(source, reference, settings="", **options):
        onnx.save(source, engines / "source.onnx")
        onnx.save(reference, engines / "m.onnx")
        configure(f"engine = 'source.onnx'\nonnx = 'm.onnx'\n{settings}")
        return check("accuracy", **options)

    return run


@pytest.fixture
def candidate(candidates, tmp_path):
    return lambda *arguments: tmp_path / candidates(*arguments).bundle


@pytest.fixture
def reference(tmp_path):
    def load(model, precision=None):
        onnx.save(model, tmp_path / "m.onnx")
        return Reference(tmp_path / "m.onnx", precision=precision)

    return load


@pytest.fixture
def modelopt(pytestconfig, tmp_path_factory):
    """For a test with the marker `modelopt`: the Python that has it, which must not take the double for TensorRT."""
    script = tmp_path_factory.mktemp("modelopt") / "python"
    script.write_text(f'#!/bin/sh\nunset PYTHONPATH\nexec {shlex.quote(pytestconfig.getoption("modelopt"))} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture
def torch():
    """For a test with the marker `torch`."""
    return importlib.import_module("torch")


@pytest.fixture(params=["cuda-bindings", pytest.param("torch", marks=pytest.mark.torch)])
def back_end(request, monkeypatch, pytestconfig):
    """The one that `trtcheck.Engine` gets."""
    if request.param != "torch":
        monkeypatch.setattr(Engine, "_open_gpu", staticmethod(open_gpu))
    elif not pytestconfig.getoption("gpu"):
        monkeypatch.setattr("trtcheck.runtimes.device.with_torch.open_device", lambda _: _host_torch_device())
    return request.param


@functools.cache
def _host_torch_device():
    return importlib.import_module("tests.torch_device").HostTorchDevice(0)


class Borrowed:
    """The session's worker, which outlives the run that borrows it."""

    def __init__(self, worker):
        vars(self)["_worker"] = worker

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def __setattr__(self, name, value):
        setattr(self._worker, name, value)

    def close(self):
        pass


@pytest.fixture
def run_inline(tmp_path, worker, capfd):
    """As `run_pytest`, but in this process and with the session's worker, which saves two seconds a run.

    It is not for a test of imports, of the environment, of signals or of xdist.
    """

    def run(*words, folder="engines", cwd=tmp_path, **environment):
        (tmp_path / "pytest.ini").touch()
        report = tmp_path / "report" / "report.json"
        ours = [f"--engine-dir={folder}", "--trt-examples=4", "--trt-seed=1", "--trt-report=report"] if folder else []
        worker.release(tmp_path)  # The files may have changed under the engine that it holds.
        capfd.readouterr()
        modules = set(sys.modules)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(cwd)
            patch.setattr(sys, "path", list(sys.path))
            patch.delitem(sys.modules, "conftest", raising=False)
            patch.setattr("trtcheck.plugin._start_worker", lambda config: Borrowed(worker))
            for name, value in environment.items():
                patch.setenv(name, value)
            # That plugin collects garbage after each run, which is slow in a process that has imported so much.
            code = pytest.main(["-p", "no:unraisableexception", *ours, *words])
            worker.show_progress(lambda text: None)  # That run's terminal is gone.
            for name in sys.modules.keys() - modules:
                if name == "conftest" or name.startswith("test_"):
                    del sys.modules[name]
        text = "".join(capfd.readouterr())
        assert "Traceback" not in text and "INTERNALERROR" not in text, text
        return Run(code=code, text=text, report=read_report(report) if report.exists() else None)

    return run
