"""A graph with nodes that are the user's Python functions. ONNX Runtime runs the parts between them."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcheck.core import Array, LoadError, RunError, Tensors, dtypes, extensions, nearby
from trtcheck.graph import cut
from trtcheck.graph.values import PYTHON, array_of, attributes_of, names_of
from trtcheck.runtimes import ort

Step = Callable[[Tensors], Tensors]


def open_session(model: ir.Model, path: Path, **options: Any) -> ort.Inference:
    """It takes the options of `ort.Inference`."""
    functions = [node for node in model.graph.all_nodes() if node.domain == PYTHON]
    for node in functions:
        if node.graph is not model.graph:
            raise LoadError(f"{path}: {node.op_type} is within an If or a Loop. Define it by an ONNX function.")
    return (_Spliced if functions else ort.Inference)(model, path, **options)


class _Spliced(ort.Inference):
    provider = ort.CPU

    def __init__(self, model: ir.Model, path: Path, *, names: Sequence[str] = (), **options: Any) -> None:
        self._model, self._path, self._options = model, path, {**options, "provider": ort.CPU}
        self._outputs = names_of(model.graph.outputs)
        self._names, self.inputs = list(names) or self._outputs, ort.input_dtypes(model)
        self._steps: list[Step] = []
        wanted = set(self._outputs)
        for is_python, group in itertools.groupby(reversed(model.graph), lambda node: node.domain == PYTHON):
            nodes = list(group)[::-1]
            read = set().union(*map(cut.reads, nodes))
            if is_python:
                self._steps[:0] = map(_function, nodes)
            elif results := [name for node in nodes for name in names_of(node.outputs) if name in wanted]:
                self._steps.insert(0, self._part(read, results))
            wanted |= read

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            known = {name: np.asarray(value, self.inputs.get(name)) for name, value in inputs.items()}
        for step in self._steps:
            known |= step(known)
        return {name: known[output] for name, output in zip(self._names, self._outputs, strict=True)}

    def _part(self, read: set[str], results: Sequence[str]) -> Step:
        """It is opened at its first run, which tells the types of what the functions give."""
        sessions: list[ort.Inference] = []

        def run(known: Tensors) -> Tensors:
            given = {name: value for name, value in known.items() if name in read}
            if not sessions:
                sessions.append(self._open(given, results))
            return sessions[0].run(given)

        return run

    def _open(self, given: Tensors, results: Sequence[str]) -> ort.Inference:
        part = cut.piece(self._model, list(given), results, {})
        part.functions.update(self._model.functions)
        for value, array in zip(part.graph.inputs, given.values(), strict=True):
            value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), None
        for value in part.graph.outputs:
            value.type = None
        try:
            return ort.Inference(part, self._path, **self._options)
        except LoadError as error:
            raise RunError(*error.args) from None


def _function(node: ir.Node) -> Step:
    text = node.metadata_props[PYTHON]
    function, who = extensions.named(text), nearby(Path(text))
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    attributes = {name: _plain(value) for name, value in attributes_of(node).items() if takes_any or name in parameters}
    constants = {str(value.name): array_of(value) for value in node.inputs if value and value.is_initializer()}

    def run(known: Tensors) -> Tensors:
        values = {**constants, **known}
        operands = [values[str(value.name)].copy() if value else None for value in node.inputs]
        with extensions.blaming(who, RunError):
            results = function(*operands, **attributes)
            arrays = list(map(dtypes.as_array, results if isinstance(results, list | tuple) else [results]))
        if len(arrays) != len(node.outputs) or any(array.dtype == object for array in arrays):
            raise RunError(f"{who} must return {len(node.outputs)} arrays, as {node.op_type} has that many outputs.")
        floats = next((array.dtype for array in operands if array is not None and dtypes.is_float(array)), np.float32)
        return {
            str(value.name): array.astype(floats) if dtypes.is_float(array) else array
            for value, array in zip(node.outputs, arrays, strict=True)
        }

    return run


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, ir.TensorProtocol):
        return attribute.numpy()
    return list(attribute) if isinstance(attribute, tuple) else attribute
