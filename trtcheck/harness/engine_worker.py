"""The worker, as one that holds an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from trtcheck.config.settings import Target
from trtcheck.execution.runner import Runner
from trtcheck.worker.client import Worker
from trtcheck.worker.request import Request, Resource

P = ParamSpec("P")
R = TypeVar("R")


class EngineWorker(Worker):
    def call(
        self, target: Target, function: Callable[Concatenate[Runner, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(runner, ...)` in the worker, with `target` loaded."""
        return cast(R, self.request(target.engine, Request(function, args, kwargs, Resource(Runner, target))))
