"""The worker's main loop: requests on standard input, replies on standard output."""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import pickle
import signal
import sys
import traceback
from typing import IO, Any

from trtcheck.core import Closing
from trtcheck.core.errors import Fatal, TrtcheckError
from trtcheck.worker import heap
from trtcheck.worker.messages import STARTING, Request, Resource, StatusPage, announce, announce_on, send

_PR_SET_PDEATHSIG = 1


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a library prints goes to the log, and not between the replies.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        import resource

        # The kernel ends the worker with its parent, even in a hang that holds the interpreter.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        heap.keep_between_cases()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.getppid() != int(sys.argv[1]):
            return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("TensorRT: %(message)s"))
    logging.getLogger("trtcheck.tensorrt").addHandler(handler)
    announce_on(StatusPage(2))
    gc.disable()  # Imports make many objects and no garbage.
    for module in sys.argv[2].split():
        with contextlib.suppress(Exception):  # The request that needs it will say why.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    _Server(replies).serve(requests)


class _Server:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._held: tuple[Resource, Closing] | None = None
        self._heap = heap.Watch()

    def serve(self, requests: IO[bytes]) -> None:
        while True:
            try:
                request = pickle.load(requests)
            except EOFError:
                return
            announce(STARTING)
            kind, body = self._answer(request)
            if kind != "fatal":
                announce(STARTING)
            send((kind, body), self._replies)

    def _answer(self, request: Request) -> tuple[str, Any]:
        try:
            if self._held and self._held[0] != request.resource:
                self._release()
                if self._heap.has_grown():
                    return "retired", None
            if resource := request.resource:
                self._held = self._held or (resource, resource.open(resource.key))
            held = [self._held[1]] if self._held else []
            return "result", request.function(*held, *request.args, **request.kwargs)
        except Fatal as fatal:
            return "fatal", fatal.args
        except MemoryError:
            return "fatal", ("out_of_memory", "the host is out of memory")
        except TrtcheckError as error:
            return "error", error
        except Exception:
            return "bug", TrtcheckError(f"trtcheck itself failed. Please report this:\n{traceback.format_exc()}")

    def _release(self) -> None:
        held, self._held = self._held, None
        assert held
        held[1].close()
        del held
        gc.collect()
        gc.freeze()  # What is left belongs to the libraries, and need not be walked for every resource.
