"""An ONNX Runtime session that takes and gives every dtype of the table."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import ModelProto

from trtcheck.core import Array, LoadError, RunError, dtypes, files
from trtcheck.graph import model as models
from trtcheck.graph.weights import Weights, as_inputs, embed
from trtcheck.graph.widen import expose_as_float32
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.device.interface import Memory

try:
    import onnxruntime as onnxruntime
except ImportError as error:
    advice = "Install onnxruntime, or onnxruntime-gpu: on Jetson, a build for your JetPack."
    raise LoadError(f"ONNX Runtime cannot be imported ({error}). {advice}") from None

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL_ONLY = 4
# An optimized session folds and repacks constant weights, which is faster and takes several times their size.
_MOST_EMBEDDED = 128 << 20


def label(provider: str) -> str:
    return f"ONNX Runtime {onnxruntime.__version__}, {'CUDA provider, TF32 off' if provider == CUDA else 'CPU'}"


def _reason(error: Exception) -> str:
    """ONNX Runtime's message without its source paths and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"/\S+\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text.replace("Non-zero status code returned while running", "in the")[:500]


def input_dtypes(model: ModelProto) -> dict[str, np.dtype[Any]]:
    return {
        value.name: row.numpy
        for value in models.real_inputs(model.graph)
        if (row := dtypes.find("onnx", value.type.tensor_type.elem_type))
    }


class Inference:
    """Takes over `model`. `names` renames the outputs, in order. The `weights` are shared, not copied.

    With `threads` at 0 it uses every core, and at 1 only the caller's thread.
    """

    def __init__(
        self,
        model: ModelProto,
        path: Path,
        *,
        weights: Weights | None = None,
        provider: str = CPU,
        optimize: bool = True,
        names: Sequence[str] = (),
        threads: int = 0,
    ) -> None:
        self._declared = [dtypes.find("onnx", value.type.tensor_type.elem_type) for value in model.graph.output]
        self._names = list(names) or [value.name for value in model.graph.output]
        self._renamed = expose_as_float32(model)
        self.inputs = input_dtypes(model)
        weights = weights or {}
        try:
            options = _options(model, optimize)
            options.intra_op_num_threads = threads
            if optimize and sum(weight.array.nbytes for weight in weights.values()) <= _MOST_EMBEDDED:
                embed(model, weights)
                weights = {}
            self._weights = as_inputs(model, weights)
            if self._weights:  # By default all that depends on weights alone would be computed first, and held at once.
                options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            self._session = _open(model, options, provider)
            self.provider: str = self._session.get_providers()[0]
            if self.provider == CUDA:
                _upload(self._weights)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            lines = [f"{path}: ONNX Runtime cannot load this model: {_reason(error)}"]
            if re.search("not a registered function|No Op registered", str(error)):
                lines.append("If that is a plugin, define it under `operators`, or name another `reference`.")
            raise LoadError(*lines) from None
        self._session.disable_fallback()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Inputs are cast to the model's dtypes."""
        feeds = {self._renamed.get(name, name): np.asarray(value) for name, value in inputs.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            feeds = {name: np.asarray(value, self.inputs.get(name), order="C") for name, value in feeds.items()}
        try:
            results = self._results(feeds)
        except Exception as error:
            raise RunError(_reason(error)) from None
        return {
            name: np.asarray(result, row.numpy if row else None)
            for name, row, result in zip(self._names, self._declared, results, strict=True)
        }

    def _results(self, feeds: Mapping[str, Array]) -> Sequence[Any]:
        if self.provider != CUDA or not self._weights:
            weights = {name: weight.array for name, weight in self._weights.items()}
            return list(self._session.run(None, {**weights, **feeds}))
        binding = self._session.io_binding()
        for name, weight in self._weights.items():
            assert weight.on_gpu
            binding.bind_input(name, "cuda", 0, weight.array.dtype.type, weight.array.shape, weight.on_gpu.address)
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        for output in self._session.get_outputs():
            binding.bind_output(output.name)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu())


def _upload(weights: Weights) -> None:
    """All or none. Into memory of our own, since ONNX Runtime's would stay taken for the life of the process."""
    gpu, missing = open_gpu(0), [weight for weight in weights.values() if not weight.on_gpu]
    with gpu.current():
        stream, places = gpu.new_stream(), [gpu.reserve(weight.array.nbytes) for weight in missing]
        for weight, place in zip(missing, places, strict=True):
            gpu.copy(place, Memory.of(weight.array), stream)
            weight.on_gpu = place
        gpu.synchronize(stream)


def _options(model: ModelProto, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # Sessions, TensorRT's compiler and other workers share the cores. A spinning pool is then up to ten times slower.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fused int8 kernels can saturate.
    options.enable_mem_pattern = False  # It keeps a plan for every shape it has seen.
    # Reuse trusts the dimensions' names. In 1.30 planning it is also quadratic: 50 s for a probe of 12,000 nodes.
    options.enable_mem_reuse = False
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif any(tensor.data_type == onnx.TensorProto.FLOAT16 for _, tensor in models.constants(model.graph)):
        # ONNX Runtime 1.32 crashes in its last passes on a float16 LSTM or GRU.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return options


def _open(model: ModelProto, options: Any, provider: str) -> Any:
    cuda = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
    providers = [(CUDA, cuda), CPU] if provider == CUDA else [CPU]
    try:
        serialized = model.SerializeToString()
    except (ValueError, EncodeError):
        serialized = b""
    if 0 < len(serialized) < 2**31:
        return onnxruntime.InferenceSession(serialized, options, providers=providers)
    with files.temporary_folder() as folder:
        path = str(folder / "model.onnx")
        with files.using_temporary_space():
            onnx.save(model, path, save_as_external_data=True, location="weights")
        return onnxruntime.InferenceSession(path, options, providers=providers)
