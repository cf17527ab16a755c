"""What a plan's layers, and the metadata that Ultralytics puts before it, say of its nodes and precision."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trtcheck.core import Arithmetic, ProfiledLayer, coarsest

_TYPES = {"int8": "Int8", "fp8": "FP8", "bf16": "BFloat16|BF16", "fp16": "Half|FP16"}
_QUANTIZE = {"16": "fp16", "8": "int8", "w8a16": "int8", "w8a32": "int8"}
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f[]|$)")


def shown_by(metadata: Mapping[str, Any], inspected: str) -> Arithmetic:
    """`inspected` is the inspector's JSON, if there is any."""
    flags = metadata["args"] if isinstance(metadata.get("args"), dict) else {}
    found = {precision for flag, precision in (("half", "fp16"), ("int8", "int8")) if flags.get(flag)}
    found |= {precision for value, precision in _QUANTIZE.items() if str(flags.get("quantize")) == value}
    return Arithmetic(precisions=frozenset(found | _reduced(inspected)), float32_nodes=_float32_nodes(inspected))


def _has(text: str, types: str) -> bool:
    """The key is "Format/Datatype" up to TensorRT 10, and "Datatype" after that."""
    return bool(re.search(rf'Datatype"\s*:\s*"[^"]*\b({types})\b', text))


def _reduced(text: str) -> set[str]:
    return {name for name, types in _TYPES.items() if _has(text, types)}


def described(times: Mapping[str, float], inspected: str) -> list[ProfiledLayer]:
    known = {name: (nodes, precision) for name, nodes, precision in _layers(inspected)}
    return [ProfiledLayer(name, spent, *known.get(name, ((), ""))) for name, spent in times.items()]


def _layers(inspected: str) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each one's name, its ONNX nodes, and the narrowest precision among its tensors."""
    try:
        layers = json.loads(inspected, strict=False)["Layers"]
    except (ValueError, KeyError):  # The types can be read without it, and only detail is lost.
        return
    for layer in layers:
        text = json.dumps(layer)
        precision = coarsest(_reduced(text)) or ("fp32" if _has(text, "Float|FP32") else "")
        yield layer.get("Name", ""), tuple(filter(None, _NODE.findall(layer.get("Metadata", "")))), precision


def _float32_nodes(inspected: str) -> frozenset[str]:
    """A layer that mixes types does not say which of its nodes have which."""
    nodes: dict[bool, set[str]] = {True: set(), False: set()}
    for _, own, precision in _layers(inspected) if _reduced(inspected) else ():
        nodes[precision == "fp32"].update(own)
    return frozenset(nodes[True] - nodes[False])
