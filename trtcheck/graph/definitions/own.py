"""The definitions that a user gives for plugins: an ONNX file, or a Python function."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx.compose
import onnx.inliner
from onnx import ModelProto, NodeProto, helper

from trtcheck.core import DTYPES, LoadError, TensorSpec
from trtcheck.graph import model as models
from trtcheck.graph.definitions.builder import Builder, Definition


def in_python(function: str) -> Definition:
    """The node stays, and the graph is run in parts around it."""

    def define(builder: Builder, node: NodeProto) -> Sequence[str]:
        node.domain = models.PYTHON
        node.metadata_props.add(key=models.PYTHON, value=function)
        builder.nodes.append(node)
        return list(node.output)

    return define


def read_body(name: str, path: Path) -> ModelProto:
    """The file's function of that name, or its only one. A file with neither is the definition as a whole."""
    model = models.read(path, may_be_bare=True)
    named = [function for function in model.functions if function.name == name]
    if not named and model.graph.output:
        model = models.load(path)
        graph = model.graph
        constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        inputs, outputs = ([value.name for value in values] for values in (models.real_inputs(graph), graph.output))
        named = [helper.make_function("user", name, inputs, outputs, [*constants, *graph.node], model.opset_import)]
        model.functions.extend(named)
    if len(named := named or list(model.functions)) != 1:
        raise LoadError(f"{path}: has no function {name!r}. Give it that name.")
    function = named[0]
    call = helper.make_node(function.name, [], [], domain=function.domain)
    imports = [*function.opset_import, helper.make_opsetid(function.domain, 1)]
    return helper.make_model(
        helper.make_graph([call], str(path), [], []), functions=model.functions, opset_imports=imports
    )


def in_onnx(body: ModelProto) -> Definition:
    def define(builder: Builder, node: NodeProto) -> Sequence[str]:
        model, path = models.copy_of(body), Path(body.graph.name)
        call = model.graph.node[0]
        function = next(entry for entry in model.functions if (entry.domain, entry.name) == (call.domain, call.op_type))
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise LoadError(
                f"{path} takes {len(function.input)} tensors and gives {len(function.output)}, but {node.op_type} "
                f"takes {len(node.input)} and gives {len(node.output)}. Correct the definition."
            )
        call.input[:] = [f"in{slot}" for slot in range(len(node.input))]
        call.output[:] = [f"out{slot}" for slot in range(len(node.output))]
        call.attribute.extend(node.attribute)
        specs = map(builder.specs.get, node.input)
        model.graph.input.extend(map(_declared, call.input, specs))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in call.output)
        model = at_opset(onnx.inliner.inline_local_functions(model), builder.opset, path)
        graph = onnx.compose.add_prefix_graph(model.graph, builder.new_name(""))
        builder.nodes += [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        builder.nodes += [
            helper.make_node("Identity", [name], [value.name])
            for name, value in zip(node.input, graph.input, strict=False)
        ]
        builder.nodes += graph.node
        return [value.name for value in graph.output]

    return define


def _declared(name: str, spec: TensorSpec | None) -> onnx.ValueInfoProto:
    if not spec or spec.dtype not in DTYPES:
        return onnx.ValueInfoProto(name=name)
    shape = spec.shape and [size if size >= 0 else None for size in spec.shape]
    return helper.make_tensor_value_info(name, DTYPES[spec.dtype].onnx, shape)


def at_opset(model: ModelProto, opset: int, path: Path) -> ModelProto:
    if not 0 < models.opset_of(model) < opset:
        return model
    try:
        model = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise LoadError(f"{path}: cannot be brought to opset {opset} ({error}). Export it at that opset.") from None
    model.ir_version = models.NEWEST_IR
    return model
