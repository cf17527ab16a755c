"""Running checks for a benchmark: through the real pytest command, or one at a time."""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx_ir as ir

from trtcheck.cases import corners
from trtcheck.cases.strategies import draw_cases
from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.checks.sweep import spread_over_pairs
from trtcheck.core import TrtcheckError
from trtcheck.session import comparing
from trtcheck.session.loaded import load_runtime
from trtcheck.session.session import Session
from trtcheck.session.stages import Stage, announce
from trtcheck.session.worker import Worker
from trtcheck.store.writes import perform

DOUBLE = str(Path(__file__).parents[1] / "tests" / "double")
_OWNERS = ("engine", "reference", "start-up", "floors", "trtcheck")
# These functions do little but call TensorRT.
_TENSORRT = {f"binding.py:{name}" for name in ("__init__", "close", "launch", "bind", "_bind_input")}
_TENSORRT |= {f"plan.py:{name}" for name in ("_deserialize", "attach_cache", "_stored_kernels", "close")}


def run_pytest(home, engines, *words, **environment):
    """The results in the run's report.json. No earlier failure is known in a new `home`."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "pytest.ini").write_text("[pytest]\n")
    command = [sys.executable, "-m", "pytest", f"--engine-dir={engines}", "--trt-report=report", *words]
    done = subprocess.run(command, cwd=home, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads((home / "report" / "report.json").read_text())["results"]


def timed(command, folder, **environment):
    """Its seconds, and the peak resident bytes of its largest process."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        start, environment = time.perf_counter(), {**os.environ, "CUDA_CACHE_PATH": cache, **environment}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds, _ = time.perf_counter() - start, log.seek(0)
        assert os.waitstatus_to_exitcode(status) in ((0, 1) if "pytest" in command else (0,)), log.read()
    return seconds, usage.ru_maxrss * 1024


def timed_pytest(home, engines, *words, watched=True, **environment):
    """With no plugin but ours, in a `home` that is emptied first. `watched` samples the worker, for a profile."""
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    (home / "pytest.ini").write_text("[pytest]\n")
    (home / "stacks.jsonl").touch()
    if watched:
        shutil.copy(Path(__file__).with_name("stages.py"), home / "conftest.py")
    ours = ["-p", "trtcheck.plugin", f"--engine-dir={engines}", "--trt-report=report", "--trt-seed=1"]
    command = [sys.executable, "-m", "pytest", *ours, *words]
    seconds, peak = timed(command, home, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)
    results = json.loads((home / "report" / "report.json").read_text())["results"]
    checks, owners = Counter(), Counter()
    for result in results:
        checks[result["check"]] += result["seconds"]
    for line in (home / "stacks.jsonl").read_text().splitlines()[:-1]:
        spent, stacks = json.loads(line)
        owners[min(map(_owner, stacks), key=_OWNERS.index)] += spent
    owners["start-up"] += seconds - owners.total()
    parts = (
        ", ".join(f"{name} {spent:.1f}" for name, spent in part.items() if spent >= 0.1) for part in (checks, owners)
    )
    return SimpleNamespace(
        seconds=seconds,
        limit=sum(owners[name] for name in _OWNERS[:3]),
        peak=peak,
        results=results,
        cases=sum(sum(result["counts"].values()) for result in results),
        failures="".join(f"\n{result['message']}" for result in results if result["outcome"] == "failed"),
        profile="by check: {}; by owner: {}".format(*parts),
    )


def _owner(stack):
    """Whose time a thread of the worker is spending. Of several at once, the first in _OWNERS counts."""
    file, _, function = stack[0].partition(":")
    if file == "onnxruntime_inference_collection.py":
        if any(frame.startswith("candidate.py") for frame in stack):
            return "engine"
        return "floors" if any(frame.startswith("rewrites.py") for frame in stack) else "reference"
    if stack[0] in _TENSORRT or "gpu.py:synchronize" in stack or (file, function) == ("driver.py", "synchronize"):
        return "engine"
    return "start-up" if any(frame.startswith(("<frozen", "cuda_provider.py")) for frame in stack) else "trtcheck"


def run_one(worker, target, check, **options):
    """One check in a worker that is already there, without pytest's start-up."""
    checks = registry()
    run = Suite(Session(target, worker), Options(**options, checks=checks)).run(checks[check], 0)
    for write in run.writes:
        perform(write, run.options.folders)
    return run.result


def first_failure(runner, examples=50):
    """Load the runner's engine file anew, and make `accuracy`'s calls before its sweep, up to one that is wrong.

    The reference and its floors are kept and nothing is shrunk, so many engines can be tried for one model.
    """
    runner.restart()
    runner.runtime.close()
    runner.runtime = load_runtime(runner.target)
    space = replace(runner.valid_inputs(0).space, pool=1)
    cases = (*corners.corners(space, 1), *spread_over_pairs(space, draw_cases(space, examples, 1), 1))
    calls = (comparing.trial(runner, case, comparing.assess_values, False) for case in cases)
    return next((call for call in calls if call.failed), None)


def in_parallel(function, jobs, processes, limit=400):
    """The results as they come. A job that raises, crashes or takes over `limit` seconds is named, and left out."""
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    # The workers cannot find a function in __main__.
    module = sys.modules[function.__module__].__spec__.name
    own, workers = threading.local(), contextlib.ExitStack()

    def run(job):
        own.worker = getattr(own, "worker", None) or workers.enter_context(Worker(limit))
        own.worker.show_progress(lambda text: None)
        return own.worker.request(Path(), _limited, module, function.__name__, job)

    with futures.ThreadPoolExecutor(processes) as threads, workers:
        pending = {threads.submit(run, job): job for job in jobs}
        for done in futures.as_completed(pending):
            if error := done.exception():
                print(f"left out {' '.join(map(str, pending[done]))}: {str(error)[:600]}", flush=True)
            else:
                yield done.result()


def _limited(module, name, job):
    announce(Stage(name, calls=1))
    try:
        return getattr(importlib.import_module(module), name)(*job)
    except Exception as error:
        raise TrtcheckError(f"{type(error).__name__}: {error}") from None


def widened(path):
    """The model in float32 throughout, for another tool."""
    from trtcheck.graph.model import load
    from trtcheck.graph.retype import widen

    widen(model := load(path))
    return ir.to_proto(model)
