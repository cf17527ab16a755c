"""Reading an ONNX file into onnx-ir with its weights, and writing one. Clones of a model share those weights."""

import os
from pathlib import Path, PureWindowsPath

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtcheck.core import LoadError, files
from trtcheck.graph import protobuf
from trtcheck.graph.retype import retype
from trtcheck.graph.values import change_tensors, dtype_of, real_inputs, tensors_of

_LARGEST_MESSAGE = 1 << 30


def read(path: Path, *, may_be_bare: bool = False) -> ir.Model:
    """Gives the model without its external data. A bare one has only functions."""
    files.require_content(path)
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, UnicodeDecodeError):
        model = None
    except ir.serde.SerdeError as error:
        raise _invalid(path, error.__cause__) from None
    if not model or not (model.graph.outputs or (may_be_bare and model.functions)):
        raise LoadError(f"{path}: this is not an ONNX model, or it is truncated. Export or copy it again.")
    model.ir_version = min(model.ir_version, protobuf.NEWEST_IR)
    return model


def _invalid(path: Path, cause: object) -> LoadError:
    return LoadError(f"{path}: this is no valid ONNX graph ({str(cause)[:300]}). Export it again.")


def load(path: Path) -> ir.Model:
    """Gives the model with its weights in memory, and with its local functions inlined."""
    model = read(path)
    home, *data_files = _files_of(model, path)
    try:
        for file in data_files:
            files.require_content(file)
        change_tensors(model, lambda tensor: _in_memory(tensor, home.parent))
    except (LoadError, OSError, ValueError, TypeError, AssertionError) as error:
        what = "external data" if data_files else "weights"
        raise LoadError(f"{path}: its {what} cannot be loaded: {error}") from None
    try:
        if model.functions:
            model = protobuf.rewritten(model, onnx.inliner.inline_local_functions)
        model.graph.sort()
    except (ValueError, RuntimeError) as error:
        raise _invalid(path, error) from None
    for value in filter(None, (*model.graph.outputs, *(v for node in model.graph.all_nodes() for v in node.inputs))):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise _invalid(path, f"nothing makes {value.name!r}")
    # TensorRT's parser reads float64 as float32. A graph that has it only inside may need it, and so keeps it.
    if any(dtype_of(value) == "double" for value in (*real_inputs(model), *model.graph.outputs)):
        retype(model, [ir.DataType.DOUBLE], "float32")
    return model


def _in_memory(tensor: ir.TensorProtocol, folder: Path) -> ir.TensorProtocol:
    """Gives a tensor that does not keep the file's whole message alive.

    onnx and onnx-ir both refuse a link to external data, which is how model caches keep it.
    """
    if isinstance(tensor, ir.ExternalTensor):
        with (folder / tensor.location).open("rb") as file:
            file.seek(tensor.offset or 0)
            data = file.read(min(tensor.nbytes, os.fstat(file.fileno()).st_size))
        if len(data) < tensor.nbytes:
            raise LoadError(f"{file.name}: is too short to hold {tensor.name!r}. Export or copy it again.")
        tensor = ir.tensor(onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data))
    return tensor if tensor.dtype == ir.DataType.STRING else ir.Tensor(tensor.numpy(), tensor.dtype)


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
    """Its weights go beside it if they are too large for one file."""
    is_large = sum(tensor.nbytes for tensor in tensors_of(model)) > _LARGEST_MESSAGE
    ir.save(model, path, format="protobuf", external_data=f"{path.name}_data" if is_large else None)
