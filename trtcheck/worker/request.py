"""What the client asks of the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtcheck.core.protocols import Closing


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
