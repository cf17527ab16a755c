import sys

import pytest

from tests.conftest import Run
from trtcheck.store.reports import read_report


class Borrowed:
    """The session's worker, which outlives the run that borrows it."""

    def __init__(self, worker):
        self._worker = worker

    def __getattr__(self, name):
        return getattr(self._worker, name)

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
            for name in sys.modules.keys() - modules:
                if name == "conftest" or name.startswith("test_"):
                    del sys.modules[name]
        text = "".join(capfd.readouterr())
        assert "Traceback" not in text and "INTERNALERROR" not in text, text
        return Run(code=code, text=text, report=read_report(report) if report.exists() else None)

    return run
