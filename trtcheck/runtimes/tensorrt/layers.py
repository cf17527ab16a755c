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
    wide: set[str] = set()
    narrow: set[str] = set()
    for layer in json.loads(inspected or "{}", strict=False).get("Layers", ()):
        # Its key is "Format/Datatype" up to TensorRT 10, and "Datatype" after that.
        tensors = (*layer.get("Inputs", ()), *layer.get("Outputs", ()))
        types = " ".join(str(value) for tensor in tensors for key, value in tensor.items() if key.endswith("Datatype"))
        reduced = {precision for precision, words in _TYPES.items() if re.search(rf"\b({words})\b", types)}
        found |= reduced
        # A layer that mixes types does not say which of its nodes have which.
        (wide if types and not reduced else narrow).update(_NODE.findall(layer.get("Metadata", "")))
    return Arithmetic(
        precisions=frozenset(found), float32_nodes=frozenset(wide - narrow - {""}) if narrow else frozenset()
    )
