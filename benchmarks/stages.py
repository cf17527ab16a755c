"""A conftest.py for a timed run: it lists every case, and writes the worker's time by request and stage."""

import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

from trtcheck.session import worker

SECONDS = Counter()
_asked = [""]
_CUDA_ALONE = "from trtcheck.references import sessions; sessions.SLOW_CHANGE_SECONDS = 1e9"
if os.environ.get("CUDA_ALONE"):  # To have the same reference as a peer, no case goes to the CPU for speed.
    worker._START = worker._START.replace("main()", f"{_CUDA_ALONE}; main()")


def _watch(worker):
    while True:
        start = time.perf_counter()
        time.sleep(0.02)
        if process := worker._process:
            SECONDS[f"{_asked[0]}: {process.status.read()[1].doing}"] += time.perf_counter() - start


def pytest_sessionstart(session):
    # Not before, or these imports would come ahead of the worker's start, as they do in no user's run.
    from trtcheck.checks import run
    from trtcheck.plugin.checker import CHECKER

    run._MOST_TRIALS = 10**6
    worker = session.config.stash[CHECKER]._worker
    send = worker.request

    def request(path, function, *arguments, **options):
        _asked[0] = function.__name__
        return send(path, function, *arguments, **options)

    worker.request = request
    threading.Thread(target=_watch, args=(worker,), daemon=True).start()


def pytest_sessionfinish():
    Path("stages.json").write_text(json.dumps(dict(SECONDS.most_common())))
