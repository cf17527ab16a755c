"""A conftest.py for a timed run: it writes how long the worker spent in each stage, and has every case reported."""

import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

from trtcheck.harness import tally
from trtcheck.plugin.checks import CHECKER
from trtcheck.worker import client

tally._MOST_TRIALS = 10**6
SECONDS = Counter()
_CUDA_ALONE = "from trtcheck.references import sessions; sessions.SLOW_CHANGE_SECONDS = 1e9"


def _watch(worker):
    while True:
        start = time.perf_counter()
        time.sleep(0.02)
        if worker._process:
            SECONDS[worker._status.read()[1].doing] += time.perf_counter() - start


def pytest_sessionstart(session):
    if os.environ.get("CUDA_ALONE"):  # To have the same reference as a peer, no case goes to the CPU for speed.
        client._START = client._START.replace("main()", f"{_CUDA_ALONE}; main()")
    threading.Thread(target=_watch, args=(session.config.stash[CHECKER]._worker,), daemon=True).start()


def pytest_sessionfinish():
    Path("stages.json").write_text(json.dumps(dict(SECONDS.most_common())))
