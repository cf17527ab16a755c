"""Weights that lie beside an ONNX file. The onnx package refuses links to them, which is how model caches keep them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from onnx import ModelProto, NodeProto, TensorProto

from trtcheck.core import LoadError


def _within(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors, *attribute.g.initializer, *_within(attribute.g.node))


def tensors_of(model: ModelProto) -> list[TensorProto]:
    """Those whose values are in other files."""
    nodes = [node for owner in (model.graph, *model.functions) for node in owner.node]
    return list(filter(is_external, (*model.graph.initializer, *_within(nodes))))


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {"location": "", **{entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}}


def files_of(model: ModelProto, path: Path) -> list[Path]:
    """The ONNX file, then those of its weights. Where only the ONNX file is a link, they lie beside its target."""
    locations = sorted({_entries(tensor)["location"] for tensor in tensors_of(model)})
    for location in locations:
        if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
            raise LoadError(f"{path}: its external data {location!r} lies outside its folder. Save the model again.")
    homes = (home for home in _hops(path) if all(os.path.lexists(home.parent / name) for name in locations))
    home = next(homes, path)
    return [home, *(home.parent / location for location in locations)]


def _hops(path: Path) -> Iterator[Path]:
    """A model cache's files are links themselves, and only their own folder has them all by name."""
    yield path
    while path.is_symlink():
        yield (path := path.parent / path.readlink())


def load(tensor: TensorProto, folder: Path) -> None:
    entries = _entries(tensor)
    path = folder / entries["location"]
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", 0)) or size - offset
    if not 0 <= offset <= offset + length <= size:
        raise LoadError(f"{path}: is too short to hold {tensor.name!r}. Export or copy it again.")
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
