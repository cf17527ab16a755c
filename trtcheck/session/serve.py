"""The worker's main loop: requests come on standard input, and replies go to standard output."""

import contextlib
import copyreg
import ctypes
import gc
import importlib
import itertools
import logging
import mmap
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from trtcheck.core import Closing, TrtcheckError
from trtcheck.core.errors import Fatal
from trtcheck.session.stages import PAGES, STARTING, StatusPage, announce

Resource = tuple[Callable[[Any], Closing], object]
"""It is a class and its argument. The worker keeps the instance until a request names another resource, or none."""
Reply = tuple[str, Any]
"""It is "result", "error", "bug", "fatal" or "retired", and what goes with that. Only the first two keep the worker."""

_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_GROWTH = 64 << 20


def _path(text: str) -> Path:
    return Path(text)


def send(message: object, pipe: IO[bytes]) -> None:
    """Pickles the message. A path goes as text, since its class lives in another module in some Pythons."""
    pickler = pickle.Pickler(pipe, protocol=5)
    pickler.dispatch_table = {**copyreg.dispatch_table, type(Path()): lambda path: (_path, (str(path),))}
    pickler.dump(message)
    pipe.flush()


def _libc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a library prints goes to the log, and not between the replies.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        import resource

        # The kernel ends the worker with its parent, even in a hang that holds the interpreter.
        _libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        # Tensors of a few megabytes would otherwise go back to the system, and be paged in anew, at every case.
        _libc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
        _libc("mallopt", _M_TRIM_THRESHOLD, 256 << 20)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.getppid() != int(sys.argv[1]):
            return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("TensorRT: %(message)s"))
    logging.getLogger("trtcheck.tensorrt").addHandler(handler)
    PAGES.append(StatusPage(2))
    gc.disable()  # Imports make many objects and no garbage.
    for module in sys.argv[2].split():
        with contextlib.suppress(Exception):  # The request that needs it will say why.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    server = _Server()
    while requests.peek(1):
        announce(STARTING)
        kind, body = server.answer(*pickle.load(requests))
        if kind != "fatal":
            announce(STARTING)
        send((kind, body), replies)


class _Server:
    def __init__(self) -> None:
        self._resource: Resource | None = None
        self._held: list[Closing] = []
        self._sizes: list[int] = []

    def answer(self, resource: Resource | None, function: Callable[..., Any], arguments: Sequence[Any]) -> Reply:
        try:
            if self._held and self._resource != resource:
                self._held.pop().close()
                gc.collect()
                gc.freeze()  # What is left belongs to the libraries, and need not be walked for every resource.
                if self._has_grown():
                    return "retired", None
            if resource and not self._held:
                self._held = [resource[0](resource[1])]
                self._resource = resource
            return "result", function(*self._held, *arguments)
        except Fatal as fatal:
            return "fatal", fatal.args
        except MemoryError:
            return "fatal", ("out_of_memory", "the host is out of memory")
        except TrtcheckError as error:
            return "error", error
        except Exception:
            return "bug", TrtcheckError(f"trtcheck itself failed. Please report this:\n{traceback.format_exc()}")

    def _has_grown(self) -> bool:
        """Tells whether earlier engines have left too much behind. A library's leak ends only with its process."""
        _libc("malloc_trim", 0)
        try:
            size = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        except OSError:
            return False
        self._sizes.append(size)
        # A large step is a library starting up, as the compiler does for the first context. A leak is many small ones.
        steps = (after - before for before, after in itertools.pairwise(self._sizes))
        leaked = sum(step for step in steps if abs(step) < _GROWTH / 2)
        return leaked > _GROWTH or size > 2 * self._sizes[0] + 16 * _GROWTH
