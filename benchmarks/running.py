"""Running the real pytest command in a folder of its own."""

import json
import os
import subprocess
import sys


def run_pytest(home, engines, *words, **environment):
    """The results in the run's report.json. No earlier failure is known in a new `home`."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "pytest.ini").write_text("[pytest]\n")
    command = [sys.executable, "-m", "pytest", f"--engine-dir={engines}", "--trt-report=report", *words]
    done = subprocess.run(
        command, cwd=home, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads((home / "report" / "report.json").read_text())["results"]
