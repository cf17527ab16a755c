"""A deserialized plan: its tensors, their layouts and its profiles."""

import mmap
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtcheck.core import (
    Arithmetic,
    Bounds,
    LoadError,
    PlanFacts,
    Profile,
    RunError,
    Signature,
    TensorSpec,
    dtypes,
    files,
)
from trtcheck.runtimes.device.interface import Device
from trtcheck.runtimes.protocols import Cache
from trtcheck.runtimes.tensorrt.flags import COMPATIBILITY
from trtcheck.runtimes.tensorrt.inspector import shown_by
from trtcheck.runtimes.tensorrt.layout import LAYOUTS
from trtcheck.runtimes.tensorrt.library import library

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


class Plan:
    """What the parts of the runner share. Users see `Engine`."""

    def __init__(
        self,
        path: Path,
        *,
        plugins: Iterable[str],
        allow_host_code: bool,
        specialization: str | None,
        partly_written: Collection[str],
        modified: Collection[str],
        open_gpu: Callable[[], Device],
    ) -> None:
        self.path, self._specialization = path, specialization
        self.library = library()
        self.gpu = open_gpu()
        self.caches: dict[Cache, Any] = {}
        self.runtime = f"{self.library.version}, {self.gpu.name}"
        for plugin in plugins:
            self.library.load_plugin(plugin)
        with self.gpu.current():
            self._load(allow_host_code)
            if self._is_stripped():
                self.close()
                raise LoadError(_STRIPPED)
            # By default every weight goes to the GPU, whether it fits or not. This budget came with TensorRT 10.1.
            has_budget = hasattr(self.handle, "get_weight_streaming_automatic_budget")
            if has_budget and self.handle.streamable_weights_size > 0:
                self.handle.weight_streaming_budget_v2 = self.handle.get_weight_streaming_automatic_budget()
        self._describe()
        self.partly_written, self.modified = partly_written, {*modified, *self.aliases.values()}
        self.cleared = set(partly_written) - self.on_host
        """The outputs that start out as zeros in a call that is neither guarded nor timed."""

    def close(self) -> None:
        with self.freeing():
            self.caches.clear()
            self.handle: Any = None
            self._runtime: Any = None

    @contextmanager
    def freeing(self) -> Iterator[None]:
        """TensorRT frees memory on the current GPU. After a CUDA fault, the caller has already had its error."""
        with suppress(RuntimeError), self.gpu.current():
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """Make the plan's GPU current, and explain an error with what TensorRT logged meanwhile."""
        with self.library.explained():
            try:
                with self.gpu.current():
                    yield
            except RuntimeError as error:
                raise RunError(str(error).strip().partition("\n")[0]) from error

    def _load(self, allow_host_code: bool) -> None:
        start, self._metadata = files.plan_prefix(self.path)
        try:
            with self.library.explained():
                self._runtime = self.library.trt.Runtime(self.library.logger)
                self._runtime.engine_host_code_allowed = allow_host_code
                with (
                    self.path.open("rb") as file,
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
                    memoryview(mapped)[start:] as plan,
                ):
                    self.handle = self._runtime.deserialize_cuda_engine(plan)
                if self.handle is None:
                    raise LoadError("")
        except LoadError as error:
            log = "\n".join(error.details)
            causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, log, re.IGNORECASE))
            cause = next(causes, f"it is damaged, or from another TensorRT version or GPU. {_REBUILD}")
            raise LoadError(f"{self.runtime} cannot load this plan: {cause}", *error.details) from None
        except TypeError as error:  # What the bindings raise when TensorRT returns no runtime.
            raise LoadError(f"{self.library.version} cannot start ({error}). Check the driver.") from None

    def _is_stripped(self) -> bool:
        """Such a plan loads and runs with no complaint. `refittable` does not tell, as a whole plan can be that too."""
        if (stripped := self._stat("STRIPPED_WEIGHTS_SIZE")) is not None:
            return stripped >= 0
        # A stripped plan is by default saved again as it came.
        saving = self.handle.create_serialization_config()
        return bool(saving and saving.get_flag(self.library.trt.SerializationFlag.EXCLUDE_WEIGHTS))

    def _describe(self) -> None:
        trt, engine = self.library.trt, self.handle
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        indices = range(engine.num_optimization_profiles)
        inputs: dict[str, TensorSpec] = {}
        outputs: dict[str, TensorSpec] = {}
        self.layouts = {}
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
                self.layouts[name, index] = LAYOUTS[layout]
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        # Aliasing came with TensorRT 10.15.
        can_alias = hasattr(engine, "get_aliased_input_tensor")
        aliases = {name: engine.get_aliased_input_tensor(name) for name in outputs if can_alias}
        self.aliases = {name: source for name, source in aliases.items() if source}
        self.signature = Signature(inputs, outputs)
        self.profiles = tuple(
            Profile(index, {name: self._bounds(spec, index) for name, spec in inputs.items()}, self.signature)
            for index in indices
        )

    def _bounds(self, spec: TensorSpec, index: int) -> Bounds:
        # The two calls take their arguments in opposite orders, whatever the keywords say.
        if spec.is_shape:
            corners = self.handle.get_tensor_profile_values(index, spec.name)
        elif spec.shape is not None and -1 not in spec.shape:
            corners = [spec.shape] * 3
        else:
            corners = self.handle.get_tensor_profile_shape(spec.name, index)
        if len(corners) != 3:
            raise LoadError(f"profile {index} gives no bounds for {spec.name!r}. {_REBUILD}")
        return Bounds(*(tuple(map(int, corner)) for corner in corners))

    def create_context(self, *, settled: bool, cache: Cache) -> tuple[Any, Any]:
        """An execution context, and what has to outlive it."""
        if self.handle is None:
            raise RunError(f"{self.path}: the engine is closed. Load it again.")
        config = kernels = None
        specialization = "eager" if settled and self._specialization != "none" else self._specialization
        if self.library.is_rtx and (specialization or cache != "none"):
            config = self.handle.create_runtime_config()
            if specialization:
                strategies = self.library.trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, specialization.upper())
            kernels = None if cache == "none" else self._attach(config, cache)
            handle = self.handle.create_execution_context(config)
        else:
            handle = self.handle.create_execution_context()
        if handle is None:
            raise RunError(f"{self.path}: TensorRT could not create a context. Is the GPU's memory full?")
        return handle, (config, kernels)

    def stored_kernels(self) -> bytes:
        """Those of the shared cache, for a copy of it."""
        if "copy" not in self.caches and (shared := self.caches.get("shared")):
            self.caches["copy"] = bytes(shared.serialize() or b"")
        return bytes(self.caches.get("copy", b""))

    def _attach(self, config: Any, cache: Cache) -> Any:
        if cache == "copy":
            kernels = config.create_runtime_cache()
            if stored := self.stored_kernels():
                kernels.deserialize(stored)  # If either fails, it only compiles more.
        else:
            self.caches.pop("copy", None)
            kernels = self.caches[cache] = self.caches.get(cache) or config.create_runtime_cache()
        if not config.set_runtime_cache(kernels):
            raise RunError(f"{self.path}: TensorRT refused a runtime cache.")
        return kernels

    def arithmetic(self) -> Arithmetic:
        return shown_by(self._metadata, self.inspected())

    def inspected(self, context: Any = None) -> str:
        """The inspector's JSON, for the context's profile. It tells something only at detailed verbosity."""
        trt = self.library.trt
        if self.handle.profiling_verbosity != trt.ProfilingVerbosity.DETAILED:
            return ""
        inspector = self.handle.create_engine_inspector()
        if context is not None:
            inspector.execution_context = context
        return inspector.get_engine_information(trt.LayerInformationFormat.JSON) or ""

    def facts(self) -> PlanFacts:
        engine, flags = self.handle, {}
        if (verbosity := engine.profiling_verbosity.name) != "LAYER_NAMES_ONLY":
            flags["--profilingVerbosity"] = verbosity.lower()
        for text, level in COMPATIBILITY.items():
            if engine.hardware_compatibility_level.name == level != "NONE":
                flags["--hardwareCompatibilityLevel"] = text
        flags |= {"--refit": ""} if engine.refittable else {}
        flags |= {"--allowWeightStreaming": ""} if engine.streamable_weights_size > 0 else {}
        tensors = (*self.signature.inputs, *self.signature.outputs)
        layouts = {name: engine.get_tensor_format(name, 0).name for name in tensors}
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
        return int(self.handle.get_engine_stat(getattr(self.library.trt.EngineStat, name)))

    def device_memory(self, profile: int) -> int:
        """The bytes of scratch memory that a context needs on this profile."""
        if hasattr(self.handle, "get_device_memory_size_for_profile_v2"):  # From TensorRT 10.1.
            return int(self.handle.get_device_memory_size_for_profile_v2(profile))
        return int(self.handle.device_memory_size)
