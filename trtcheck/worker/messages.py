"""What passes between the client and the worker besides results: requests one way, and stages the other."""

import contextlib
import copyreg
import json
import mmap
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from trtcheck.core import Closing


@dataclass(frozen=True)
class Stage:
    """What the worker is about to do, so that a crash or a hang can be put down to it."""

    doing: str
    calls: float | None = None
    """How many times the limit on one call it may take. None for work that is not under test."""
    call: str = ""
    patience: float = 1800.0

    @property
    def is_under_test(self) -> bool:
        return self.calls is not None

    def limit(self, timeout: float) -> float:
        return max(self.patience, 10 * timeout) if self.calls is None else self.calls * timeout


STARTING = Stage("preparing")


class StatusPage:
    """The current stage, in memory that both processes share: the first page of the worker's log.

    It outlives a crash, and costs far less than a message for each stage would.
    """

    SIZE = 4096

    def __init__(self, file: int) -> None:
        self._page = mmap.mmap(file, self.SIZE)
        self._serial = 0

    def post(self, stage: Stage) -> None:
        self._serial += 1
        data = json.dumps([self._serial, stage.doing, stage.calls, stage.call[:300], stage.patience]).encode()
        self._page[: len(data) + 1] = data + b"\0"

    def read(self) -> tuple[int, Stage]:
        """A serial number and the stage. A page that is being written reads as a new stage."""
        with contextlib.suppress(ValueError, TypeError):
            serial, *fields = json.loads(self._page[:].partition(b"\0")[0])
            return serial, Stage(*fields)
        return -1, STARTING

    def close(self) -> None:
        self._page.close()


_pages: list[StatusPage] = []


def announce_on(page: StatusPage) -> None:
    _pages.append(page)


def announce(stage: Stage) -> None:
    """Outside a worker nobody is listening, and it does nothing."""
    for page in _pages:
        page.post(stage)


def _path(text: str) -> Path:
    return Path(text)


def send(message: object, pipe: IO[bytes]) -> None:
    """A path goes as text, since its class lives in another module in some versions of Python."""
    pickler = pickle.Pickler(pipe, protocol=5)
    pickler.dispatch_table = {**copyreg.dispatch_table, type(Path()): lambda path: (_path, (str(path),))}
    pickler.dump(message)
    pipe.flush()


@dataclass(frozen=True)
class Resource:
    """The worker keeps `open(key)` until a request names another resource, or none."""

    open: Callable[[Any], Closing]
    key: object


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    """If there is a resource, that is its first argument."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    resource: Resource | None = None
