"""A loaded plan: its tensors, its profiles, and contexts to run it."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcheck.config.settings import SPECIALIZATIONS
from trtcheck.core import dtypes, files
from trtcheck.core.errors import InputError, LoadError, RunError, suggest
from trtcheck.core.protocols import Closing
from trtcheck.core.specs import Bounds, Profile, Signature, TensorSpec, tightest
from trtcheck.runtimes.tensorrt.library import library

if TYPE_CHECKING:
    from trtcheck.runtimes.tensorrt.context import Context
    from trtcheck.runtimes.tensorrt.pool import Pool

_REBUILD = "Rebuild it here with `trtcheck build`."
# The first pattern that TensorRT's log matches gives the cause and the next step.
_CAUSES = {
    r"host (executable )?code|HostCodeAllowed": (
        "it holds host code, which would run on this machine. If you trust the file, set allow_host_code = true."
    ),
    r"plugin|creator": "it needs a plugin that is not loaded. List the library under `plugins`.",
    r"out of memory|OutOfMemory": "the GPU is out of memory. Free some and try again.",
    r"magic ?tag": (
        f"it is not a plan for this runtime; TensorRT and TensorRT-RTX cannot load each other's. {_REBUILD}"
    ),
    r"compute \d|compute capabilit|incompatible device|SM ?\d\d|architecture": (
        f"it was built for another GPU. {_REBUILD}"
    ),
    r"\bsize\b|truncat|end of (file|stream)": "it is truncated or damaged. Copy or build it again.",
    r"version": f"it was built by another version of TensorRT. {_REBUILD}",
}
_LAYER_PRECISIONS = {"int8": "Int8", "fp8": "FP8", "bf16": "BFloat16|BF16", "fp16": "Half|FP16"}


def open_gpu(index: int | None) -> Any:
    try:
        from trtcheck.devices import gpu
    except ImportError as error:
        raise LoadError(
            f"Running a plan needs torch, which cannot be imported ({error}). Run `pip install torch`."
        ) from None
    return gpu.Gpu(index)


def warm_up() -> None:
    """Import the libraries and start CUDA. Loading an engine will say what is wrong with them."""
    with contextlib.suppress(LoadError):
        library()
        open_gpu(None)


class Engine(Closing):
    """A TensorRT plan, loaded on a GPU.

    `plugins` are shared libraries, Python files or module names. `allow_host_code` lets a
    version-compatible plan run the code it carries. `kernel_specialization` is "lazy", "eager" or
    "none" on TensorRT-RTX, and has no effect on TensorRT.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        plugins: Iterable[str | os.PathLike[str]] = (),
        allow_host_code: bool = False,
        kernel_specialization: str | None = None,
        device: int | None = None,
    ) -> None:
        self.path = Path(path)
        if kernel_specialization not in (None, *SPECIALIZATIONS):
            hint = suggest(str(kernel_specialization), SPECIALIZATIONS)
            raise InputError(f"{kernel_specialization!r} is no kernel specialization. {hint}")
        self._specialization = kernel_specialization
        self._contexts: weakref.WeakSet[Context] = weakref.WeakSet()
        files.require_content(self.path)
        try:
            self._library = library()
            self._gpu = open_gpu(device)
            self.runtime = f"{self._library.version}, {self._gpu.name}"
            for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
                self._library.load_plugin(os.fspath(plugin))
            with self._gpu.current():
                self._load(allow_host_code)
            self._describe()
        except LoadError as error:
            raise LoadError(f"{self.path}: {error}") from error.__cause__

    def context(self, profile: int | Profile = 0) -> Context:
        """A new execution context, for one thread at a time."""
        from trtcheck.runtimes.tensorrt.context import Context

        return Context(self, profile)

    def pool(self, size: int) -> Pool:
        """Up to `size` contexts that any number of threads can share."""
        from trtcheck.runtimes.tensorrt.pool import Pool

        return Pool(self, size)

    def profile_for(self, shapes: Mapping[str, Sequence[int]]) -> Profile:
        """The tightest profile that takes these shapes. For a shape tensor, give its values."""
        return tightest(self.profiles, shapes)

    def close(self) -> None:
        """Free the engine and its contexts."""
        for context in list(self._contexts):
            context.close()
        self._handle: Any = None
        self._runtime: Any = None

    def _load(self, allow_host_code: bool) -> None:
        start, self._metadata = files.plan_prefix(self.path)
        try:
            with self._library.explained():
                self._runtime = self._library.trt.Runtime(self._library.logger)
                self._runtime.engine_host_code_allowed = allow_host_code
                with (
                    self.path.open("rb") as file,
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
                    memoryview(mapped)[start:] as plan,
                ):
                    self._handle = self._runtime.deserialize_cuda_engine(plan)
                if self._handle is None:
                    raise LoadError("")
        except LoadError as error:
            log = str(error)
            causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, log, re.IGNORECASE))
            cause = next(causes, f"it is damaged, or from another TensorRT version or GPU. {_REBUILD}")
            raise LoadError(f"{self.runtime} cannot load this plan: {cause}{log}") from None
        except TypeError as error:  # What the bindings raise when TensorRT returns no runtime.
            raise LoadError(f"{self._library.version} cannot start ({error}). Check the driver.") from None

    def _describe(self) -> None:
        from trtcheck.runtimes.tensorrt.layout import LAYOUTS

        trt, engine = self._library.trt, self._handle
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        indices = range(engine.num_optimization_profiles)
        inputs: dict[str, TensorSpec] = {}
        outputs: dict[str, TensorSpec] = {}
        self._layouts = {}
        for name in names:
            declared = engine.get_tensor_dtype(name).name
            if not (dtype := dtypes.find("tensorrt", declared)):
                raise LoadError(
                    f"{name!r} is {declared}, which trtcheck cannot pass in or out. "
                    f"Rebuild with one of {dtypes.SUPPORTED} at the engine's edge."
                )
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            is_shape = is_input and engine.is_shape_inference_io(name)
            spec = TensorSpec(name, dtype.name, tuple(engine.get_tensor_shape(name)), is_shape=is_shape)
            (inputs if is_input else outputs)[name] = spec
            for index in indices:
                layout = engine.get_tensor_format(name, index).name
                if layout not in LAYOUTS:
                    raise LoadError(
                        f"{name!r} has the layout {layout}, which trtcheck cannot convert. "
                        f"Rebuild with one of {', '.join(LAYOUTS)}."
                    )
                self._layouts[name, index] = LAYOUTS[layout]
        self._on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        # Aliasing came with TensorRT 10.15.
        can_alias = hasattr(engine, "get_aliased_input_tensor")
        aliases = {name: engine.get_aliased_input_tensor(name) for name in outputs if can_alias}
        self._aliases = {name: source for name, source in aliases.items() if source}
        self.signature = Signature(inputs, outputs)
        self.profiles = tuple(
            Profile(index, {name: self._bounds(spec, index) for name, spec in inputs.items()}, self.signature)
            for index in indices
        )

    def _bounds(self, spec: TensorSpec, index: int) -> Bounds:
        # The two calls take their arguments in opposite orders, whatever the keywords say.
        if spec.is_shape:
            corners = self._handle.get_tensor_profile_values(index, spec.name)
        elif spec.shape is not None and -1 not in spec.shape:
            corners = [spec.shape] * 3
        else:
            corners = self._handle.get_tensor_profile_shape(spec.name, index)
        if len(corners) != 3:
            raise LoadError(f"profile {index} gives no bounds for {spec.name!r}. {_REBUILD}")
        return Bounds(*(tuple(map(int, corner)) for corner in corners))

    def _new_handle(self, settled: bool) -> tuple[Any, Any]:
        """An execution context, and the runtime configuration that has to outlive it."""
        if self._handle is None:
            raise RunError(f"{self.path}: the engine is closed. Load it again.")
        config = None
        specialization = "eager" if settled and self._specialization != "none" else self._specialization
        if specialization and self._library.is_rtx:
            strategies = self._library.trt.DynamicShapesKernelSpecializationStrategy
            config = self._handle.create_runtime_config()
            strategy = getattr(strategies, specialization.upper())
            config.dynamic_shapes_kernel_specialization_strategy = strategy
            handle = self._handle.create_execution_context(config)
        else:
            handle = self._handle.create_execution_context()
        if handle is None:
            raise RunError(f"{self.path}: TensorRT could not create a context. Is the GPU's memory full?")
        return handle, config

    def _precisions(self) -> set[str]:
        """The reduced precisions that the plan shows. Layers tell only if built with detailed verbosity."""
        trt = self._library.trt
        exported = self._metadata.get("args")
        flags = exported if isinstance(exported, dict) else {}
        found = {precision for flag, precision in (("half", "fp16"), ("int8", "int8")) if flags.get(flag)}
        if self._handle.profiling_verbosity == trt.ProfilingVerbosity.DETAILED:
            inspector = self._handle.create_engine_inspector()
            layers = inspector.get_engine_information(trt.LayerInformationFormat.JSON) or ""
            for precision, words in _LAYER_PRECISIONS.items():
                if re.search(rf'Datatype"\s*:\s*"[^"]*\b({words})\b', layers):
                    found.add(precision)
        return found

    def _device_memory(self, profile: int) -> int:
        """The bytes of scratch memory that a context needs on this profile."""
        if hasattr(self._handle, "get_device_memory_size_for_profile_v2"):  # From TensorRT 10.1.
            return int(self._handle.get_device_memory_size_for_profile_v2(profile))
        return int(self._handle.device_memory_size)
