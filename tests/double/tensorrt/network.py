"""What the double knows of an ONNX graph, and how it computes one. It uses onnx and ONNX Runtime, and none of trtcheck."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT, HALVES = TensorProto.FLOAT, (TensorProto.FLOAT16, TensorProto.BFLOAT16)
NAMES = {1: "FLOAT", 2: "UINT8", 3: "INT8", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF", 16: "BF16", 17: "FP8"}
# The operands that TensorRT takes as shape tensors, and the operators whose size only the data can tell.
SIZES = {"Reshape": [1], "Expand": [1], "Tile": [1], "ConstantOfShape": [0], "Range": [0, 1, 2], "Slice": [1, 2, 3, 4], "TopK": [1], "Resize": [2, 3], "Pad": [1], "Split": [1], "OneHot": [1], "Loop": [0]}  # fmt: skip
COUNTING = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


class Refusal(Exception):
    pass


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def tensors(graph):
    for scope in graphs(graph):
        yield from scope.initializer
        yield from (attribute.t for node in scope.node for attribute in node.attribute if attribute.HasField("t"))


def retyped(model, old, new):
    """A copy with `new` in place of each of the `old` types. A constant is clamped to its range."""
    model, dtype = onnx.load_from_string(model.SerializeToString()), helper.tensor_dtype_to_np_dtype(new)
    for tensor in tensors(model.graph):
        if tensor.data_type in old:
            values = numpy_helper.to_array(tensor).astype(np.float64)
            top = 65504.0 if new == TensorProto.FLOAT16 else 3.38e38
            values = np.clip(values, -top, top) if new in HALVES else values
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values).astype(dtype), tensor.name))
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in old:
                value.type.tensor_type.elem_type = new
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i in old:
                attribute.i = new
    return model


def narrowed(model, dtype):
    """A copy that computes in "float16" or "bfloat16", with float32 inputs and outputs."""
    half = TensorProto.FLOAT16 if dtype == "float16" else TensorProto.BFLOAT16
    edges = {value.name for value in (*model.graph.input, *model.graph.output) if value.type.tensor_type.elem_type == FLOAT}  # fmt: skip
    model = retyped(model, [FLOAT], half)
    graph = model.graph
    del graph.value_info[:]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}_{dtype}" if name in edges else name for name in names]
    for value in (value for value in (*graph.input, *graph.output) if value.name in edges):
        value.type.tensor_type.elem_type, inner = FLOAT, f"{value.name}_{dtype}"
        if value in graph.input:
            graph.node.insert(0, helper.make_node("Cast", [value.name], [inner], to=half))
        else:
            graph.node.append(helper.make_node("Cast", [inner], [value.name], to=FLOAT))
    return model


class Network:
    def __init__(self, model):
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        if TensorProto.DOUBLE in {value.type.tensor_type.elem_type for value in model.graph.input}:
            model = retyped(model, [TensorProto.DOUBLE], FLOAT)
        self._model = onnx.shape_inference.infer_shapes(model)
        graph = self._model.graph
        self.nodes = [node for scope in graphs(graph) for node in scope.node]
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = {value.name: self._tensor(value) for value in graph.input if value.name not in weights}
        self.outputs = {value.name: self._tensor(value) for value in graph.output}
        for name, tensor in self.inputs.items():
            is_small = len(tensor.shape) <= 1 and -1 not in tensor.shape and tensor.dtype.kind == "i"
            tensor.is_shape = is_small and bool(self._sized_by(self._after({name}, stop={"Gather"})))
        resized = self._sized_by(
            self._after({name for name, tensor in self.inputs.items() if not tensor.is_shape}), COUNTING
        )
        self.waits = bool(resized)
        """TensorRT waits for a size that depends on the data."""
        varying = self._after(resized, stop={"ScatterND", "ScatterElements"})
        self.data_dependent = {name for name, tensor in self.outputs.items() if name in varying and -1 in tensor.shape}
        self._session = None

    @staticmethod
    def _tensor(value):
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return SimpleNamespace(kind=NAMES[tensor.elem_type], dtype=dtype, shape=shape, is_shape=False)

    def _after(self, names, stop=()):
        """All that is computed from the values of these tensors. An operator in `stop` hands on only its first input."""
        names = set(names)
        for node in self.nodes:
            inner = (child for a in node.attribute if a.HasField("g") for scope in graphs(a.g) for child in scope.node)
            read = [
                *node.input[: 1 if node.op_type in stop else None],
                *(name for child in inner for name in child.input),
            ]
            if node.op_type not in ("Shape", "Size") and names.intersection(read):
                names.update(node.output)
        return names

    def _sized_by(self, names, operators=()):
        def is_sized(node):
            slots = range(len(node.input)) if node.op_type in operators else SIZES.get(node.op_type, ())
            return any(name in names for slot, name in enumerate(node.input) if slot in slots)

        return {name for node in self.nodes if is_sized(node) for name in node.output}

    def run(self, inputs):
        self._session = self._session or self._open()
        feeds = {name: np.asarray(value).astype(self.inputs[name].dtype) for name, value in inputs.items()}
        floats = (name for name in feeds if self.inputs[name].kind in ("HALF", "BF16", "FP8"))
        feeds |= {name: feeds[name].astype(np.float32) for name in floats}
        try:
            with np.errstate(all="ignore"):
                results = self._session.run(None, feeds)
        except Exception as error:
            raise Refusal(str(error).rpartition("Status Message: ")[2]) from None
        with np.errstate(over="ignore"):
            return {
                name: result.astype(self.outputs[name].dtype)
                for name, result in zip(self.outputs, results, strict=True)
            }

    def _open(self):
        """Each node computes in float32, and a half-precision result is then stored as its own type."""
        typed = (value for graph in graphs(self._model.graph) for value in (*graph.value_info, *graph.output))
        halves = {value.name: kind for value in typed if (kind := value.type.tensor_type.elem_type) in HALVES}
        model = retyped(self._model, HALVES, FLOAT)
        for graph in reversed(list(graphs(model.graph))):
            for place, node in reversed(list(enumerate(graph.node))):
                for slot, name in enumerate(node.output):
                    if name in halves:
                        node.output[slot] = f"{name}~wide"
                        graph.node.insert(place + 1, helper.make_node("Cast", [f"{name}~half"], [name], to=FLOAT))
                        graph.node.insert(
                            place + 1, helper.make_node("Cast", [f"{name}~wide"], [f"{name}~half"], to=halves[name])
                        )
        for value in (*model.graph.input, *model.graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT8E4M3FN:  # NumPy cannot hand one to ONNX Runtime.
                outer, is_input = f"{value.name}~float", value.name in self.inputs
                for node in model.graph.node:
                    for names in (node.input, node.output):
                        names[:] = [outer if name == value.name else name for name in names]
                ends, kind = (
                    ([value.name], [outer]) if is_input else ([outer], [value.name]),
                    value.type.tensor_type.elem_type,
                )
                model.graph.node.append(helper.make_node("Cast", *ends, to=kind if is_input else FLOAT))
                value.type.tensor_type.elem_type = FLOAT
        model.graph.ClearField("value_info")
        model.ir_version = min(model.ir_version, 10)
        if any(node.op_type.endswith("_TRT") or node.domain == "trt" for node in self.nodes):
            from onnx.reference import ReferenceEvaluator

            from .plugins import PLUGINS

            return ReferenceEvaluator(model, new_ops=PLUGINS)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads, options.enable_mem_reuse = 4, 1, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
