"""Reading an ONNX file into onnx-ir with its weights, and writing one. Clones of a model share those weights."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtcheck.core import LoadError, files
from trtcheck.graph import protobuf
from trtcheck.graph.retype import retype
from trtcheck.graph.values import change_tensors, dtype_of, nodes_of, real_inputs, signature_of, tensors_of, values_of

_LARGEST_MESSAGE = 1 << 30
# The number of their outputs matters, and onnx-ir drops a last one that has no name.
_COUNT_OUTPUTS = ("Split", "If", "Loop", "Scan")


def read(path: Path, *, may_be_bare: bool = False) -> ir.Model:
    """Gives the model without its external data. A bare one has only functions."""
    files.require_content(path)
    message = onnx.ModelProto()
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        message = onnx.load(path, format="protobuf", load_external_data=False)
    if not (message.graph.output or (may_be_bare and message.functions)):
        raise LoadError(f"{path}: this is not an ONNX model, or it is truncated. Export or copy it again.")
    # Before version 4, every initializer has to be an input too.
    message.ir_version = min(max(message.ir_version, 4), protobuf.NEWEST_IR)
    with blaming(path):
        model = protobuf.deserialized(message)
        signature_of(model)  # It fails at a name that is no text.
    return model


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns what onnx and onnx-ir raise at a damaged graph into an error that names its file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RuntimeError, onnx.checker.ValidationError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise LoadError(f"{path}: it has a map, or another value that is no tensor. Export tensors only.") from None
        raise LoadError(f"{path}: this is no valid ONNX graph ({str(cause)[:300]}). Export it again.") from None


def load(path: Path) -> ir.Model:
    """Gives the model with its weights in memory, and with its local functions inlined."""
    model = read(path)
    home, *data_files = _files_of(model, path)
    try:
        for file in data_files:
            files.require_content(file)
        change_tensors(model, lambda tensor: _in_memory(tensor, home.parent))
    except (LoadError, OSError, ValueError, TypeError) as error:
        what = "external data" if data_files else "weights"
        raise LoadError(f"{path}: its {what} cannot be loaded: {error}") from None
    with blaming(path):
        if model.functions:
            model = protobuf.inlined(model)
        model.graph.inputs[:] = real_inputs(model)
        model.graph.sort()
        _settle_names(model.graph)
    # TensorRT's parser reads float64 as float32. A graph that has it only inside may need it, and so keeps it.
    if any(dtype_of(value) == "double" for value in (*model.graph.inputs, *model.graph.outputs)):
        retype(model, [ir.DataType.DOUBLE], "float32")
    return model


def _settle_names(graph: ir.Graph) -> None:
    """Makes sure that each name of the main graph stands for one tensor, and that all that is read exists."""
    made = set(values_of(graph))
    outer = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for value in made:
        if outer.get(value.name or "", value) is not value:
            value.name = f"{value.name}~inner"
    read = list(graph.outputs)
    for number, node in enumerate(nodes_of(graph)):
        read += filter(None, node.inputs)
        if node.op_type in _COUNT_OUTPUTS:
            for value in node.outputs:
                value.name = value.name or f"~unused {number} {value.index()}"
    if missing := [value.name for value in read if value not in made]:
        raise ValueError(f"nothing makes {missing[0]!r}")


def _in_memory(tensor: ir.TensorProtocol, folder: Path) -> ir.TensorProtocol:
    """Gives a tensor that does not keep the file's whole message alive.

    onnx and onnx-ir both refuse a link to external data, which is how model caches keep it.
    """
    if isinstance(tensor, ir.ExternalTensor):
        with (folder / os.fsdecode(tensor.location)).open("rb") as file:
            file.seek(tensor.offset or 0)
            data = file.read(min(tensor.nbytes, os.fstat(file.fileno()).st_size))
        if len(data) < tensor.nbytes:
            raise LoadError(f"{file.name}: is too short to hold {tensor.name!r}. Export or copy it again.")
        tensor = ir.tensor(onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data))
    if not isinstance(tensor, ir.TensorProtoTensor):
        return tensor
    # onnx-ir would give zeros for a tensor whose values are missing.
    return ir.Tensor(onnx.numpy_helper.to_array(tensor.raw), tensor.dtype)


def model_files(path: Path) -> list[Path]:
    """Gives the ONNX file, by a path that leads to its weights, and then the files that hold them."""
    return _files_of(read(path), path)


def _files_of(model: ir.Model, path: Path) -> list[Path]:
    external = (tensor for tensor in tensors_of(model) if isinstance(tensor, ir.ExternalTensor))
    locations = sorted({os.fsdecode(tensor.location) for tensor in external})
    for location in locations:
        if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
            raise LoadError(f"{path}: its external data {location!r} lies outside its folder. Save the model again.")
    # Where only the ONNX file is a link, they lie beside its target. That may be a link too, as in a model cache.
    home = path
    while not all(os.path.lexists(home.parent / name) for name in locations):
        if not home.is_symlink():
            home = path
            break
        home = home.parent / home.readlink()
    return [home, *(home.parent / location for location in locations)]


def save(model: ir.Model, path: Path) -> None:
    """Writes the model. Its weights go beside it if they are too large for one file."""
    is_large = sum(tensor.nbytes for tensor in tensors_of(model)) > _LARGEST_MESSAGE
    ir.save(model, path, format="protobuf", external_data=f"{path.name}_data" if is_large else None)
