"""ONNX Runtime sessions that take and give every dtype of the table, and that can call the user's operators."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import EncodeError

from trtcheck.core import DTYPES, Array, LoadError, RunError, Tensors, dtypes, extensions, files, nearby
from trtcheck.graph import cut, protobuf
from trtcheck.graph.retype import cast_edges
from trtcheck.graph.values import PYTHON, array_of, attributes_of, dtype_of, names_of, real_inputs, spec_of
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.device.gpu import Memory

try:
    import onnxruntime as onnxruntime
except ImportError as error:
    advice = "Install onnxruntime, or onnxruntime-gpu: on Jetson, a build for your JetPack."
    raise LoadError(f"ONNX Runtime cannot be imported ({error}). {advice}") from None

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL_ONLY = 4
_ON_GPU = "trtcheck.on_gpu"  # Under this key a weight keeps its copy there, once a session has needed one.
# An optimized session folds and repacks constant weights, which is faster and takes several times their size.
_MOST_EMBEDDED = 128 << 20
_Step = Callable[[Tensors], Tensors]


def label(provider: str) -> str:
    return f"ONNX Runtime {onnxruntime.__version__}, {'CUDA provider, TF32 off' if provider == CUDA else 'CPU'}"


def _reason(error: Exception) -> str:
    """Gives ONNX Runtime's message without its source paths and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"/\S+\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text.replace("Non-zero status code returned while running", "in the")[:500]


def _input_dtypes(model: ir.Model) -> dict[str, np.dtype[Any]]:
    specs = map(spec_of, real_inputs(model))
    return {spec.name: spec.numpy for spec in specs if spec.dtype in DTYPES}


class Inference:
    """`names` renames the model's outputs, in order. Its weights are shared, and not copied.

    With `threads` at 0 it uses every core, and at 1 only the caller's thread.
    """

    def __init__(
        self,
        model: ir.Model,
        path: Path,
        *,
        provider: str = CPU,
        optimize: bool = True,
        names: Sequence[str] = (),
        threads: int = 0,
    ) -> None:
        self._declared = [DTYPES.get(dtype_of(value)) for value in model.graph.outputs]
        self._names = list(names) or names_of(model.graph.outputs)
        edges = (*real_inputs(model), *model.graph.outputs)
        # NumPy has no name for these that ONNX Runtime knows.
        if foreign := names_of(value for value in edges if dtype_of(value) in ("bfloat16", "fp8")):
            model = model.clone()
            cast_edges(model, dict.fromkeys(foreign, "float32"))
        self.inputs = _input_dtypes(model)
        fed = protobuf.weights_of(model)
        if optimize and sum(array_of(value).nbytes for value in fed) <= _MOST_EMBEDDED:
            fed = []
        self._weights = {str(value.name): cast(ir.TensorProtocol, value.const_value) for value in fed}
        try:
            options = _options()
            options.intra_op_num_threads = threads
            if not optimize:
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            if fed:  # By default all that depends on weights alone would be computed first, and held at once.
                options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            self._session = _open(protobuf.serialized(model, fed), options, provider)
            self.provider: str = self._session.get_providers()[0]
            if self.provider == CUDA:
                _upload(self._weights.values())
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            lines = [f"{path}: ONNX Runtime cannot load this model: {_reason(error)}"]
            if re.search("not a registered function|No Op registered", str(error)):
                lines.append("If that is a plugin, define it under `operators`, or name another `reference`.")
            raise LoadError(*lines) from None
        self._session.disable_fallback()

    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Inputs are cast to the model's dtypes."""
        feeds = self._feeds(inputs)
        try:
            results = self._results(feeds)
        except Exception as error:
            raise RunError(_reason(error)) from None
        return {
            name: np.asarray(result, row.numpy if row else None)
            for name, row, result in zip(self._names, self._declared, results, strict=True)
        }

    def _feeds(self, inputs: Tensors) -> dict[str, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            return {name: np.asarray(value, self.inputs.get(name), order="C") for name, value in inputs.items()}

    def _results(self, feeds: Tensors) -> Any:
        if self.provider != CUDA or not self._weights:
            weights = {name: weight.numpy() for name, weight in self._weights.items()}
            return self._session.run(None, {**weights, **feeds})
        binding = self._session.io_binding()
        for name, weight in self._weights.items():
            array = weight.numpy()
            binding.bind_input(name, "cuda", 0, array.dtype.type, array.shape, weight.meta[_ON_GPU].address)
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        for output in self._session.get_outputs():
            binding.bind_output(output.name)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def _upload(weights: Iterable[ir.TensorProtocol]) -> None:
    """Copies all or none, into memory of our own. ONNX Runtime's would stay taken for the life of the process."""
    gpu = open_gpu(0)
    missing = [weight for weight in weights if _ON_GPU not in weight.meta]
    with gpu.current():
        stream = gpu.new_stream()
        places = [gpu.reserve(weight.nbytes) for weight in missing]
        for weight, place in zip(missing, places, strict=True):
            gpu.copy(place, Memory.of(weight.numpy()), stream)
            weight.meta[_ON_GPU] = place
        gpu.synchronize(stream)


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # Sessions, TensorRT's compiler and other workers share the cores. A spinning pool is then up to ten times slower.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fused int8 kernels can saturate.
    # As a Slice, a Gather of a range would take indices that are out of bounds.
    options.add_session_config_entry("optimization.disable_specified_optimizers", "GatherToSliceFusion")
    options.enable_mem_pattern = False  # It keeps a plan for every shape it has seen.
    # Reuse trusts the dimensions' names. In 1.30 planning it is also quadratic: 50 s for a probe of 12,000 nodes.
    options.enable_mem_reuse = False
    return options


def _open(model: onnx.ModelProto, options: Any, provider: str) -> Any:
    model.graph.ClearField("value_info")  # It works them out again, and a file's may be wrong.
    cuda = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
    providers = [(CUDA, cuda), CPU] if provider == CUDA else [CPU]
    try:
        if model.functions:  # It would take twice as long to do that itself, and finds a cycle in a SequenceMap's body.
            model = onnx.inliner.inline_local_functions(model)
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


def open_session(model: ir.Model, path: Path, **options: Any) -> Inference:
    """Takes the options of `Inference`, and also a graph that has nodes in Python."""
    functions = [node for node in model.graph.all_nodes() if node.domain == PYTHON]
    for node in functions:
        if node.graph is not model.graph:
            raise LoadError(f"{path}: {node.op_type} is within an If or a Loop. Define it by an ONNX function.")
    kind = _Spliced if functions else Inference
    return kind(model, path, **options)


class _Spliced(Inference):
    """Runs a graph with nodes that are the user's Python functions. ONNX Runtime runs the parts between them."""

    provider = CPU

    def __init__(self, model: ir.Model, path: Path, *, names: Sequence[str] = (), **options: Any) -> None:
        self._cutter, self._path = cut.Cutter(model), path
        self._options: dict[str, Any] = options | {"provider": CPU}
        self._outputs = names_of(model.graph.outputs)
        self._names = list(names) or self._outputs
        self.inputs = _input_dtypes(model)
        self._parts: dict[str, Inference] = {}
        self._steps: list[_Step] = []
        wanted = set(self._outputs)
        for is_python, group in itertools.groupby(reversed(model.graph), lambda node: node.domain == PYTHON):
            nodes = list(group)[::-1]
            read = set().union(*map(cut.reads, nodes))
            if is_python:
                self._steps[:0] = map(_function, nodes)
            elif results := [name for node in nodes for name in names_of(node.outputs) if name in wanted]:
                self._steps.insert(0, functools.partial(self._run_part, read, results))
            wanted |= read

    def run(self, inputs: Tensors) -> dict[str, Array]:
        known = self._feeds(inputs)
        for step in self._steps:
            known |= step(known)
        return {name: known[output] for name, output in zip(self._names, self._outputs, strict=True)}

    def _run_part(self, read: set[str], results: Sequence[str], known: Tensors) -> Tensors:
        """A part is opened at its first run, which tells the types of what the functions give."""
        given = {name: value for name, value in known.items() if name in read}
        if results[0] not in self._parts:
            part = self._cutter.piece(results, given)
            for value in part.graph.inputs:
                value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(given[str(value.name)].dtype)), None
            for value in part.graph.outputs:
                value.type = None
            try:
                self._parts[results[0]] = Inference(part, self._path, **self._options)
            except LoadError as error:
                raise RunError(*error.args) from None
        session = self._parts[results[0]]
        return session.run({name: given[name] for name in session.inputs})


def _function(node: ir.Node) -> _Step:
    text = node.metadata_props[PYTHON]
    function = extensions.named(text)
    who = nearby(Path(text))
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    attributes = {name: _plain(value) for name, value in attributes_of(node).items() if takes_any or name in parameters}
    constants = {str(value.name): array_of(value) for value in node.inputs if value and value.is_initializer()}

    def run(known: Tensors) -> Tensors:
        values = {**constants, **known}
        operands = [values[str(value.name)].copy() if value else None for value in node.inputs]
        with extensions.blaming(who, RunError):
            results = function(*operands, **attributes)
            arrays = list(map(dtypes.as_array, results if isinstance(results, list | tuple) else [results]))
        if len(arrays) != len(node.outputs) or any(array.dtype == object for array in arrays):
            raise RunError(f"{who} must return {len(node.outputs)} arrays, as {node.op_type} has that many outputs.")
        floats = next((array.dtype for array in operands if array is not None and dtypes.is_float(array)), np.float32)
        return {
            str(value.name): array.astype(floats) if dtypes.is_float(array) else array
            for value, array in zip(node.outputs, arrays, strict=True)
        }

    return run


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, ir.TensorProtocol):
        return attribute.numpy()
    return list(attribute) if isinstance(attribute, tuple) else attribute
