"""Running checks for a benchmark: through the real pytest command, or one at a time."""

import json
import os
import subprocess
import sys

from trtcheck.checks import registry
from trtcheck.harness.suite import Options, Suite
from trtcheck.records.writes import perform


def run_pytest(home, engines, *words, **environment):
    """The results in the run's report.json. No earlier failure is known in a new `home`."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "pytest.ini").write_text("[pytest]\n")
    command = [sys.executable, "-m", "pytest", f"--engine-dir={engines}", "--trt-report=report", *words]
    done = subprocess.run(command, cwd=home, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads((home / "report" / "report.json").read_text())["results"]


def run_one(worker, target, check, **options):
    """One check in a worker that is already there, without pytest's start-up."""
    checks = registry()
    run = Suite(target, worker, Options(**options, checks=checks)).run(checks[check], 0)
    for write in run.writes:
        perform(write, run.options.folders)
    return run.result
