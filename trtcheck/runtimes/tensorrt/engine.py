"""A plan as users and the checks see it, with the contexts that run it and the pools that lend them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from trtcheck.core import Closing, InputError, LoadError, Profile, RunError, sizes_of, tightest
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.protocols import Cache, Inputs
from trtcheck.runtimes.tensorrt.binding import convert
from trtcheck.runtimes.tensorrt.context import Context, Output
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.runtimes.tensorrt.plan import Plan


def warm_up() -> None:
    """Imports the libraries and starts CUDA. Loading an engine will say what is wrong with them."""
    with suppress(LoadError):
        library()
        open_gpu()


class Engine(Plan):
    """A TensorRT plan, loaded on a GPU.

    `plugins` are shared libraries, Python files or module names. `allow_host_code` lets a
    version-compatible plan run the code it carries. `kernel_specialization` is "lazy", "eager" or
    "none" on TensorRT-RTX, and has no effect on TensorRT. `partly_written` names the outputs
    whose unwritten elements read as zero, and `modified` the inputs that the engine may write to.
    """

    def context(self, profile: int | Profile = 0, *, settled: bool = False, cache: Cache = "none") -> Context:
        """Gives a new execution context, for one thread at a time."""
        context = Context(self, profile, settled=settled, cache=cache)
        self._contexts.add(context)
        return context

    def pool(self, size: int) -> "Pool":
        """Gives up to `size` contexts that any number of threads can share."""
        return Pool(self, size)

    def profile_for(self, shapes: Mapping[str, Sequence[int]]) -> Profile:
        """Gives the tightest profile that takes these shapes. For a shape tensor, give its values."""
        return tightest(self.profiles, shapes)


class EngineWithoutTorch(Engine):
    """The worker has this one, since importing torch would take longer than most checks."""

    _open_gpu = staticmethod(open_gpu)
    # Only an engine that is the reference gets plain calls there, and what it leaves unwritten must not vary.
    _clears_every_output = True


class Pool(Closing):
    """Holds up to `size` contexts, each with its own stream, and makes them as they are needed."""

    def __init__(self, engine: Engine, size: int) -> None:
        if size < 1:
            raise InputError(f"A pool of {size} contexts can run nothing. Pass a size of 1 or more.")
        self._engine, self._size = engine, size
        self._permits = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[Context] = []
        self._closed = False

    @contextmanager
    def context(self, profile: int | Profile = 0, *, timeout: float | None = None) -> Iterator[Context]:
        """Lends a context that is set to `profile`, waiting up to `timeout` seconds for a free one."""
        if not self._permits.acquire(timeout=timeout):
            raise TimeoutError(f"All {self._size} contexts stayed busy for {timeout} s. Use a larger pool.")
        context = None
        try:
            context = self._take(profile.index if isinstance(profile, Profile) else profile)
            context.set_profile(profile)
            yield context
        finally:
            with self._lock:
                if context and self._closed:
                    context.close()
                elif context:
                    self._idle.append(context)
            self._permits.release()

    def run(self, inputs: Inputs, *, cast: bool = False, output: Output = "numpy") -> dict[str, Any]:
        """Runs on a free context, with the tightest profile for these inputs."""
        engine = self._engine
        with engine.working():
            tensors = convert(engine, inputs, cast=cast)
        with self.context(engine.profile_for(sizes_of(engine.signature, tensors))) as context:
            return context.run(tensors, output=output)

    def close(self) -> None:
        """Frees the idle contexts now, and each borrowed one when it comes back."""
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
                return self._engine.context(profile)
            # Switching profile is slow, so a context that is already there goes first.
            self._idle.sort(key=lambda context: context.profile.index == profile)
            return self._idle.pop()
