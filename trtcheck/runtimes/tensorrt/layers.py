"""What a plan's layers, and the metadata that Ultralytics puts before it, say of its precision."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trtcheck.core.precision import Arithmetic

_TYPES = {"int8": "Int8", "fp8": "FP8", "bf16": "BFloat16|BF16", "fp16": "Half|FP16"}
_QUANTIZE = {"16": "fp16", "8": "int8", "w8a16": "int8", "w8a32": "int8"}
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f[]|$)")


def shown_by(metadata: Mapping[str, Any], inspected: str) -> Arithmetic:
    """`inspected` is the inspector's JSON, if there is any."""
    flags = metadata["args"] if isinstance(metadata.get("args"), dict) else {}
    found = {precision for flag, precision in (("half", "fp16"), ("int8", "int8")) if flags.get(flag)}
    found |= {precision for value, precision in _QUANTIZE.items() if str(flags.get("quantize")) == value}
    return Arithmetic(precisions=frozenset(found | _reduced(inspected)), float32_nodes=_float32_nodes(inspected))


def _reduced(text: str) -> set[str]:
    """The key is "Format/Datatype" up to TensorRT 10, and "Datatype" after that."""
    return {name for name, words in _TYPES.items() if re.search(rf'Datatype"\s*:\s*"[^"]*\b({words})\b', text)}


def _float32_nodes(inspected: str) -> frozenset[str]:
    """A layer that mixes types does not say which of its nodes have which."""
    try:
        layers = json.loads(inspected, strict=False)["Layers"]
    except (ValueError, KeyError):  # The types can be read without it, and only a sharper tolerance is lost.
        return frozenset()
    nodes: dict[bool, set[str]] = {True: set(), False: set()}
    for layer in layers:
        text = json.dumps(layer)
        nodes["Datatype" in text and not _reduced(text)].update(_NODE.findall(layer.get("Metadata", "")))
    return frozenset(nodes[True] - nodes[False] - {""}) if _reduced(inspected) else frozenset()
