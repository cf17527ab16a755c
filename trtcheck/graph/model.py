"""Loading an ONNX file, and reading its tensors' types."""

import dataclasses
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from trtcheck.core import LoadError, Shape, Signature, Tensors, TensorSpec, dtypes, files
from trtcheck.graph import external

# Names that exporters give to sizes they know nothing about. Two of them are not the same size.
_PLACEHOLDER = re.compile(r"|\?|-1|\*|none|unknown|dynamic", re.IGNORECASE)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
SMALL_CONSTANT = 1024
STANDARD_DOMAINS = ("", "ai.onnx")
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# ONNX Runtime refuses a version after its own, even in a file that uses nothing new. All that we support know this one.
NEWEST_IR = 10
# What `definitions` marks: a node that a Python function computes, which is also its domain; rows of which only so many
# are valid; and a constant that was FP4.
PYTHON, COUNTED_BY, FOUR_BITS = "trtcheck.python", "trtcheck.counted_by", "trtcheck.four_bits"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and every graph within it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """The initializers and constants of the graph and of those within it."""
    for scope in graphs(graph):
        yield from ((tensor.name, tensor) for tensor in scope.initializer)
        for node in scope.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                yield node.output[0], node.attribute[0].t


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((int(entry.i) for entry in node.attribute if entry.name == name), default)


def mark_of(node: NodeProto, key: str) -> str | None:
    return next((str(entry.value) for entry in node.metadata_props if entry.key == key), None)


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def replace(field: Any, entries: Sequence[Any]) -> None:
    """Of a repeated field. `entries` may include its own."""
    old = len(field)
    field.extend(entries)
    del field[:old]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def read(path: Path, *, may_be_bare: bool = False) -> ModelProto:
    """The model without its external data. A bare one has only functions."""
    files.require_content(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    if not (model.graph.output or (may_be_bare and model.functions)):
        raise LoadError(f"{path}: this is not an ONNX model, or it is truncated. Export or copy it again.")
    model.ir_version = min(model.ir_version, NEWEST_IR)
    return model


def model_files(path: Path) -> list[Path]:
    """The ONNX file, by a path that leads to its weights, then the files that hold them."""
    return external.files_of(read(path), path)


@contextmanager
def loading_data(model: ModelProto, path: Path) -> Iterator[Path]:
    """Gives the folder of the external data."""
    home, *data_files = external.files_of(model, path)
    try:
        for file in data_files:
            files.require_content(file)
        yield home.parent
    except (LoadError, OSError, ValueError, onnx.checker.ValidationError) as error:
        what = "external data" if data_files else "weights"
        raise LoadError(f"{path}: its {what} cannot be loaded: {error}") from None


def completed(model: ModelProto, folder: Path) -> ModelProto:
    """With its local functions inlined, and with whatever external data it still refers to."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for tensor in external.tensors_of(model):
        external.load(tensor, folder)
    # TensorRT's parser reads float64 as float32. A graph that has it only inside may need it, and so keeps it.
    if any(spec_of(value).dtype == "double" for value in (*real_inputs(model.graph), *model.graph.output)):
        make_float32(model, [TensorProto.DOUBLE])
    return model


def make_float32(model: ModelProto, types: Container[int]) -> None:
    """Turn every tensor of these types into float32, in place."""
    for graph in graphs(model.graph):
        for tensor in graph.initializer:
            _make_tensor_float32(tensor, types)
        for value in (*graph.input, *graph.value_info, *graph.output):
            for kind in (value.type, value.type.sequence_type.elem_type):
                if kind.tensor_type.elem_type in types:
                    kind.tensor_type.elem_type = TensorProto.FLOAT
        for node in graph.node:
            make_attributes_float32(node, types)


def make_attributes_float32(node: NodeProto, types: Container[int]) -> None:
    for entry in node.attribute:
        if entry.HasField("t"):
            _make_tensor_float32(entry.t, types)
        elif entry.name in _TYPE_ATTRIBUTES and entry.i in types:
            entry.i = TensorProto.FLOAT


def _make_tensor_float32(tensor: TensorProto, types: Container[int]) -> None:
    if tensor.data_type not in types:
        return
    if not (tensor.raw_data or tensor.int32_data or tensor.double_data):  # Its values are held apart.
        tensor.data_type = TensorProto.FLOAT
        return
    values = onnx.numpy_helper.to_array(tensor)
    if tensor.data_type == TensorProto.DOUBLE:
        values = np.where(np.isinf(values), values, np.clip(values, *dtypes.DTYPES["float32"].limits))
    tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), tensor.name))


def load(path: Path) -> ModelProto:
    """The whole model in one message. To run one, `weights.load` needs far less memory."""
    with loading_data(model := read(path), path) as folder:
        return completed(model, folder)


def declared(tensor: TensorProto, name: str = "") -> ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name or tensor.name, tensor.data_type, tensor.dims)


def real_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def spec_of(value: ValueInfoProto) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        return TensorSpec(value.name, (value.type.WhichOneof("value") or "unknown").removesuffix("_type"), None)
    tensor = value.type.tensor_type
    row = dtypes.find("onnx", tensor.elem_type)
    dtype = row.name if row else TensorProto.DataType.Name(tensor.elem_type).lower()
    if not tensor.HasField("shape"):
        return TensorSpec(value.name, dtype, None)
    dims = tensor.shape.dim
    return TensorSpec(
        value.name,
        dtype,
        tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in dims),
        tuple("" if _PLACEHOLDER.fullmatch(dim.dim_param) else dim.dim_param for dim in dims),
    )


def signature_of(model: ModelProto) -> Signature:
    """The model's inputs and outputs, with float64 as the float32 that an engine has for it."""

    def edge(value: ValueInfoProto) -> TensorSpec:
        spec = spec_of(value)
        return dataclasses.replace(spec, dtype="float32") if spec.dtype == "double" else spec

    return Signature(
        {value.name: edge(value) for value in real_inputs(model.graph)},
        {value.name: edge(value) for value in model.graph.output},
    )


def skeleton(model: ModelProto) -> ModelProto:
    """A copy without its weights' values: enough for shape inference, and never over 2 GB."""
    light = copy_of(model)
    for _, tensor in constants(light.graph):
        if math.prod(tensor.dims) > SMALL_CONSTANT:
            tensor.CopyFrom(
                TensorProto(
                    name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, doc_string=tensor.doc_string
                )
            )
    return copy_of(light)  # A message keeps the memory of what was cleared from it; its copy does not.


def infer(
    light: ModelProto, shapes: Mapping[str, Shape] | None = None, values: Tensors | None = None
) -> dict[str, TensorSpec]:
    """The type and shape of each tensor of a skeleton, as far as ONNX can tell, given its inputs' shapes."""
    if shapes:
        light = copy_of(light)
        del light.graph.value_info[:]
        for value in light.graph.output:
            value.type.tensor_type.ClearField("shape")
        for value in real_inputs(light.graph):
            kind = value.type.tensor_type.elem_type
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, shapes[value.name]))
        light.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in (values or {}).items()
        )
    try:
        inferred = onnx.shape_inference.infer_shapes(light, data_prop=bool(shapes))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = light
    specs = {
        value.name: spec_of(value)
        for graph in graphs(inferred.graph)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type
    }
    for name, tensor in constants(light.graph):
        specs[name] = spec_of(declared(tensor, name))
    return specs
