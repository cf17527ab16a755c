"""What a plan's layers, and the metadata that Ultralytics puts before it, say of its nodes and precision."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from trtcheck.core import Arithmetic, ProfiledLayer, coarsest

_TYPES = {"int8": "Int8", "fp8": "FP8", "bf16": "BFloat16|BF16", "fp16": "Half|FP16", "fp32": "Float|FP32"}
# Ultralytics once wrote the first two flags, and now writes `quantize`.
_FLAGS = {"half": "fp16", "int8": "int8"}
_QUANTIZE = {"16": "fp16", "8": "int8", "w8a16": "int8", "w8a32": "int8"}
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f[]|$)")


def shown_by(metadata: Mapping[str, Any], inspected: str) -> Arithmetic:
    """`inspected` is the inspector's JSON, if there is any."""
    flags = metadata["args"] if isinstance(metadata.get("args"), dict) else {}
    precisions = _precisions(inspected) - {"fp32"}
    layers = list(_layers(inspected)) if precisions else []
    precisions.update(precision for flag, precision in _FLAGS.items() if flags.get(flag))
    if quantized := _QUANTIZE.get(str(flags.get("quantize"))):
        precisions.add(quantized)
    # A layer that mixes types does not say which of its nodes have which.
    wide = {node for layer in layers if layer.precision == "fp32" for node in layer.nodes}
    wide -= {node for layer in layers if layer.precision != "fp32" for node in layer.nodes}
    return Arithmetic(precisions=frozenset(precisions), float32_nodes=frozenset(wide))


def described(times: Mapping[str, float], inspected: str) -> list[ProfiledLayer]:
    known = {layer.name: (layer.nodes, layer.precision) for layer in _layers(inspected)}
    return [ProfiledLayer(name, spent, *known.get(name, ())) for name, spent in times.items()]


def makers(inspected: str) -> dict[str, set[str]]:
    """Gives the ONNX nodes that may have made each of TensorRT's tensors. A layer with none has its inputs'."""
    found: dict[str, set[str]] = defaultdict(set)
    for layer in _entries(inspected):
        nodes = _nodes(layer) or [node for tensor in layer.get("Inputs", ()) for node in found[tensor["Name"]]]
        for tensor in layer.get("Outputs", ()):
            found[tensor["Name"]].update(nodes)
    return found


def _precisions(text: str) -> set[str]:
    """The key is "Format/Datatype" up to TensorRT 10, and "Datatype" after that."""
    return {name for name, types in _TYPES.items() if re.search(rf'Datatype"\s*:\s*"[^"]*\b({types})\b', text)}


def _entries(inspected: str) -> list[Any]:
    try:
        return list(json.loads(inspected, strict=False)["Layers"])
    except (ValueError, KeyError):  # The types can be read without it, and only detail is lost.
        return []


def _nodes(layer: Any) -> tuple[str, ...]:
    return tuple(filter(None, _NODE.findall(layer.get("Metadata", ""))))


def _layers(inspected: str) -> Iterator[ProfiledLayer]:
    """Gives each layer with its ONNX nodes and the narrowest precision among its tensors, but with no time."""
    for layer in _entries(inspected):
        precision = coarsest(_precisions(json.dumps(layer))) or ""
        yield ProfiledLayer(layer.get("Name", ""), 0, _nodes(layer), precision)
