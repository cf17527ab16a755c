import os
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest

from tests import models
from tests.goldens import NOISE, snapshot
from tests.plans import double_plan, real_plan
from trtcheck.checks import registry
from trtcheck.commands import main
from trtcheck.config.discover import discover
from trtcheck.harness.engine_worker import EngineWorker
from trtcheck.harness.suite import Options, Suite
from trtcheck.records.report import read_report
from trtcheck.records.writes import Folders, perform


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
    with EngineWorker() as worker:
        yield worker


@pytest.fixture
def check(engines, worker, tmp_path):
    """Runs one check on the only engine in the folder, or the named one, and stores what it asks to."""

    def run(name, engine=None, profile=0, deadline=None, **options):
        (target,) = [target for target in discover([engines]) if engine in (None, target.name)]
        folders, checks = Folders(tmp_path / "golden", tmp_path / "examples", tmp_path / "failures"), registry()
        worker.release(target.engine)  # The files may have changed under the engine that it holds.
        suite = Suite(target, worker, Options(**{"examples": 10, **options}, folders=folders, checks=checks))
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
        report.unlink(missing_ok=True)
        ours = [f"--engine-dir={folder}", "--trt-examples=4", "--trt-seed=1", "--trt-report=report"] if folder else []
        command = [sys.executable, "-m", "pytest", *ours, *words]
        done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **environment}, capture_output=True, text=True)
        text = done.stdout + done.stderr
        assert "Traceback" not in text and "INTERNALERROR" not in text, text
        return Run(code=done.returncode, text=text, report=read_report(report) if report.exists() else None)

    return run


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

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


@pytest.fixture
def recorded(plan, check, golden):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=NOISE.format(1e-4))
    assert check("golden", update_golden=True).outcome == "passed"
    return snapshot(golden)
