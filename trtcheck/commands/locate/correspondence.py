"""Which tensor of an engine's source stands for which of the reference. Two exports give one name to different ones.

Ahead of a fault, tensors correspond if they hold the same values. Behind it they do not, and there they correspond if
they lead to the outputs through the same operators.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, helper

from trtcheck.core import DTYPES, Tensors
from trtcheck.graph import cut
from trtcheck.graph import model as models
from trtcheck.graph.flow import CASTS, Flow
from trtcheck.graph.widen import widen
from trtcheck.runtimes.ort import Session

_SAME = 0.02  # The source's weights may have been rounded.
_ELEMENTS, _DEEPEST = 256, 8
_FILL = 1e4  # A mask's fill depends on the type.
_NO_STEP = {*CASTS, "Identity", "QuantizeLinear", "DequantizeLinear"}
_COMMUTATIVE = {"Add", "Mul", "Min", "Max", "And", "Or"}


class _Graph:
    """The tensors that data flows through, each with a few of its values in one call."""

    def __init__(self, model: ModelProto, path: Path, inputs: Tensors) -> None:
        flow = Flow(model)
        self.outputs = list(flow.signature.outputs)
        self.makers = {
            name: node
            for node in cut.needed(model, self.outputs, ())[0]
            for name in node.output
            if name in flow.data and name in flow.specs and flow.specs[name].dtype in DTYPES
        }
        widen(wide := models.copy_of(model))
        names = list(self.makers)
        values = Session(cut.exposing(wide, names), path, optimize=False, names=names).run(inputs)
        self.shapes = {name: value.shape for name, value in values.items()}
        self.values = {}
        for name, value in values.items():
            places = np.random.default_rng(0).integers(max(value.size, 1), size=min(value.size, _ELEMENTS))
            self.values[name] = np.clip(np.nan_to_num(value.reshape(-1)[places].astype(np.float64)), -_FILL, _FILL)

    def origin(self, name: str) -> str:
        """What it was before any cast or quantizer."""
        while (
            name in self.makers and self.makers[name].op_type in _NO_STEP and self.makers[name].input[0] in self.makers
        ):
            name = self.makers[name].input[0]
        return name


class _Matcher:
    def __init__(self, ours: _Graph, theirs: _Graph) -> None:
        self._ours, self._theirs = ours, theirs
        self.pairs: dict[str, str] = {}
        self._by_values()
        for name, other in list(self.pairs.items()):
            self.pairs |= self._hidden(ours.makers[name], theirs.makers[other], _DEEPEST) or {}
        self._from_outputs()

    def _distance(self, ours: str, theirs: str) -> float:
        if ours not in self._ours.shapes or self._ours.shapes[ours] != self._theirs.shapes.get(theirs):
            return math.inf
        first, second = self._ours.values[ours], self._theirs.values[theirs]
        return float(np.linalg.norm(first - second) / (np.linalg.norm(first) or 1.0))

    def _by_values(self) -> None:
        free: dict[object, list[str]] = defaultdict(list)
        for name, node in self._theirs.makers.items():
            free[node.op_type, self._theirs.shapes[name]].append(name)
        for name, node in self._ours.makers.items():
            alike = free[node.op_type, self._ours.shapes[name]]
            distances = {other: self._distance(name, other) for other in alike}
            best = min(distances, key=lambda other: (distances[other], other != name), default=None)
            if best and distances[best] <= _SAME:
                self.pairs[name] = best
                alike.remove(best)

    def _hidden(self, ours: NodeProto, theirs: NodeProto, depth: int) -> dict[str, str] | None:
        """The tensors between two nodes and earlier pairs, if both graphs make them by the same operators.

        An operator that saturates can hide a fault from all that comes after it.
        """
        if ours.op_type != theirs.op_type or not depth:
            return None
        found: dict[str, str] = {}
        for operands in self._operands(ours, theirs):
            first, second = self._ours.origin(operands[0]), self._theirs.origin(operands[1])
            if self.pairs.get(first) == second or (
                first not in self._ours.makers and second not in self._theirs.makers
            ):
                continue
            if first in self.pairs or self._distance(first, second) == math.inf:
                return None
            if (earlier := self._hidden(self._ours.makers[first], self._theirs.makers[second], depth - 1)) is None:
                return None
            found |= {first: second, **earlier}
        return found

    def _from_outputs(self) -> None:
        taken, seen = set(self.pairs.values()), set(self.pairs)
        pending = [(name, name) for name in self._ours.outputs]
        while pending:
            ours, theirs = self._ours.origin(pending[-1][0]), self._theirs.origin(pending.pop()[1])
            if ours in seen or self._distance(ours, theirs) == math.inf:
                continue
            seen.add(ours)
            self.pairs[ours] = theirs
            # If it also stands for an earlier tensor, the source lacks what lies between the two.
            if theirs not in taken:
                pending += self._operands(self._ours.makers[ours], self._theirs.makers[theirs])

    def _operands(self, ours: NodeProto, theirs: NodeProto) -> list[tuple[str, str]]:
        if ours.op_type != theirs.op_type:
            return []
        orders = [list(theirs.input), *([list(reversed(theirs.input))] if ours.op_type in _COMMUTATIVE else [])]
        options = [list(zip(ours.input, order, strict=False)) for order in orders]
        return min(options, key=lambda pairs: sum(min(self._distance(*pair), 10) for pair in pairs))


def align(source: ModelProto, reference: ModelProto, path: Path, inputs: Tensors) -> None:
    """Rename the source's tensors, in place, so that it shares a name with the reference only where they correspond."""
    ours, theirs = _Graph(reference, path, inputs), _Graph(source, path, inputs)
    pairs, graph = _Matcher(ours, theirs).pairs, source.graph
    edges = {*inputs, *ours.outputs, *theirs.outputs}
    aliases = defaultdict(list)
    for name in ours.makers:
        if name in pairs and name not in edges and pairs[name] not in edges:
            aliases[pairs[name]].append(name)
    own = [*(tensor.name for tensor in graph.initializer), *(name for node in graph.node for name in node.output)]
    names = {name: aliases.get(name) or [f"{name}~source"] for name in own if name and name not in edges}
    for scope in models.graphs(graph):
        for entry in (*scope.initializer, *scope.input, *scope.output, *scope.value_info):
            entry.name = names.get(entry.name, [entry.name])[-1]
        for node in scope.node:
            node.input[:] = [names.get(name, [name])[-1] for name in node.input]
    models.replace(graph.node, [made for node in graph.node for made in _renamed(node, names)])


def _renamed(node: NodeProto, names: dict[str, list[str]]) -> Iterator[NodeProto]:
    chains = [names.get(name, [name]) for name in node.output]
    node.output[:] = [chain[0] for chain in chains]
    yield node
    for chain in chains:
        yield from (helper.make_node("Identity", [first], [second]) for first, second in itertools.pairwise(chain))
