"""Operators that only TensorRT knows, written out in ONNX's own. The graph then runs, and rounds, like any other.

The user defines their own plugins by an ONNX file or a Python function.
TensorRT finds a plugin by its name whatever its domain, and so does this.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from trtcheck.core import ConfigError, LoadError, suggest
from trtcheck.core.extensions import is_function
from trtcheck.graph import model as models
from trtcheck.graph import protobuf
from trtcheck.graph.builder import Builder, Definition
from trtcheck.graph.definitions import plugins, quantizers
from trtcheck.graph.flow import Flow
from trtcheck.graph.values import PYTHON, constant_of, name_of, nodes_of, opset_of, outputs_of, schema_of

_BUILT_IN: dict[str, Definition] = {
    **quantizers.DEFINITIONS,
    "EfficientNMS_TRT": plugins.efficient_nms,
    "MultiscaleDeformableAttnPlugin_TRT": plugins.deformable_attention,
}
_OPSET = 21  # It has quantization by blocks.
_PENDING = "trtcheck.pending"


def load(path: Path, operators: Mapping[str, str] | None = None, *, uses_all: bool = False) -> Flow:
    """Gives the graph as it is run: with the user's own `operators` defined, and then TensorRT's."""
    model = models.load(path)
    operators = operators or {}
    with models.blaming(path):
        nodes = list(nodes_of(model.graph))
        used = {node.op_type for node in nodes}
        for name in operators:
            if uses_all and name not in used:
                raise ConfigError(f"`operators` names {name!r}, which {path} does not have. {suggest(name, used)}")
        built_in = [node for node in nodes if node.op_type not in operators and _is_tensorrts(node)]
        pending = built_in + [node for node in nodes if node.op_type in operators]
        for node in pending:
            node.domain = _PENDING
        for node in nodes:
            _check(node, opset_of(model))
        model.graph.outputs[:] = list(dict.fromkeys(model.graph.outputs))  # An engine has each output once.
        quantizers.retype_narrow_constants(model)
        LiftConstantsToInitializersPass(size_limit=protobuf.SMALL_CONSTANT + 1)(model)
        opset = _OPSET if built_in or any(map(quantizers.has_blocks, nodes)) else 0
        if pending or opset:
            functions = {name: partial(_in_python, text) for name, text in operators.items() if is_function(text)}
            files = {name: _InOnnx(name, Path(text)) for name, text in operators.items() if name not in functions}
            model.opset_imports.update({_PENDING: 1, PYTHON: 1})
            model = protobuf.at_opset(model, max([opset, *(file.opset for file in files.values())]), path)
            if built_in:
                quantizers.forget_code_types(model)
            _write_out(protobuf.with_types(model), path, {**_BUILT_IN, **functions, **files})
        return Flow(protobuf.with_types(model))


def _is_tensorrts(node: ir.Node) -> bool:
    return node.op_type in _BUILT_IN and (node.domain == "trt" or not quantizers.is_standard(node))


def _check(node: ir.Node, opset: int) -> None:
    """Refuses a node that lacks what the rules about it read. onnx's checker would refuse much that TensorRT takes."""
    schema = schema_of(node.op_type, opset)
    if node.domain or not schema:
        return
    if len(node.inputs) < schema.min_input or len(node.outputs) < schema.min_output:
        raise ValueError(f"the {node.op_type} {name_of(node)!r} lacks an input or an output")
    for name, attribute in node.attributes.items():
        if (wanted := schema.attributes.get(name)) and attribute.type != wanted.type.value:
            raise ValueError(f"{name!r} of the {node.op_type} {name_of(node)!r} has the wrong type")
    constant_of(node.outputs[0])  # It fails at a Constant that has no value.
    if node.op_type == "LayerNormalization" and not node.inputs[-1]:
        node.resize_inputs(2)  # ONNX Runtime crashes at a bias that has no name.


def _write_out(model: ir.Model, path: Path, definitions: Mapping[str, Definition]) -> None:
    builder = Builder(model)
    try:
        for node in [node for node in nodes_of(model.graph) if node.domain == _PENDING]:
            builder.place = node
            if results := definitions[node.op_type](builder, node):
                builder.replace(node, results)
    except LoadError as error:
        raise LoadError(f"{path}: {error.summary}", *error.details) from None
    except (ValueError, IndexError, TypeError):
        raise LoadError(f"{path}: one of TensorRT's operators has other inputs or attributes than it takes.") from None


def _in_python(function: str, builder: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The node stays, and the graph is run in parts around it."""
    node.domain = PYTHON
    node.metadata_props[PYTHON] = function
    return []


class _InOnnx:
    """The file's function of that name, or its only one. A file with neither is the definition as a whole."""

    def __init__(self, name: str, path: Path) -> None:
        self._path = path
        self._model = models.read(path, may_be_bare=True)
        self._body: ir.Graph | ir.Function
        functions = list(self._model.functions.values())
        named = [function for function in functions if function.name == name]
        if not named and self._model.graph.outputs:
            self._model = models.load(path)
            self._body = self._model.graph
        elif len(named or functions) == 1:
            (self._body,) = named or functions
            self._model.opset_imports.update({**self._body.opset_imports, self._body.domain: 1})
        else:
            raise LoadError(f"{path}: has no function {name!r}. Give it that name.")
        self.opset = opset_of(self._model)

    def __call__(self, builder: Builder, node: ir.Node) -> Sequence[ir.Value]:
        takes, gives = len(self._body.inputs), len(self._body.outputs)
        if len(node.inputs) > takes or len(node.outputs) > gives:
            raise LoadError(
                f"{self._path} takes {takes} tensors and gives {gives}, but {node.op_type} "
                f"takes {len(node.inputs)} and gives {len(node.outputs)}. Correct the definition."
            )
        with models.blaming(self._path):
            model = self._inlined(self._body, node) if isinstance(self._body, ir.Function) else self._model.clone()
        graph = protobuf.at_opset(model, opset_of(builder.model), self._path).graph
        for value in outputs_of(graph):  # The file's types need not be those of the node's inputs.
            value.type = value.shape = None
        return builder.splice(graph, node.inputs)

    def _inlined(self, function: ir.Function, node: ir.Node) -> ir.Model:
        """Gives the function's steps for the node's attributes."""
        operands = (value or ir.Value() for value in node.inputs)
        inputs = [ir.val(f"in{slot}", type=value.type, shape=value.shape) for slot, value in enumerate(operands)]
        outputs = [ir.Value(name=f"out{slot}") for slot in range(len(node.outputs))]
        call = ir.Node(function.domain, function.name, inputs, node.attributes, outputs=outputs)
        graph = ir.Graph(inputs, outputs, nodes=[call], opset_imports=self._model.opset_imports)
        model = ir.Model(graph, ir_version=protobuf.NEWEST_IR, functions=list(self._model.functions.values()))
        return protobuf.inlined(model)
