"""Operators that only TensorRT knows, written out in ONNX's own. The graph then runs, and rounds, like any other.

TensorRT finds a plugin by its name whatever its domain, and so does this.
"""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import ModelProto, NodeProto

from trtcheck.core import LoadError
from trtcheck.core.extensions import is_function
from trtcheck.graph import model as models
from trtcheck.graph.definitions import deformable_attention, nms, own, quantizers
from trtcheck.graph.definitions.builder import Builder, Definition

_BUILT_IN: dict[str, Definition] = {
    **quantizers.DEFINITIONS,
    "EfficientNMS_TRT": nms.efficient_nms,
    "MultiscaleDeformableAttnPlugin_TRT": deformable_attention.attend,
}
_OPSET = 21  # It has quantization by blocks.
_PENDING = "trtcheck.pending"


def defined(model: ModelProto, path: Path, operators: Mapping[str, str]) -> ModelProto:
    """`operators` are the user's own definitions, which come first."""
    quantizers.retype_narrow_constants(model)
    nodes = [node for graph in models.graphs(model.graph) for node in graph.node]
    built_in = [node for node in nodes if node.op_type not in operators and _is_tensorrts(node)]
    pending = built_in + [node for node in nodes if node.op_type in operators]
    is_outdated = models.opset_of(model) < _OPSET and bool(built_in or any(map(quantizers.has_blocks, nodes)))
    if not pending and not is_outdated:
        return model
    bodies = {name: own.read_body(name, Path(text)) for name, text in operators.items() if not is_function(text)}
    definitions = {**_BUILT_IN, **{name: own.in_python(text) for name, text in operators.items()}}
    definitions |= {name: own.in_onnx(body) for name, body in bodies.items()}
    for node in pending:
        node.domain = _PENDING
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in (_PENDING, models.PYTHON))
    model = own.at_opset(
        model, max(_OPSET if is_outdated else 0, *map(models.opset_of, (model, *bodies.values()))), path
    )
    # An exporter has to make up the types of quantized tensors.
    for graph in models.graphs(model.graph) if built_in else ():
        models.replace(graph.value_info, [value for value in graph.value_info if not quantizers.is_code(value)])
    try:
        _write_out(model, definitions)
    except LoadError as error:
        raise LoadError(f"{path}: {error.summary}", *error.details) from None
    except (ValueError, IndexError, TypeError):
        raise LoadError(f"{path}: one of TensorRT's operators has other inputs or attributes than it takes.") from None
    return model


def _is_tensorrts(node: NodeProto) -> bool:
    return node.op_type in _BUILT_IN and (node.domain == "trt" or not quantizers.is_standard(node))


def _write_out(model: ModelProto, definitions: Mapping[str, Definition]) -> None:
    specs = models.infer(models.skeleton(model))
    for graph in reversed(list(models.graphs(model.graph))):
        builder = Builder(specs, models.opset_of(model))
        for node in graph.node:
            if node.domain == _PENDING:
                builder.replace(node, definitions[node.op_type])
            else:
                builder.nodes.append(node)
        models.replace(graph.node, builder.nodes)
