"""What the worker tells its client besides results."""

from __future__ import annotations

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
CREATING = Stage("creating a context", 10)
CLOSING = Stage("freeing a context", 10)
REFERENCE = Stage("running the reference")


class Fatal(Exception):
    """The worker cannot go on: a CUDA fault poisons its process for good."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(kind, cause)


@dataclass(frozen=True)
class Setup:
    """What was worked out about a profile before its first case."""

    space: Space
    precision: str
    reference: str
    refusals: dict[str, str]
    usable: float
    data_dependent: tuple[str, ...]
    notes: tuple[str, ...]
    not_checked: tuple[str, ...]
