"""A stand-in for TensorRT's runtime that works on host memory and computes with ONNX Runtime.

It keeps the real one's traps: calls that return False, a shape outside the profile that is
accepted, a request for zero bytes, swapped keyword names. The contract tests hold it to the real one.
Its streams are those of the driver's double in cuda/.
"""

import enum
import json
import os

from .api import (  # noqa: F401
    CREATORS,
    EngineStat,
    HardwareCompatibilityLevel,
    ICudaEngine,
    IDebugListener,
    IExecutionContext,
    ILogger,
    IOutputAllocator,
    IProfiler,
    LayerInformationFormat,
    ProfilingVerbosity,
    SerializationFlag,
    TensorIOMode,
    TensorLocation,
)
from .builder import Builder, MemoryPoolType, NetworkDefinitionCreationFlag, OnnxParser, TensorFormat  # noqa: F401

__version__ = os.environ.get("DOUBLE_VERSION", "10.16.0.double")
MAGIC = b"DBLE"

_FLAGS = "TF32 REFIT SPARSE_WEIGHTS STRIP_PLAN VERSION_COMPATIBLE WEIGHT_STREAMING"
BuilderFlag = enum.Enum("BuilderFlag", _FLAGS + " FP16 BF16 INT8" * __version__.startswith("10."))


def init_libnvinfer_plugins(logger, namespace):
    return True


class _Registry:
    def load_library(self, plugin_path):
        CREATORS.add(os.path.basename(plugin_path))  # noqa: PTH119
        return object()


def get_plugin_registry():
    return _Registry()


class Runtime:
    def __init__(self, logger):
        self.logger = logger
        self.engine_host_code_allowed = False

    def deserialize_cuda_engine(self, serialized_engine):
        data = bytes(serialized_engine)
        if data[:4] != MAGIC:
            return self._refuse("Serialization assertion header.magicTag == kEXPECTED_MAGIC_TAG failed.")
        if len(data) != int.from_bytes(data[4:12], "little"):
            return self._refuse("Serialization assertion header.size == blobSize failed.")
        text, _, model = data[12:].partition(b"\0")
        header = json.loads(text)
        if header.get("version", __version__) != __version__:
            return self._refuse("The engine plan file is not compatible with this version of TensorRT.")
        if header.get("other_gpu"):
            return self._refuse("The engine plan file is generated on an incompatible device, expecting compute 9.0")
        if header.get("host_code") and not self.engine_host_code_allowed:
            return self._refuse("Engine has host executable code, but setEngineHostCodeAllowed() is false.")
        if header.get("plugin") and header["plugin"] not in CREATORS:
            return self._refuse(f"Cannot find plugin: {header['plugin']}, version: 1")
        return ICudaEngine(self.logger, header, model)

    def _refuse(self, message):
        self.logger.log(ILogger.Severity.ERROR, f"IRuntime::deserializeCudaEngine: {message}")


class Logger(ILogger):
    WARNING = ILogger.Severity.WARNING

    def __init__(self, min_severity):
        pass

    def log(self, severity, message):
        print(message)
