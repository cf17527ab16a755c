"""Operators that only TensorRT knows, written out in ONNX's own. The graph then runs, and rounds, like any other.

TensorRT finds a plugin by its name whatever its domain, and so does this.
"""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from trtcheck.core import LoadError
from trtcheck.core.extensions import is_function
from trtcheck.graph import model as models
from trtcheck.graph import protobuf
from trtcheck.graph.builder import Builder, Definition
from trtcheck.graph.definitions import deformable_attention, nms, own, quantizers
from trtcheck.graph.flow import Flow
from trtcheck.graph.values import PYTHON

_BUILT_IN: dict[str, Definition] = {
    **quantizers.DEFINITIONS,
    "EfficientNMS_TRT": nms.efficient_nms,
    "MultiscaleDeformableAttnPlugin_TRT": deformable_attention.attend,
}
_OPSET = 21  # It has quantization by blocks.
_PENDING = "trtcheck.pending"


def load(path: Path, operators: Mapping[str, str] | None = None) -> Flow:
    """Gives the graph as it is run: with TensorRT's operators and the user's own `operators` defined."""
    return defined(models.load(path), path, operators or {})


def defined(model: ir.Model, path: Path, operators: Mapping[str, str]) -> Flow:
    """Takes over a model that was loaded from `path`. The user's definitions come first."""
    quantizers.retype_narrow_constants(model)
    LiftConstantsToInitializersPass(size_limit=protobuf.SMALL_CONSTANT + 1)(model)
    nodes = list(model.graph.all_nodes())
    built_in = [node for node in nodes if node.op_type not in operators and _is_tensorrts(node)]
    pending = built_in + [node for node in nodes if node.op_type in operators]
    opsets = [_OPSET] if built_in or any(map(quantizers.has_blocks, nodes)) else []
    if pending or opsets:
        functions = {name: own.InPython(text) for name, text in operators.items() if is_function(text)}
        files = {name: own.InOnnx(name, Path(text)) for name, text in operators.items() if name not in functions}
        for node in pending:
            node.domain = _PENDING
        model.opset_imports.update({_PENDING: 1, PYTHON: 1})
        model = protobuf.at_opset(model, max([0, *opsets, *(file.opset for file in files.values())]), path)
        if built_in:
            quantizers.forget_code_types(model)
        model = protobuf.with_types(model)
        _write_out(model, path, {**_BUILT_IN, **functions, **files})
    return Flow(protobuf.with_types(model))


def _is_tensorrts(node: ir.Node) -> bool:
    return node.op_type in _BUILT_IN and (node.domain == "trt" or not quantizers.is_standard(node))


def _write_out(model: ir.Model, path: Path, definitions: Mapping[str, Definition]) -> None:
    builder = Builder(model)
    try:
        for node in [node for node in model.graph.all_nodes() if node.domain == _PENDING]:
            builder.work_beside(node)
            if results := definitions[node.op_type](builder, node):
                builder.replace(node, results)
        model.graph.sort()
    except LoadError as error:
        raise LoadError(f"{path}: {error.summary}", *error.details) from None
    except (ValueError, IndexError, TypeError):
        raise LoadError(f"{path}: one of TensorRT's operators has other inputs or attributes than it takes.") from None
