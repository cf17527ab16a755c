"""The handle on the worker process. It starts a new one whenever the last has died."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from trtcheck.core import Closing, files
from trtcheck.core.errors import ConfigError, TrtcheckError
from trtcheck.worker.messages import Request, Stage, StatusPage, send

# It imports nothing before it has its path, which under -c starts with the current folder.
_START = "import sys; sys.path[:] = sys.argv[3:]; from trtcheck.worker.serve import main; main()"
# Under another Python it has that one's libraries, and of ours only this package.
_START_ELSEWHERE = (
    "import sys; sys.path.remove(''); import importlib.machinery as m, importlib.util as u; "
    "spec = m.PathFinder.find_spec('trtcheck', sys.argv[3:]); "
    "sys.modules['trtcheck'] = u.module_from_spec(spec); spec.loader.exec_module(sys.modules['trtcheck']); "
    "from trtcheck.worker.serve import main; main()"
)
DEFAULT_TIMEOUT = 60.0
_LOG_LINES = 6
_OURS_ALONE = ("PYTHONPATH", "PYTHONHOME", "PYTHONSAFEPATH", "TRTCHECK_TENSORRT")
SLOW = "Raise --trt-timeout if it is only slow."


class Crash(TrtcheckError):
    """The worker died, hung or was left with a broken CUDA context."""

    def __init__(self, kind: str, cause: str, stage: Stage, log: tuple[str, ...], subject: Path) -> None:
        self.kind, self.cause, self.stage, self.log = kind, cause, stage, log
        hint = (
            "Rebuild it, and check its plugins and the free memory."
            if stage.is_under_test
            else "Check the free memory."
        )
        hint = SLOW if kind == "hang" else hint
        call = [f"call: {stage.call}"] if stage.call else []
        super().__init__(f"{subject}: {cause} while {stage.doing}. {hint}", *(f"log: {line}" for line in log), *call)


class Process(Closing):
    """A worker process, with its log, its stage and its replies. While idle it imports the modules in `ahead`."""

    def __init__(self, ahead: Sequence[str] = (), python: Path | None = None) -> None:
        with files.using_temporary_space():
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while missing := StatusPage.SIZE - self._log.tell():
                self._log.write(bytes(missing))
        self.status = StatusPage(self._log.fileno())
        self.replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._surroundings = _surroundings()
        start, paths = (_START_ELSEWHERE, [Path(__file__).parents[2]]) if python else (_START, sys.path)
        self.popen = subprocess.Popen(
            [python or sys.executable, "-c", start, str(os.getpid()), " ".join(ahead), *map(str, paths)],
            env={name: value for name, value in os.environ.items() if not (python and name in _OURS_ALONE)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for pytest, which then ends the worker.
        )
        threading.Thread(target=_listen, args=(self.popen.stdout, self.replies), daemon=True).start()

    @property
    def is_as_if_new(self) -> bool:
        """Whether it has inherited just what one that started now would."""
        return self.popen.poll() is None and self._surroundings == _surroundings()

    @property
    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log_tail(self, start: int) -> tuple[str, ...]:
        self._log.seek(max(start, self.log_size - 8192))
        lines = self._log.read().decode(errors="replace").splitlines()
        return tuple(line.strip()[:400] for line in lines if line.strip())[-_LOG_LINES:]

    def close(self) -> None:
        if self._log.closed:
            return
        assert self.popen.stdin
        with contextlib.suppress(OSError):
            self.popen.stdin.close()
        self.popen.kill()
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # Whatever a plugin has started.
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        self.status.close()
        self._log.close()


def _surroundings() -> object:
    return dict(os.environ), list(sys.path), Path.cwd()


class Worker(Closing):
    def __init__(
        self, timeout: float = DEFAULT_TIMEOUT, early: Process | None = None, *, python: Path | None = None
    ) -> None:
        """`early` was started before it was needed. `python` is another interpreter than this one."""
        self.timeout, self._early, self._python = timeout, early, python
        self._process: Process | None = None

    def release(self, subject: Path) -> None:
        """Close the resource now, so that a crash in doing so is not put down to the next one."""
        if self._process:
            self.request(subject, Request(tuple))

    def request(self, subject: Path, request: Request) -> Any:
        """`subject` is the file that a crash is put down to."""
        process = self._process = self._process or self._start()
        pipe, log_start = process.popen.stdin, process.log_size
        assert pipe
        try:
            with contextlib.suppress(OSError):  # A worker that is gone shows as the end of its replies.
                send(request, pipe)
            kind, body = self._await_reply(process)
        except BaseException:  # Interrupted in the middle of a call, whose reply nobody would read.
            self.close()
            raise
        if kind == "result":
            return body
        if kind == "retired":
            self.close()
            return self.request(subject, request)
        if kind in ("error", "bug"):
            if kind == "bug":  # Nobody knows what state that has left it in.
                self.close()
            if self._python and "ModuleNotFoundError" in (last := str(body).strip().rpartition("\n")[2]):
                raise _lacking(self._python, last)
            raise body
        if kind == "ended":
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(10)
            body = ("crash", _ending(process.popen.returncode))
        stage, log = process.status.read()[1], process.log_tail(log_start)
        self.close()
        if self._python and (lack := next((line for line in log if "ModuleNotFoundError" in line), None)):
            raise _lacking(self._python, lack)
        raise Crash(body[0], body[1], stage, log, subject)

    def _await_reply(self, process: Process) -> tuple[str, Any]:
        watched, since = None, 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                return process.replies.get(timeout=min(0.1, self.timeout / 4))
            serial, stage = process.status.read()
            if serial != watched:
                watched, since = serial, time.monotonic()
            elif time.monotonic() - since > (limit := stage.limit(self.timeout)):
                return "fatal", ("hang", f"no answer in {limit:g} s")

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _start(self) -> Process:
        early, self._early = self._early, None
        if early and not early.is_as_if_new:
            early.close()
            return Process()
        return early or Process(python=self._python)


def _lacking(python: Path, error: str) -> ConfigError:
    return ConfigError(f"{python} lacks a library ({error}). Install trtcheck there too, which leaves TensorRT alone.")


def _listen(pipe: IO[bytes], replies: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with pipe:
        try:
            while True:
                replies.put(pickle.load(pipe))
        except (EOFError, OSError, pickle.UnpicklingError):
            pass
        finally:
            replies.put(("ended", None))


def _ending(code: int | None) -> str:
    if code is None or code >= 0:
        return f"the process exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    why = "often the host is out of memory" if name == "SIGKILL" else signal.strsignal(-code)
    return f"the process died of {name} ({why})"
