"""What the worker tells its client besides results."""

from __future__ import annotations

import contextlib
import json
import mmap
from dataclasses import dataclass

from trtcheck.cases.space import Space


@dataclass(frozen=True)
class Stage:
    """What the worker is about to do, so that a crash or a hang can be put down to it."""

    doing: str
    calls: float | None = None
    """How many times the limit on one engine call it may take. None for work that is not the engine's."""
    call: str = ""
    patience: float = 1800.0

    @property
    def blames_engine(self) -> bool:
        return self.calls is not None

    def limit(self, timeout: float) -> float:
        return max(self.patience, 10 * timeout) if self.calls is None else self.calls * timeout


STARTING = Stage("preparing")
BUILDING = Stage("building the engine", patience=86400.0)
LOADING = Stage("loading the engine", 10)
UNLOADING = Stage("freeing the engine", 10)
CREATING = Stage("creating a context", 10)
CLOSING = Stage("freeing a context", 10)
REFERENCE = Stage("running the reference")


class Board:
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


class Fatal(Exception):
    """The worker cannot go on: a CUDA fault poisons its process for good."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)


@dataclass(frozen=True)
class Setup:
    """What was worked out about a profile before its first case."""

    space: Space
    precision: str
    precision_source: str
    reference: str
    refusals: dict[str, str]
    usable: float
    data_dependent: tuple[str, ...]
    notes: tuple[str, ...]
    not_checked: tuple[str, ...]
