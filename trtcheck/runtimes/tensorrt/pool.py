"""Contexts that threads borrow and give back."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trtcheck.core import Closing, InputError, Profile, RunError, sizes_of, tightest
from trtcheck.runtimes.tensorrt.binding import convert
from trtcheck.runtimes.tensorrt.context import Context, Output
from trtcheck.runtimes.tensorrt.plan import Plan


class Pool(Closing):
    """Up to `size` contexts, each with its own stream, made as they are needed."""

    def __init__(self, plan: Plan, create: Callable[[int], Context], size: int) -> None:
        if size < 1:
            raise InputError(f"A pool of {size} contexts can run nothing. Pass a size of 1 or more.")
        self._plan, self._create, self._size = plan, create, size
        self._permits = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[Context] = []
        self._closed = False

    @contextmanager
    def context(self, profile: int | Profile = 0, *, timeout: float | None = None) -> Iterator[Context]:
        """Borrow a context set to `profile`, waiting up to `timeout` seconds for a free one."""
        if not self._permits.acquire(timeout=timeout):
            raise TimeoutError(f"All {self._size} contexts stayed busy for {timeout} s. Use a larger pool.")
        context = None
        try:
            context = self._take(profile.index if isinstance(profile, Profile) else profile)
            context.set_profile(profile)
            yield context
        finally:
            if context:
                self._give_back(context)
            self._permits.release()

    def run(self, inputs: Mapping[str, Any], *, cast: bool = False, output: Output = "numpy") -> dict[str, Any]:
        """Run on a free context, with the tightest profile for these inputs."""
        with self._plan.working():
            tensors = convert(self._plan, inputs, cast=cast)
        with self.context(tightest(self._plan.profiles, sizes_of(self._plan.signature, tensors))) as context:
            return context.run(tensors, output=output)

    def close(self) -> None:
        """Free the idle contexts now, and each borrowed one when it comes back."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def _take(self, profile: int) -> Context:
        with self._lock:
            if self._closed:
                raise RunError("The pool is closed. Get a new one from Engine.pool().")
            self._idle = [context for context in self._idle if not context.is_closed]
            if not self._idle:
                return self._create(profile)
            # Switching profile is slow, so a context that is already there goes first.
            self._idle.sort(key=lambda context: context.profile.index == profile)
            return self._idle.pop()

    def _give_back(self, context: Context) -> None:
        with self._lock:
            if self._closed:
                context.close()
            else:
                self._idle.append(context)
