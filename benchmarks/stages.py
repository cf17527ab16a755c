"""A conftest.py for a timed run: it lists every case, and has the worker write down what its threads are doing."""

import os

from trtcheck.session import worker

# Every few milliseconds it writes the time since the last line, and each thread's stack from the inside out.
_SAMPLER = """
import json, os, sys, threading, time, traceback
def sample(file):
    last = time.time()
    while True:
        time.sleep(0.025)
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident() and frame.f_code.co_name != "_worker"]
        stacks = [[f"{os.path.basename(own.f_code.co_filename)}:{own.f_code.co_name}" for own, _ in traceback.walk_stack(frame)] for frame in frames]
        now = time.time()
        print(json.dumps([now - last, stacks]), file=file, flush=True)
        last = now
threading.Thread(target=sample, args=[open("stacks.jsonl", "a")], daemon=True).start()
"""
_CUDA_ALONE = "from trtcheck.references import sessions; sessions.SLOW_CHANGE_SECONDS = 1e9"
worker._START = _SAMPLER + worker._START
if os.environ.get("CUDA_ALONE"):  # To have the same reference as a peer, no case goes to the CPU for speed.
    worker._START = worker._START.replace("main()", f"{_CUDA_ALONE}; main()")


def pytest_sessionstart():
    # Not before, or this import would come ahead of the worker's start, as it does in no user's run.
    from trtcheck.checks import run

    run._MOST_TRIALS = 10**6
