"""The worker's main loop: requests on standard input, replies on standard output."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import traceback
from typing import IO, TYPE_CHECKING, Any

from trtcheck.core.errors import TrtcheckError
from trtcheck.worker import heap
from trtcheck.worker.messages import BUILDING, STARTING, Board, Fatal

if TYPE_CHECKING:
    from trtcheck.execution.station import Station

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
        if os.getppid() != int(sys.argv[2]):
            return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("TensorRT: %(message)s"))
    logging.getLogger("trtcheck.tensorrt").addHandler(handler)
    _Server(replies).serve(requests)


class _Server:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies, self._announce = replies, Board(2).post
        self._station: Station | None = None
        self._heap = heap.Watch()

    def serve(self, requests: IO[bytes]) -> None:
        while True:
            try:
                request = pickle.load(requests)
            except EOFError:
                return
            self._announce(STARTING)
            kind, body = self._answer(*request)
            if kind != "fatal":
                self._announce(STARTING)
            self._send(kind, body)

    def _answer(self, target: Any, function: Any, args: Any, kwargs: Any) -> tuple[str, Any]:
        try:
            from trtcheck.execution.station import Station

            if self._station and self._station.target != target:
                self._release()
                if self._heap.has_grown():
                    return "retired", None
            if target is None:
                self._announce(BUILDING)
                return "result", function(*args, **kwargs)
            self._station = self._station or Station(target, self._announce)
            return "result", function(self._station, *args, **kwargs)
        except Fatal as fatal:
            return "fatal", fatal.args
        except MemoryError:
            return "fatal", ("out_of_memory", "the host is out of memory")
        except TrtcheckError as error:
            return "error", error
        except Exception:
            return "bug", TrtcheckError(f"trtcheck itself failed. Please report this:\n{traceback.format_exc()}")

    def _release(self) -> None:
        station, self._station = self._station, None
        assert station
        gpu = station.close()
        del station
        gc.collect()
        gc.freeze()  # What is left belongs to the libraries, and need not be walked for every engine.
        if gpu:
            gpu.release_cache()

    def _send(self, kind: str, body: Any) -> None:
        pickle.dump((kind, body), self._replies, pickle.HIGHEST_PROTOCOL)
        self._replies.flush()
