"""What the checks need from anything that runs a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from trtcheck.core.specs import Profile, Signature

_Self = TypeVar("_Self")


class Context(Protocol):
    """The state that a runtime keeps from one call to the next."""

    @property
    def profile(self) -> Profile: ...

    def set_profile(self, profile: int | Profile) -> None: ...

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Runtime(Protocol):
    runtime: str
    """The library, its version and the device, for people to read."""
    signature: Signature
    profiles: tuple[Profile, ...]

    def context(self, profile: int | Profile = 0) -> Context: ...

    def close(self) -> None: ...


class Closing(ABC):
    """Makes a class with `close` a context manager."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
