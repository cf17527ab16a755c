"""A graph with nodes that are the user's Python functions. ONNX Runtime runs the parts between them."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trtcheck.core import Array, LoadError, RunError, dtypes, extensions, nearby
from trtcheck.graph import model as models
from trtcheck.graph.cut import reads
from trtcheck.graph.definitions.builder import attributes_of
from trtcheck.runtimes import ort

Step = Callable[[Mapping[str, Array]], Mapping[str, Array]]


def open_session(model: ModelProto, path: Path, **options: Any) -> ort.Inference:
    """It takes the options of `ort.Inference`."""
    nested = (node for graph in list(models.graphs(model.graph))[1:] for node in graph.node)
    for node in nested:
        if node.domain == models.PYTHON:
            raise LoadError(f"{path}: {node.op_type} is within an If or a Loop. Define it by an ONNX function.")
    is_spliced = any(node.domain == models.PYTHON for node in model.graph.node)
    return (_Spliced if is_spliced else ort.Inference)(model, path, **options)


def _read_by(nodes: Sequence[NodeProto]) -> set[str]:
    return {name for node in nodes for name in reads(node)}


class _Spliced(ort.Inference):
    provider = ort.CPU

    def __init__(self, model: ModelProto, path: Path, *, names: Sequence[str] = (), **options: Any) -> None:
        self._model, self._path, self._options = model, path, {**options, "provider": ort.CPU}
        self._outputs = [value.name for value in model.graph.output]
        self._names = list(names) or self._outputs
        self.inputs = ort.input_dtypes(model)
        nodes = list(model.graph.node)
        self._steps: list[Step] = []
        for is_python, group in itertools.groupby(
            range(len(nodes)), lambda place: nodes[place].domain == models.PYTHON
        ):
            places = list(group)
            own, later = [nodes[place] for place in places], nodes[places[-1] + 1 :]
            self._steps += map(self._function, own) if is_python else [self._part(own, _read_by(later))]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        with np.errstate(over="ignore", invalid="ignore"):
            known = {name: np.asarray(value, self.inputs.get(name)) for name, value in inputs.items()}
        for step in self._steps:
            known |= step(known)
        return {name: known[output] for name, output in zip(self._names, self._outputs, strict=True)}

    def _part(self, nodes: Sequence[NodeProto], wanted: set[str]) -> Step:
        """It is opened at its first run, which tells the types of what the functions give."""
        read, made = _read_by(nodes), [name for node in nodes for name in node.output]
        results = [name for name in made if name in wanted or name in self._outputs]
        sessions: list[ort.Inference] = []

        def run(known: Mapping[str, Array]) -> Mapping[str, Array]:
            given = {name: value for name, value in known.items() if name in read}
            if results and not sessions:
                sessions.append(self._open(nodes, given, results))
            return sessions[0].run(given) if results else {}

        return run

    def _open(self, nodes: Sequence[NodeProto], given: Mapping[str, Array], results: Sequence[str]) -> ort.Inference:
        read = _read_by(nodes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
            for name, value in given.items()
        ]
        constants = [tensor for tensor in self._model.graph.initializer if tensor.name in read]
        graph = helper.make_graph(nodes, "part", inputs, [ValueInfoProto(name=name) for name in results], constants)
        part = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
        try:
            return ort.Inference(part, self._path, **self._options)
        except LoadError as error:
            raise RunError(*error.args) from None

    def _function(self, node: NodeProto) -> Step:
        text = models.mark_of(node, models.PYTHON) or ""
        function, who = extensions.named(text), nearby(Path(text))
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        attributes = {
            name: _plain(value) for name, value in attributes_of(node).items() if takes_any or name in parameters
        }
        weights = self._options.get("weights") or {}
        constants = {
            tensor.name: weights[tensor.name].array if tensor.name in weights else numpy_helper.to_array(tensor)
            for tensor in self._model.graph.initializer
            if tensor.name in node.input
        }

        def run(known: Mapping[str, Array]) -> Mapping[str, Array]:
            values = {**constants, **known}
            operands = [values[name].copy() if name else None for name in node.input]
            with extensions.blaming(who, RunError):
                results = function(*operands, **attributes)
                arrays = list(map(dtypes.as_array, results if isinstance(results, list | tuple) else [results]))
            if len(arrays) != len(node.output) or any(array.dtype == object for array in arrays):
                raise RunError(f"{who} must return {len(node.output)} arrays, as {node.op_type} has that many outputs.")
            floats = next(
                (value.dtype for value in operands if value is not None and dtypes.is_float(value)), np.float32
            )
            return {
                name: array.astype(floats) if dtypes.is_float(array) else array
                for name, array in zip(node.output, arrays, strict=True)
            }

        return run


def _plain(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
