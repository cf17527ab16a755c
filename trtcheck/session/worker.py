"""The handle on the worker process. It starts a new one whenever the last has died."""

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, cast

from trtcheck.core import Call, Case, Closing, ConfigError, Finding, TrtcheckError, Verdict, files
from trtcheck.session.serve import Reply, Resource, send
from trtcheck.session.stages import Stage, StatusPage

# It imports nothing before it has its path, which under -c starts with the current folder.
_START = "import sys; sys.path[:] = sys.argv[3:]; from trtcheck.session.serve import main; main()"
# Under another Python it has that one's libraries, and of ours only this package.
_START_ELSEWHERE = (
    "import sys; sys.path.remove(''); import importlib.machinery as m, importlib.util as u; "
    "spec = m.PathFinder.find_spec('trtcheck', sys.argv[3:]); "
    "sys.modules['trtcheck'] = u.module_from_spec(spec); spec.loader.exec_module(sys.modules['trtcheck']); "
    "from trtcheck.session.serve import main; main()"
)
T = TypeVar("T")
DEFAULT_TIMEOUT = 60.0
PROGRESS_SECONDS = 15.0
_LOG_LINES = 6
_OURS_ALONE = ("PYTHONPATH", "PYTHONHOME", "PYTHONSAFEPATH", "TRTCHECK_TENSORRT")


class Crash(TrtcheckError):
    """The worker died, hung or was left with a broken CUDA context."""

    def __init__(self, kind: str, cause: str, stage: Stage, log: tuple[str, ...], subject: Path) -> None:
        self.cause = cause
        self.stage = stage
        hint = "Raise --trt-timeout if it is only slow." if kind == "hang" else ""
        self._finding = Finding(kind, "", f"{cause} while {stage.doing}", hint=hint, log=log)
        advice = "Rebuild it, and check its plugins and" if stage.is_under_test else "Check"
        call = [f"call: {stage.call}"] if stage.call else []
        summary = f"{subject}: {self._finding.summary}. {hint or f'{advice} the free memory.'}"
        super().__init__(summary, *(f"log: {line}" for line in log), *call)

    def as_call(self, case: Case) -> Call:
        """Gives a crash of the engine as a verdict on the case. Any other is raised again."""
        if not self.stage.is_under_test:
            raise self
        return Call(case, verdict=Verdict([self._finding]), description=self.stage.call)


class Process(Closing):
    """Holds a worker process with its log, its stage and its replies. While idle it imports the modules in `ahead`."""

    def __init__(self, ahead: Sequence[str] = (), python: Path | None = None) -> None:
        with files.using_temporary_space():
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while missing := StatusPage.SIZE - self._log.tell():
                self._log.write(bytes(missing))
        self.status = StatusPage(self._log.fileno())
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._surroundings = _surroundings()
        start = _START_ELSEWHERE if python else _START
        paths = [Path(__file__).parents[2]] if python else sys.path
        self.popen = subprocess.Popen(
            [python or sys.executable, "-c", start, str(os.getpid()), " ".join(ahead), *map(str, paths)],
            env={name: value for name, value in os.environ.items() if not (python and name in _OURS_ALONE)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for pytest, which then ends the worker.
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.popen.stdout
        try:
            with self.popen.stdout as pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    self._replies.put(pickle.load(pipe))
        finally:
            self._replies.put(None)

    def ask(self, request: object, timeout: float, waiting: Callable[[Stage], None]) -> Reply:
        """Gives the reply. A process that dies, or stays too long in one stage, gets a fatal one made for it."""
        assert self.popen.stdin
        with contextlib.suppress(OSError):  # A worker that is gone shows as the end of its replies.
            send(request, self.popen.stdin)
        watched = None
        since = 0.0
        while True:
            serial, stage = self.status.read()
            waiting(stage)
            limit = stage.limit(timeout)
            if serial != watched:
                watched = serial
                since = time.monotonic()
            elif time.monotonic() - since > limit:
                return "fatal", ("hang", f"no answer in {limit:g} s")
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=min(0.1, timeout / 4)) or ("fatal", ("crash", self._ending()))

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        code = self.popen.returncode
        if code is None or code >= 0:
            return f"the process exited with code {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        why = "often the host is out of memory" if name == "SIGKILL" else signal.strsignal(-code)
        return f"the process died of {name} ({why})"

    @property
    def is_as_if_new(self) -> bool:
        """Tells whether it has inherited just what one that started now would."""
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
        self._log.close()


def _surroundings() -> object:
    return dict(os.environ), list(sys.path), Path.cwd()


class Worker(Closing):
    def __init__(
        self, timeout: float = DEFAULT_TIMEOUT, early: Process | None = None, *, python: Path | None = None
    ) -> None:
        """`early` was started before it was needed. `python` is another interpreter than this one."""
        self.timeout = timeout
        self._early = early
        self._python = python
        self._process: Process | None = None
        self._code: list[str] = []
        self.show_progress(lambda text: print(f"  {text}", file=sys.stderr))

    def show_progress(self, show: Callable[[str], None]) -> None:
        """Starts a piece of work. Now and then, `show` gets its `task` and what the worker is doing."""
        self._show = show
        self._shown = time.monotonic()
        self.task = ""

    def _waiting(self, stage: Stage) -> None:
        if time.monotonic() - self._shown >= PROGRESS_SECONDS:
            self._shown = time.monotonic()
            self._show(", ".join(filter(None, (self.task, stage.doing))))

    def admit(self, code: list[str]) -> None:
        """Ends a process that has loaded other code, whose modules and plugins would stand in for their namesakes."""
        if code and self._code not in ([], code):
            self.close()
        self._code = code or self._code

    def release(self, subject: Path) -> None:
        """Closes the resource now, so that a crash in doing so is not put down to the next one."""
        if self._process:
            self.request(subject, tuple)

    def request(
        self, subject: Path, function: Callable[..., T], *arguments: object, resource: Resource | None = None
    ) -> T:
        """Runs the function, with the resource as its first argument. A crash is put down to the file `subject`."""
        process = self._process = self._process or self._start()
        log_start = process.log_size
        try:
            kind, body = process.ask((resource, function, arguments), self.timeout, self._waiting)
        except BaseException:  # Interrupted in the middle of a call, whose reply nobody would read.
            self.close()
            raise
        if kind == "result":
            return cast(T, body)
        if kind == "fatal":
            body = Crash(body[0], body[1], process.status.read()[1], process.log_tail(log_start), subject)
        if kind != "error":  # After a bug too, nobody knows what state it is in.
            self.close()
        if kind == "retired":
            return self.request(subject, function, *arguments, resource=resource)
        if self._python and (lack := re.search("ModuleNotFoundError.*", str(body))):
            raise ConfigError(
                f"{self._python} lacks a library ({lack[0]}). Install trtcheck there too, which leaves TensorRT alone."
            )
        raise body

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
