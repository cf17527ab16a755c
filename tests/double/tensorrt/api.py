"""The double's engine and context.

A plan's header may hold Python source as `fault`. It runs after each computation, and may change the outputs. It has the
inputs and outputs as variables, and these:

    profile     the index of the context's profile
    history     this context's earlier calls, each with `profile`, `inputs` and `outputs`
    state       a dict that all of the engine's contexts share
    context     the execution context
    captured    the inputs that a CUDA graph was captured with, or None in a plain call
    warm        whether an earlier context has filled this one's runtime cache
    specializes whether kernel specialization is on
    compute     a function from inputs to the right outputs

It may set `refusal` to a line for the log, `unwritten[NAME]` to the places that stay unwritten, `milliseconds`, and
`layers` to the milliseconds of each layer by its name.
"""

import ctypes
import enum
import math
import os
import pickle
import time
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
from cuda.bindings import driver

from .layers import Layers
from .network import Network, Refusal

TensorIOMode = enum.Enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED NONE")
HardwareCompatibilityLevel = enum.Enum("HardwareCompatibilityLevel", "NONE AMPERE_PLUS SAME_COMPUTE_CAPABILITY")
LayerInformationFormat = enum.Enum("LayerInformationFormat", "ONELINE JSON")
EngineStat = enum.Enum("EngineStat", "TOTAL_WEIGHTS_SIZE STRIPPED_WEIGHTS_SIZE")
SerializationFlag = enum.Enum("SerializationFlag", "EXCLUDE_WEIGHTS EXCLUDE_LEAN_RUNTIME")
CREATORS = set()
AUXILIARY = 2  # The stream that writes data-dependent outputs. The driver hands out handles from 3 on.


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class IProfiler:
    pass


class IDebugListener:
    pass


class IOutputAllocator:
    pass


def offsets(layout, shape):
    """Where each element lies, by the formulas of TensorRT's manual, and how many places there are."""
    if layout == "LINEAR" or 0 in shape:
        return np.arange(math.prod(shape)).reshape(shape), math.prod(shape)
    vector = int("".join(filter(str.isdigit, layout)) or 1)
    axis = len(shape) - (4 if "D" in layout else 3)
    outer, channels, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    groups = (channels + vector - 1) // vector
    n, c, p = np.indices((outer, channels, inner))
    if layout.startswith("C"):
        places = ((n * groups + c // vector) * inner + p) * vector + c % vector
    else:
        places = (n * inner + p) * groups * vector + c
    return places.reshape(shape), outer * groups * vector * inner


def memory_at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


class ICudaEngine:
    def __init__(self, logger, header, model):
        self._logger, self._header, self._state = logger, header, {}
        exec(header.get("on_load", ""), {"os": os, "ctypes": ctypes, "time": time})
        self._network = Network(onnx.load_from_string(model))
        self._layers = Layers(onnx.load_from_string(model)) if header.get("twin") else None
        if self._layers:
            header["layers"] = self._layers.inspected()
        self._inputs, self._outputs = self._network.inputs, self._network.outputs
        self._specs = {**self._inputs, **self._outputs}
        fixed = {name: dict.fromkeys(("min", "opt", "max"), spec.shape) for name, spec in self._inputs.items()}
        self._profiles = [fixed | profile for profile in header["profiles"] or [{}]]
        self._output_shapes = {}
        self.num_io_tensors = len(self._specs)
        self.num_optimization_profiles = len(self._profiles)
        self._is_stripped = header.get("weights") in ("stripped", "excluded")
        detailed = "layers" in header
        self.profiling_verbosity = ProfilingVerbosity.DETAILED if detailed else ProfilingVerbosity.LAYER_NAMES_ONLY
        built = header.get("built", {})
        self.refittable = "REFIT" in built.get("flags", ())
        self.streamable_weights_size = 1024 * ("WEIGHT_STREAMING" in built.get("flags", ()))
        self.weight_streaming_budget_v2 = self.streamable_weights_size
        self.hardware_compatibility_level = HardwareCompatibilityLevel[
            built.get("hardware_compatibility_level", "NONE")
        ]
        self.num_aux_streams = self.tactic_sources = 0
        self._weight_bytes = header.get("weight_bytes", len(model))

    def get_tensor_name(self, index):
        return list(self._specs)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=self._header.get("dtypes", {}).get(name, self._specs[name].kind))

    def get_tensor_shape(self, name):
        return self._specs[name].shape

    def get_tensor_format(self, name, profile_index):
        return SimpleNamespace(name=self._header.get("formats", {}).get(name, "LINEAR"))

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self._specs[name].is_shape else TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return self._specs[name].is_shape

    def get_aliased_input_tensor(self, name):
        for node in self._network.nodes:
            if node.op_type == "TensorScatter" and name in node.output:
                return node.input[0]
        return None

    def get_tensor_profile_shape(self, name, profile_index):
        return [tuple(self._profiles[profile_index][name][corner]) for corner in ("min", "opt", "max")]

    def get_tensor_profile_values(self, name, profile_index):
        return self.get_tensor_profile_shape(profile_index, name)

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return self._header.get("memory", 1 << 20)

    def get_engine_stat(self, stat):
        if stat is EngineStat.TOTAL_WEIGHTS_SIZE:
            return self._weight_bytes
        return {"stripped": 1024, "excluded": 0}.get(self._header.get("weights"), -1)

    def get_weight_streaming_automatic_budget(self):
        return min(self.streamable_weights_size, self._header.get("room_for_weights", math.inf))

    def create_serialization_config(self):
        return SimpleNamespace(get_flag=lambda flag: flag is SerializationFlag.EXCLUDE_WEIGHTS and self._is_stripped)

    def create_engine_inspector(self):
        return SimpleNamespace(get_engine_information=lambda format: self._header["layers"])

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, config=None):
        exec(self._header.get("on_context", ""), {"os": os, "time": time, "cache": config and config.cache})
        if self.weight_streaming_budget_v2 > self.get_weight_streaming_automatic_budget():
            return self._logger.log(ILogger.Severity.ERROR, "OutOfMemory: the weights do not fit.")
        return IExecutionContext(self, config or RuntimeConfig())


class RuntimeCache:
    """Like the real one, it does not survive contexts that use it at the same time."""

    is_filled = False

    def __init__(self):
        self.kernels, self.contexts = {}, weakref.WeakSet()

    def serialize(self):
        return pickle.dumps((self.is_filled, self.kernels))

    def deserialize(self, data):
        self.is_filled, self.kernels = pickle.loads(data)


class RuntimeConfig:
    cache = dynamic_shapes_kernel_specialization_strategy = None

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class IExecutionContext:
    unfused_tensors_debug_state = False

    def __init__(self, engine, config):
        cache, self._specialization = config.cache, config.dynamic_shapes_kernel_specialization_strategy
        self._engine, self._cache, self._warm = engine, cache, bool(cache and cache.is_filled)
        if cache:
            assert not cache.contexts, "Another context has this cache."
            cache.contexts.add(self)
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._history = []
        self.active_optimization_profile, self.profiler = 0, None

    def _refuse(self, message):
        self._engine._logger.log(ILogger.Severity.ERROR, f"IExecutionContext: {message}")
        return False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.active_optimization_profile = profile_index
        self._shapes.clear()
        return True

    def set_debug_listener(self, listener):
        self._listener = listener
        return True

    def set_input_shape(self, name, shape):
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        if memory % 256:
            return self._refuse(f"The address of {name} is not aligned.")
        self._addresses[name] = memory
        return True

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def get_tensor_shape(self, name):
        return self._shapes.get(name, self._engine._specs[name].shape)

    def infer_shapes(self):
        engine = self._engine
        if missing := [name for name in engine._inputs if name not in self._shapes]:
            return missing
        values = {name: self._read(name) for name, spec in engine._inputs.items() if spec.is_shape}
        key = repr(([self._shapes[name] for name in engine._inputs], values))
        if key not in engine._output_shapes:
            try:
                results = self._on_blanks(values)
            except Refusal as error:
                self._refuse(f"Shape mismatch: {error}")
                raise RuntimeError("infer_shapes() failed.") from None
            engine._output_shapes[key] = {name: result.shape for name, result in results.items()}
        for name, shape in engine._output_shapes[key].items():
            self._shapes[name] = engine._outputs[name].shape if name in engine._network.data_dependent else shape
        return []

    def _on_blanks(self, values):
        """What lies on the device may not have arrived yet. Zeros suit an index, and ones a divisor."""

        def run(fill):
            blanks = {name: np.full(self._shapes[name], fill) for name in self._engine._inputs}
            return self._engine._network.run({**blanks, **values})

        if any(node.op_type == "Div" and node.input[1] in self._engine._inputs for node in self._engine._network.nodes):
            return run(1)  # An older ONNX Runtime dies of an integer division by zero.
        try:
            return run(0)
        except Refusal:
            return run(1)

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        for name in engine._specs:
            if not self._addresses.get(name) and name not in self._allocators:
                return self._refuse(f"No address or allocator is set for {name}.")
        stream = driver.STREAMS[stream_handle]
        is_captured = stream.captured is not None
        # A data-dependent shape makes TensorRT wait, and a refusal has to be known now.
        waits = engine._network.waits or self.unfused_tensors_debug_state
        if waits or ("refusal" in engine._header.get("fault", "") and not is_captured):
            try:
                stream.wait()
            except driver.Failure as failure:
                return self._refuse(failure.args[0].name)
            return self._compute(None)
        stream.add(self._later({name: self._read(name) for name in engine._inputs} if is_captured else None))
        return True

    def _later(self, captured):
        """The computation, on the shapes and addresses that are set now."""
        bound = dict(self._shapes), dict(self._addresses)

        def work():
            newer = self._shapes, self._addresses
            self._shapes, self._addresses = bound
            is_done = self._compute(captured)
            self._shapes, self._addresses = newer
            if not is_done:
                raise driver.Failure(driver.CUresult.CUDA_ERROR_LAUNCH_FAILURE)

        return work

    def _layout(self, name, shape):
        return offsets(self._engine.get_tensor_format(name, 0).name, shape)

    def _read(self, name):
        shape, dtype = self._shapes[name], self._engine._specs[name].dtype
        if self._engine.get_tensor_format(name, 0).name == "LINEAR":
            return memory_at(self._addresses[name], math.prod(shape), dtype).reshape(shape).copy()
        places, count = self._layout(name, shape)
        return memory_at(self._addresses[name], count, dtype)[places]

    def _compute(self, captured):
        engine = self._engine
        inputs = {name: self._read(name) for name in engine._inputs}
        try:
            outputs = engine._network.run(inputs)
        except Refusal as error:
            return self._refuse(str(error))
        if self.unfused_tensors_debug_state and engine._layers:
            engine._layers.hand_out(inputs, self._listener, TensorLocation.HOST, AUXILIARY)
        if engine._is_stripped:
            outputs = {name: np.zeros_like(value) for name, value in outputs.items()}
        scope = {
            "np": np, "os": os, "time": time, "ctypes": ctypes, "context": self, "history": self._history,
            "profile": self.active_optimization_profile, "state": engine._state, "captured": captured,
            "compute": engine._network.run, "unwritten": {}, "refusal": None, "milliseconds": 0.1,
            "warm": self._warm, "specializes": getattr(self._specialization, "name", "") != "NONE", "layers": None,
            **inputs, **{name: value.copy() for name, value in outputs.items()},
        }  # fmt: skip
        with np.errstate(all="ignore"):
            exec(engine._header.get("fault", ""), scope)
        self._history.append(SimpleNamespace(profile=self.active_optimization_profile, inputs=inputs, outputs=outputs))
        if self._cache:
            self._cache.is_filled = True
        layers = scope["layers"] or {"all": scope["milliseconds"]}
        driver.STATE.milliseconds += float(sum(layers.values()))
        for name, milliseconds in layers.items() if self.profiler else ():
            self.profiler.report_layer_time(name, milliseconds)
        if scope["refusal"]:
            return self._refuse(scope["refusal"])
        return all(self._write(name, np.asarray(scope[name]), scope["unwritten"].get(name)) for name in outputs)

    def _write(self, name, value, unwritten):
        dtype = self._engine._specs[name].dtype
        places, count = self._layout(name, value.shape)
        address = self._addresses.get(name)
        if name in self._allocators:
            size = -(-count * dtype.itemsize // 512) * 512
            try:
                address = self._allocators[name].reallocate_output_async(name, address, size, 512, AUXILIARY)
            except Exception:
                traceback.print_exc()
                address = 0
            if not address or address % 512:
                return self._refuse(f"The allocator of {name} gave no aligned memory.")
            self._allocators[name].notify_shape(name, value.shape)
            driver.STREAMS[AUXILIARY].wait()  # The write comes after whatever the allocator has queued there.
        written = np.ones(value.shape, bool)
        if unwritten is not None:
            written[unwritten] = False
        with np.errstate(all="ignore"):
            memory_at(address, count, dtype)[places[written]] = value.astype(dtype)[written]
        return True
