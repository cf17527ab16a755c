"""An ONNX Runtime session that takes and gives every dtype of the table."""

import contextlib
import functools
import io
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import ModelProto

from trtcheck.core import Array, dtypes
from trtcheck.core.errors import LoadError, RunError
from trtcheck.graph import model as models
from trtcheck.graph.widen import expose_as_float32

try:
    import onnxruntime
except ImportError as error:
    raise LoadError(f"ONNX Runtime cannot be imported ({error}). Run `pip install onnxruntime-gpu`.") from None

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4


def label(provider: str) -> str:
    return f"ONNX Runtime {onnxruntime.__version__}, {'CUDA provider, TF32 off' if provider == CUDA else 'CPU'}"


def _reason(error: Exception) -> str:
    """ONNX Runtime's message without its source paths and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"/\S+\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text.replace("Non-zero status code returned while running", "in the")[:500]


@functools.cache
def cuda_works() -> bool:
    """Whether the CUDA provider computes. It is listed as available on machines where it cannot start."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    with contextlib.suppress(ImportError):
        import torch  # It brings the CUDA libraries that the provider needs.

        if torch.version.cuda and not torch.cuda.is_available():
            return False
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> probe (float[1,1,2,2] x) => (float[1,1,1,1] y) { y = Conv(x, x) }'
    )
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = Session(model, Path("probe"), provider=CUDA)
        return session.provider == CUDA and session.run({"x": np.ones((1, 1, 2, 2), np.float32)})["y"].item() == 4
    except (LoadError, RunError):
        return False


class Session:
    """Takes over `model`. `names` renames the outputs, in order."""

    def __init__(
        self, model: ModelProto, path: Path, *, provider: str = CPU, optimize: bool = True, names: Sequence[str] = ()
    ) -> None:
        self._declared = [dtypes.find("onnx", value.type.tensor_type.elem_type) for value in model.graph.output]
        self._names = list(names) or [value.name for value in model.graph.output]
        self._renamed = expose_as_float32(model)
        self.inputs = {
            value.name: row.numpy
            for value in models.real_inputs(model.graph)
            if (row := dtypes.find("onnx", value.type.tensor_type.elem_type))
        }
        try:
            self._session = _open(model, provider, optimize)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            raise LoadError(f"{path}: ONNX Runtime cannot load this model: {_reason(error)}") from None
        self._session.disable_fallback()
        self.provider: str = self._session.get_providers()[0]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Inputs are cast to the model's dtypes."""
        feeds = {self._renamed.get(name, name): np.asarray(value) for name, value in inputs.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            feeds = {name: np.asarray(value, self.inputs.get(name), order="C") for name, value in feeds.items()}
        try:
            results = self._session.run(None, feeds)
        except Exception as error:
            raise RunError(_reason(error)) from None
        return {
            name: np.asarray(result, row.numpy if row else None)
            for name, row, result in zip(self._names, self._declared, results, strict=True)
        }


def _open(model: ModelProto, provider: str, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Several sessions take turns here, and a spinning pool would hold the cores from the next one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fused int8 kernels can saturate.
    options.enable_mem_pattern = False  # It keeps a plan for every shape it has seen.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif any(tensor.data_type == onnx.TensorProto.FLOAT16 for _, tensor in models.constants(model.graph)):
        # ONNX Runtime 1.32 crashes in its last passes on a float16 LSTM or GRU.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    cuda = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
    providers = [(CUDA, cuda), CPU] if provider == CUDA else [CPU]
    try:
        serialized = model.SerializeToString()
    except (ValueError, EncodeError):
        serialized = b""
    if 0 < len(serialized) < 2**31:
        return onnxruntime.InferenceSession(serialized, options, providers=providers)
    with tempfile.TemporaryDirectory(prefix="trtcheck-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "model.onnx"))
        onnx.save(model, path, save_as_external_data=True, location="weights")
        return onnxruntime.InferenceSession(path, options, providers=providers)
