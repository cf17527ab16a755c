"""An ONNX file as the reference, run by ONNX Runtime with float16 and bfloat16 widened to float32."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from trtcheck.config.settings import Settings
from trtcheck.core import Array, EnginePrecision, InputFact, LoadError, Shape, Tensors
from trtcheck.graph import definitions, protobuf
from trtcheck.graph.branches import watch_branches
from trtcheck.graph.indices import guard_indices
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.values import array_of
from trtcheck.judge.tolerance import Variants
from trtcheck.references.rewrites import Rewrites, WideGraph
from trtcheck.references.sessions import Sessions
from trtcheck.references.source import Outline, ReferenceSource
from trtcheck.runtimes import cuda_provider, ort


def _open_plain(model: ir.Model, path: Path, provider: str) -> ort.Inference:
    if provider == ort.CUDA:
        model = model.clone()
        guard_indices(model)
    return ort.open_session(model, path, provider=provider)


def read_outline(path: Path, operators: Mapping[str, str]) -> Outline:
    """The graph need not be able to run."""
    flow = definitions.load(path, operators)
    return Outline(flow.signature, input_facts(flow))


class OnnxReference(ReferenceSource):
    has_graph = True
    input_facts: Mapping[str, InputFact]

    def __init__(self, path: Path, settings: Settings) -> None:
        super().__init__(path)
        # Unlike a candidate or a `build_from` file, the reference has to use all the operators.
        flow = definitions.load(path, settings.operators, uses_all=True)
        for spec in flow.signature.outputs.values():
            if spec.dtype in ("sequence", "map", "optional"):
                raise LoadError(f"{path}: the output {spec.name!r} is a {spec.dtype}. Export tensors only.")
        graph = self._graph = WideGraph(flow, path)
        self.model, self.signature, self.arithmetic = graph.model, graph.signature, graph.arithmetic
        self.input_facts, self.output_facts = graph.input_facts, graph.output_facts
        provider = ort.CUDA if settings.reference_device == "auto" and not cuda_provider.problem() else ort.CPU
        self._sessions = Sessions(functools.partial(_open_plain, self.model, path), provider)
        self.runtime = ort.label(self._sessions.first.provider)
        self.constant_bytes = sum(array_of(value).nbytes for value in protobuf.weights_of(self.model))
        self._message = protobuf.serialized(self.model)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.signature.check_names(inputs)
        return self._sessions.run(inputs)

    def weight_bytes(self) -> int:
        return protobuf.weight_bytes(self.model)

    def variants(self, precision: EnginePrecision) -> Variants:
        return Rewrites(self._graph, precision, self._sessions.first.provider)

    def equations(self, shapes: Mapping[str, Sequence[int | str]]) -> Sequence[tuple[str, str]]:
        from trtcheck.graph.sizes import equations  # Fixed shapes are spared its imports.

        return equations(self.model, shapes)

    def untaken_branches(self, calls: Iterable[Tensors]) -> list[str]:
        model = self.model.clone()
        untaken = watch_branches(model)
        if not untaken:
            return []
        session = ort.open_session(model, self.path, optimize=False)
        for flags in map(session.run, calls):
            untaken = {name: branch for name, branch in untaken.items() if not flags[name]}
            if not untaken:
                break
        return list(untaken.values())

    def result_bytes(self, shapes: Mapping[str, Shape], shape_tensors: Tensors) -> tuple[int, int]:
        return protobuf.result_bytes(self._message, shapes, shape_tensors)
