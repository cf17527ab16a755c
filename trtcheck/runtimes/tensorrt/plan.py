"""A deserialized plan: its tensors, their layouts, its profiles and its runtime caches."""

import copy
import mmap
import os
import re
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtcheck.config.settings import SPECIALIZATIONS
from trtcheck.core import (
    Arithmetic,
    Bounds,
    Closing,
    InputError,
    LoadError,
    PlanFacts,
    Profile,
    RunError,
    Signature,
    TensorSpec,
    dtypes,
    files,
    suggest,
)
from trtcheck.runtimes.device import open_gpu_with_torch
from trtcheck.runtimes.device.gpu import Device
from trtcheck.runtimes.protocols import Cache, Runtime
from trtcheck.runtimes.tensorrt.flags import COMPATIBILITY
from trtcheck.runtimes.tensorrt.inspector import shown_by
from trtcheck.runtimes.tensorrt.layout import LAYOUTS
from trtcheck.runtimes.tensorrt.library import library, load_plugin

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
_STRIPPED = (
    "this plan is weight-stripped, so its outputs mean nothing until it is refitted. "
    "Refit it from its ONNX file and save it without EXCLUDE_WEIGHTS, or build it without --stripWeights (STRIP_PLAN)."
)


class Plan(Runtime):
    """This is the part of `Engine` that its contexts rely on."""

    gpu: Device
    _open_gpu = staticmethod(open_gpu_with_torch)
    _clears_every_output = False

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
        if kernel_specialization not in (None, *SPECIALIZATIONS):
            hint = suggest(str(kernel_specialization), SPECIALIZATIONS)
            raise InputError(f"{kernel_specialization!r} is no kernel specialization. {hint}")
        self.path = Path(path)
        self.specialization = kernel_specialization
        self.partly_written = partly_written
        self.modified = modified
        self._plugins = [plugins] if isinstance(plugins, str | os.PathLike) else list(plugins)
        self._allow_host_code = allow_host_code
        self._device = device
        self._load()

    def close(self) -> None:
        """Frees the engine and its contexts."""
        for context in list(self._contexts):
            context.close()
        with self.freeing():
            self.caches.clear()
            self.handle: Any = None
            self._runtime: Any = None

    def loaded_again(self) -> Runtime:
        other = copy.copy(self)
        other._load()  # noqa: SLF001
        other.caches["copy"] = self._stored_kernels()
        return other

    def empty_cache(self) -> None:
        self.caches.clear()

    def arithmetic(self) -> Arithmetic:
        return shown_by(self._metadata, self.inspected())

    def device_memory(self, profile: int) -> int:
        if hasattr(self.handle, "get_device_memory_size_for_profile_v2"):  # From TensorRT 10.1.
            return int(self.handle.get_device_memory_size_for_profile_v2(profile))
        return int(self.handle.device_memory_size)

    @contextmanager
    def freeing(self) -> Iterator[None]:
        """TensorRT frees memory on the current GPU. After a CUDA fault, the caller has already had its error."""
        with suppress(RuntimeError), self.gpu.current():
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """Makes the plan's GPU current, and explains an error with what TensorRT logged meanwhile."""
        with library().explained():
            try:
                with self.gpu.current():
                    yield
            except RuntimeError as error:
                raise RunError(str(error).strip().partition("\n")[0]) from error

    def inspected(self, context: Any = None) -> str:
        """Gives the inspector's JSON, for the context's profile. It tells something only at detailed verbosity."""
        trt = library().trt
        if self.handle.profiling_verbosity != trt.ProfilingVerbosity.DETAILED:
            return ""
        inspector = self.handle.create_engine_inspector()
        if context is not None:
            inspector.execution_context = context
        return inspector.get_engine_information(trt.LayerInformationFormat.JSON) or ""

    def attach_cache(self, config: Any, cache: Cache) -> Any:
        """Sets a runtime cache in a context's configuration, and gives it."""
        if cache == "copy":
            kernels = config.create_runtime_cache()
            if stored := self._stored_kernels():
                kernels.deserialize(stored)  # If either fails, it only compiles more.
        else:
            self.caches.pop("copy", None)
            kernels = self.caches[cache] = self.caches.get(cache) or config.create_runtime_cache()
        if not config.set_runtime_cache(kernels):
            raise RunError(f"{self.path}: TensorRT refused a runtime cache.")
        return kernels

    def _stored_kernels(self) -> Any:
        """Gives the bytes of the shared cache, for a copy of it."""
        shared = self.caches.get("shared")
        if "copy" not in self.caches and shared:
            self.caches["copy"] = bytes(shared.serialize() or b"")
        return self.caches.get("copy", b"")

    def _load(self) -> None:
        files.require_content(self.path)
        self.caches: dict[Cache, Any] = {}
        self._contexts: weakref.WeakSet[Closing] = weakref.WeakSet()
        try:
            found = library()
            self.gpu = self._open_gpu(self._device)
            self.library, self.has_cache = found.name, found.is_rtx
            self.runtime = f"{found.version}, {self.gpu.name}"
            self.environment = {"tensorrt": found.version, "gpu": self.gpu.name}
            for plugin in self._plugins:
                load_plugin(os.fspath(plugin))
            with self.gpu.current():
                self._deserialize()
                self._prepare_weights()
            self._describe()
        except LoadError as error:
            raise LoadError(f"{self.path}: {error.summary}", *error.details) from error.__cause__
        self.facts = self._facts()

    def _deserialize(self) -> None:
        start, self._metadata = files.plan_prefix(self.path)
        found = library()
        position = found.log_position()
        try:
            self._runtime = found.trt.Runtime(found.logger)
            self._runtime.engine_host_code_allowed = self._allow_host_code
            with (
                self.path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
                memoryview(mapped)[start:] as plan,
            ):
                self.handle = self._runtime.deserialize_cuda_engine(plan)
        except TypeError as error:  # The bindings raise this when TensorRT returns no runtime.
            raise LoadError(f"{found.version} cannot start ({error}). Check the driver.") from None
        if self.handle is None:
            log = found.logged_since(position)
            causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, "\n".join(log), re.IGNORECASE))
            cause = next(causes, f"it is damaged, or from another TensorRT version or GPU. {_REBUILD}")
            raise LoadError(f"{self.runtime} cannot load this plan: {cause}", *log)

    def _prepare_weights(self) -> None:
        if self._is_stripped():
            self.close()
            raise LoadError(_STRIPPED)
        # By default every weight goes to the GPU, whether it fits or not. This budget came with TensorRT 10.1.
        engine = self.handle
        if hasattr(engine, "get_weight_streaming_automatic_budget") and engine.streamable_weights_size > 0:
            engine.weight_streaming_budget_v2 = engine.get_weight_streaming_automatic_budget()

    def _is_stripped(self) -> bool:
        """Such a plan loads and runs with no complaint. `refittable` does not tell, as a whole plan can be that too."""
        stripped = self._stat("STRIPPED_WEIGHTS_SIZE")
        if stripped is not None:
            return stripped >= 0
        # A stripped plan is by default saved again as it came.
        saving = self.handle.create_serialization_config()
        return bool(saving and saving.get_flag(library().trt.SerializationFlag.EXCLUDE_WEIGHTS))

    def _describe(self) -> None:
        trt, engine = library().trt, self.handle
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        indices = range(engine.num_optimization_profiles)
        inputs: dict[str, TensorSpec] = {}
        outputs: dict[str, TensorSpec] = {}
        self.layouts = {}
        for name in names:
            declared = engine.get_tensor_dtype(name).name
            dtype = dtypes.find("tensorrt", declared)
            if not dtype:
                raise LoadError(
                    f"{name!r} is {declared}, which trtcheck cannot pass in or out. "
                    f"Rebuild with one of {dtypes.SUPPORTED} at the engine's edge."
                )
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            is_shape = is_input and engine.is_shape_inference_io(name)
            side = inputs if is_input else outputs
            side[name] = TensorSpec(name, dtype.name, tuple(engine.get_tensor_shape(name)), is_shape=is_shape)
            for index in indices:
                layout = engine.get_tensor_format(name, index).name
                if layout not in LAYOUTS:
                    raise LoadError(
                        f"{name!r} has the layout {layout}, which trtcheck cannot convert. "
                        f"Rebuild with one of {', '.join(LAYOUTS)}."
                    )
                self.layouts[name, index] = LAYOUTS[layout]
        self.signature = Signature(inputs, outputs)
        self.specs = inputs | outputs
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.cleared = set(outputs if self._clears_every_output else self.partly_written) - self.on_host
        """These outputs start out as zeros in a call that is neither guarded nor timed."""
        self.aliases = {}
        if hasattr(engine, "get_aliased_input_tensor"):  # From TensorRT 10.15.
            self.aliases = {name: source for name in outputs if (source := engine.get_aliased_input_tensor(name))}
        self.profiles = tuple(
            Profile(index, {name: self._bounds(spec, index) for name, spec in inputs.items()}, self.signature)
            for index in indices
        )

    def _bounds(self, spec: TensorSpec, index: int) -> Bounds:
        # The two calls take their arguments in opposite orders, whatever the keywords say.
        if spec.is_shape:
            corners = self.handle.get_tensor_profile_values(index, spec.name)
        elif spec.shape and -1 in spec.shape:
            corners = self.handle.get_tensor_profile_shape(spec.name, index)
        else:
            corners = [spec.shape] * 3
        if len(corners) != 3:
            raise LoadError(f"profile {index} gives no bounds for {spec.name!r}. {_REBUILD}")
        return Bounds(*(tuple(map(int, corner)) for corner in corners))

    def _facts(self) -> PlanFacts:
        engine = self.handle
        flags = {}
        verbosity = engine.profiling_verbosity.name
        if verbosity != "LAYER_NAMES_ONLY":
            flags["--profilingVerbosity"] = verbosity.lower()
        for text, level in COMPATIBILITY.items():
            if engine.hardware_compatibility_level.name == level != "NONE":
                flags["--hardwareCompatibilityLevel"] = text
        if engine.refittable:
            flags["--refit"] = ""
        if engine.streamable_weights_size > 0:
            flags["--allowWeightStreaming"] = ""
        layouts = {name: engine.get_tensor_format(name, 0).name for name in self.specs}
        return PlanFacts(
            file_bytes=self.path.stat().st_size,
            weight_bytes=self._stat("TOTAL_WEIGHTS_SIZE"),
            flags=flags,
            layouts={name: layout for name, layout in layouts.items() if layout != "LINEAR"},
            aux_streams=engine.num_aux_streams,
            tactic_sources=engine.tactic_sources,
        )

    def _stat(self, name: str) -> int | None:
        if not hasattr(self.handle, "get_engine_stat"):  # From TensorRT 10.14.
            return None
        return int(self.handle.get_engine_stat(getattr(library().trt.EngineStat, name)))
