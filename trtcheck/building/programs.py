"""Running another program so that it ends with trtcheck, however trtcheck ends."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 5
# It leads the program's process group, and ends that once its input is closed. Even a SIGKILL of ours closes it.
_WATCHER = f"trap '' TERM; read line; kill -TERM 0; sleep {_GRACE_SECONDS}; kill -KILL 0"


def run_program(words: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[Any]:
    """Does as `subprocess.run` with no input. Whatever the program has started ends with it."""
    if sys.platform == "win32":
        return subprocess.run(words, stdin=subprocess.DEVNULL, **options)
    watcher = subprocess.Popen(["/bin/sh", "-c", _WATCHER], stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
    with watcher, contextlib.ExitStack() as ending:
        ending.callback(os.killpg, watcher.pid, signal.SIGKILL)
        program = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, preexec_fn=lambda: os.setpgid(0, watcher.pid), **options
        )
        try:
            output, errors = program.communicate()
        except BaseException:  # `docker run` needs a SIGTERM to stop its container.
            os.killpg(watcher.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(_GRACE_SECONDS)
            raise
    return subprocess.CompletedProcess(words, program.returncode, output, errors)
