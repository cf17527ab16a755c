"""The worker as one that holds an engine, and does not let a reference's crash pass for the engine's."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, cast

from trtcheck.config.settings import Target
from trtcheck.core.errors import TrtcheckError
from trtcheck.execution import stages
from trtcheck.execution.runner import Runner
from trtcheck.worker.client import DEFAULT_TIMEOUT, Crash, Process, Worker
from trtcheck.worker.messages import STARTING, Request, Resource

P = ParamSpec("P")
R = TypeVar("R")
_REFERENCE_STAGES = (stages.LOADING_REFERENCE, stages.REFERENCE)


class ReferenceCrash(TrtcheckError):
    """On the CPU too."""


class EngineWorker(Worker):
    def __init__(self, timeout: float = DEFAULT_TIMEOUT, early: Process | None = None) -> None:
        super().__init__(timeout, early)
        self.moved_to_cpu: dict[Path | None, str] = {}
        """The references that have crashed and then worked on the CPU, and how they crashed."""
        self._code: list[str] = []

    def call(
        self, target: Target, function: Callable[Concatenate[Runner, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(runner, ...)` in the worker, with `target` loaded."""
        try:
            return self.call_once(target, function, *args, **kwargs)
        except Crash as crash:
            # Between two requests, the reference is at work on the next case.
            if not target.reference or crash.stage not in (*_REFERENCE_STAGES, STARTING):
                raise
            cause = crash.cause
        try:
            answer = self.call_once(_on_cpu(target), function, *args, **kwargs)
        except Crash as crash:
            if crash.stage not in _REFERENCE_STAGES:
                raise
            summary = f"the reference {target.reference} broke down, and not the engine: {crash.cause}"
            advice = f"Name another `reference`, or narrow the `inputs`, under {target.where()}."
            raise ReferenceCrash(summary, *crash.details, advice) from None
        if target.reference == target.onnx:
            self.moved_to_cpu[target.reference] = cause
        return answer

    def call_once(
        self, target: Target, function: Callable[Concatenate[Runner, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """The same, with any crash left to the caller."""
        # Modules and plugins stay in a process for good, where they would stand in for another engine's namesakes.
        if target.code and target.code != self._code:
            if self._code:
                self.close()
            self._code = target.code
        resource = Resource(Runner, _on_cpu(target) if target.reference in self.moved_to_cpu else target)
        return cast(R, self.request(target.engine, Request(function, args, kwargs, resource)))


def _on_cpu(target: Target) -> Target:
    return dataclasses.replace(target, settings=dataclasses.replace(target.settings, reference_device="cpu"))
