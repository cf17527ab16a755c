"""A plan as users and the checks see it: its tensors, its profiles, and contexts to run it."""

import contextlib
import functools
import os
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from trtcheck.config.settings import SPECIALIZATIONS
from trtcheck.core import Arithmetic, InputError, LoadError, Profile, files, suggest, tightest
from trtcheck.runtimes.device import open_gpu, open_gpu_with_torch
from trtcheck.runtimes.protocols import Cache, Runtime
from trtcheck.runtimes.tensorrt.context import Context
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.runtimes.tensorrt.plan import Plan
from trtcheck.runtimes.tensorrt.pool import Pool


def warm_up() -> None:
    """Import the libraries and start CUDA. Loading an engine will say what is wrong with them."""
    with contextlib.suppress(LoadError):
        library()
        open_gpu()


class Engine(Runtime):
    """A TensorRT plan, loaded on a GPU.

    `plugins` are shared libraries, Python files or module names. `allow_host_code` lets a
    version-compatible plan run the code it carries. `kernel_specialization` is "lazy", "eager" or
    "none" on TensorRT-RTX, and has no effect on TensorRT. `partly_written` names the outputs
    whose unwritten elements read as zero, and `modified` the inputs that the engine may write to.
    """

    _open_gpu = staticmethod(open_gpu_with_torch)

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        plugins: Iterable[str | os.PathLike[str]] = (),
        allow_host_code: bool = False,
        kernel_specialization: str | None = None,
        device: int | None = None,
        partly_written: Collection[str] = (),
        modified: Collection[str] = (),
    ) -> None:
        self.path = Path(path)
        if kernel_specialization not in (None, *SPECIALIZATIONS):
            hint = suggest(str(kernel_specialization), SPECIALIZATIONS)
            raise InputError(f"{kernel_specialization!r} is no kernel specialization. {hint}")
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        listed = [plugins] if isinstance(plugins, str | os.PathLike) else list(plugins)
        self._load = functools.partial(
            type(self),
            path,
            plugins=listed,
            allow_host_code=allow_host_code,
            kernel_specialization=kernel_specialization,
            device=device,
            partly_written=partly_written,
            modified=modified,
        )
        files.require_content(self.path)
        try:
            self._plan = plan = Plan(
                self.path,
                plugins=[os.fspath(plugin) for plugin in listed],
                allow_host_code=allow_host_code,
                specialization=kernel_specialization,
                partly_written=partly_written,
                modified=modified,
                open_gpu=functools.partial(self._open_gpu, device),
            )
        except LoadError as error:
            raise LoadError(f"{self.path}: {error.summary}", *error.details) from error.__cause__
        self.runtime, self.library, self.gpu = plan.runtime, plan.library.name, plan.gpu
        self.signature, self.profiles, self.has_cache = plan.signature, plan.profiles, plan.library.is_rtx
        self.facts = plan.facts()
        self.environment = {"tensorrt": plan.library.version, "gpu": plan.gpu.name}

    def context(self, profile: int | Profile = 0, *, settled: bool = False, cache: Cache = "none") -> Context:
        """A new execution context, for one thread at a time."""
        context = Context(self._plan, profile, settled=settled, cache=cache)
        self._contexts.add(context)
        return context

    def pool(self, size: int, *, cache: Cache = "none") -> Pool:
        """Up to `size` contexts that any number of threads can share."""
        return Pool(self._plan, functools.partial(self.context, cache=cache), size)

    def profile_for(self, shapes: Mapping[str, Sequence[int]]) -> Profile:
        """The tightest profile that takes these shapes. For a shape tensor, give its values."""
        return tightest(self.profiles, shapes)

    def close(self) -> None:
        """Free the engine and its contexts."""
        for context in list(self._contexts):
            context.close()
        self._plan.close()

    def loaded_again(self) -> "Engine":
        other = self._load()
        other._plan.caches["copy"] = self._plan.stored_kernels()  # noqa: SLF001
        return other

    def empty_cache(self) -> None:
        self._plan.caches.clear()

    def arithmetic(self) -> Arithmetic:
        return self._plan.arithmetic()

    def device_memory(self, profile: int) -> int:
        return self._plan.device_memory(profile)


class EngineWithoutTorch(Engine):
    """For the worker, where importing torch would take longer than most checks."""

    _open_gpu = staticmethod(open_gpu)

    def context(self, profile: int | Profile = 0, *, settled: bool = False, cache: Cache = "none") -> Context:
        # Only an engine that is the reference gets plain calls here, and what it leaves unwritten must not vary.
        self._plan.cleared = self.signature.outputs.keys() - self._plan.on_host
        return super().context(profile, settled=settled, cache=cache)
