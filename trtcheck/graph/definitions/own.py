"""The definitions that a user gives for plugins: an ONNX file, or a Python function."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir

from trtcheck.core import LoadError
from trtcheck.graph import model as models
from trtcheck.graph import protobuf
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import PYTHON, opset_of, real_inputs


@dataclass(frozen=True)
class InPython:
    """The node stays, and the graph is run in parts around it."""

    function: str

    def __call__(self, builder: Builder, node: ir.Node) -> Sequence[ir.Value]:
        node.domain, node.metadata_props[PYTHON] = PYTHON, self.function
        return []


class InOnnx:
    """The file's function of that name, or its only one. A file with neither is the definition as a whole."""

    def __init__(self, name: str, path: Path) -> None:
        self._path, self._model, self._function = path, models.read(path, may_be_bare=True), None
        functions = list(self._model.functions.values())
        named = [function for function in functions if function.name == name]
        if not named and self._model.graph.outputs:
            self._model = models.load(path)
        elif len(named or functions) == 1:
            (self._function,) = named or functions
            self._model.opset_imports.update({**self._function.opset_imports, self._function.domain: 1})
        else:
            raise LoadError(f"{path}: has no function {name!r}. Give it that name.")
        self.opset = opset_of(self._model)

    def __call__(self, builder: Builder, node: ir.Node) -> Sequence[ir.Value]:
        takes = len(real_inputs(self._model) if self._function is None else self._function.inputs)
        gives = len((self._model.graph if self._function is None else self._function).outputs)
        if len(node.inputs) > takes or len(node.outputs) > gives:
            raise LoadError(
                f"{self._path} takes {takes} tensors and gives {gives}, but {node.op_type} "
                f"takes {len(node.inputs)} and gives {len(node.outputs)}. Correct the definition."
            )
        model = self._model.clone() if self._function is None else self._inlined(self._function, node)
        return builder.splice(protobuf.at_opset(model, opset_of(builder.model), self._path).graph, node.inputs)

    def _inlined(self, function: ir.Function, node: ir.Node) -> ir.Model:
        """Gives the function's steps for the node's attributes."""
        operands = (value or ir.Value() for value in node.inputs)
        inputs = [ir.val(f"in{slot}", type=value.type, shape=value.shape) for slot, value in enumerate(operands)]
        outputs = [ir.Value(name=f"out{slot}") for slot in range(len(node.outputs))]
        call = ir.Node(function.domain, function.name, inputs, node.attributes, outputs=outputs)
        graph = ir.Graph(inputs, outputs, nodes=[call], opset_imports=self._model.opset_imports)
        model = ir.Model(graph, ir_version=protobuf.NEWEST_IR, functions=list(self._model.functions.values()))
        return protobuf.rewritten(model, onnx.inliner.inline_local_functions)
