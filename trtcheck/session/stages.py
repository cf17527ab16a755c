"""What the worker is doing, so that a crash or a hang can be put down to it."""

import json
import mmap
import re
import zlib
from typing import NamedTuple

from trtcheck.core import Finding, TrtcheckError
from trtcheck.core.errors import DeviceMemoryError, Fatal
from trtcheck.runtimes.device.gpu import Device


class Stage(NamedTuple):
    doing: str
    calls: float | None = None
    """It may take this many times the limit on one call. Work that is not under test has None."""
    call: str = ""
    patience: float = 1800.0

    @property
    def is_under_test(self) -> bool:
        return self.calls is not None

    def limit(self, timeout: float) -> float:
        return max(self.patience, 10 * timeout) if self.calls is None else self.calls * timeout


STARTING = Stage("preparing")
BUILDING = Stage("building the engine", patience=86400.0)
LOADING = Stage("loading the engine", 10)
UNLOADING = Stage("freeing the engine", 10)
CREATING = Stage("creating a context", 10)
CLOSING = Stage("freeing a context", 10)
LOADING_REFERENCE = Stage("loading the reference")
REFERENCE = Stage("running the reference")
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory", re.IGNORECASE)  # In the words of CUDA and of TensorRT.


class StatusPage:
    """Holds the current stage in memory that both processes share: the first page of the worker's log.

    It outlives a crash, and costs far less than a message for each stage would.
    """

    SIZE = 4096

    def __init__(self, file: int) -> None:
        self._page = mmap.mmap(file, self.SIZE)
        self._serial = 0

    def post(self, stage: Stage) -> None:
        self._serial += 1
        data = json.dumps([self._serial, *stage._replace(call=stage.call[:300])]).encode()
        self._page[: len(data) + 5] = _checksum(data) + data + b"\0"

    def read(self) -> tuple[int, Stage]:
        """Gives a serial number and the stage. A page that is being written reads as a new stage."""
        data = self._page[4:].partition(b"\0")[0]
        if self._page[:4] != _checksum(data):  # Parts of two stages can make valid JSON.
            return -1, STARTING
        serial, *fields = json.loads(data)
        return serial, Stage(*fields)


def _checksum(data: bytes) -> bytes:
    return zlib.adler32(data).to_bytes(4, "little")


PAGES: list[StatusPage] = []
"""A worker has its own page here."""


def announce(stage: Stage) -> None:
    """Says what the worker is about to do. In any other process it does nothing."""
    for page in PAGES:
        page.post(stage)


def refusal(error: TrtcheckError, gpu: Device | None) -> Finding:
    """Gives the finding for a call that failed, unless the worker cannot go on after it."""
    if isinstance(error, DeviceMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise Fatal("out_of_memory", error.summary)
    if gpu:
        gpu.require_sound()
    return Finding("refused", "", error.summary, log=error.details)
