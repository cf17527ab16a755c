"""Which tensor of an engine's source stands for which of the reference. Two exports give one name to different ones.

Ahead of a fault, tensors correspond if they hold the same values. Behind it they do not, and there they correspond if
they lead to the outputs through the same operators.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.core import DTYPES, Array, Shape, Tensors
from trtcheck.graph import cut
from trtcheck.graph.builder import Builder
from trtcheck.graph.flow import CASTS, Flow, sources_of
from trtcheck.graph.retype import widen
from trtcheck.graph.values import array_of, constant_of, dtype_of, is_float, names_of
from trtcheck.runtimes import ort

_SAME = 0.02  # The source's weights may have been rounded.
_ELEMENTS, _DEEPEST = 256, 12
_FILL = 9e3  # A mask's fill depends on the type, and would drown all other values.
_NO_STEP = {*CASTS, "Identity", "QuantizeLinear", "DequantizeLinear"}
_COMMUTATIVE = {"Add", "Mul", "Min", "Max", "And", "Or"}


class _Graph:
    """The tensors that data flows through, each with a few of its values in each call."""

    def __init__(self, model: ir.Model, path: Path, calls: Sequence[Tensors]) -> None:
        flow = Flow(model)
        self._data = set(names_of(flow.data))
        self.outputs = list(flow.signature.outputs)
        self.makers = {
            str(value.name): node
            for node in cut.needed(model, self.outputs)[0]
            for value in node.outputs
            if value in flow.data and dtype_of(value) in DTYPES
        }
        widen(wide := model.clone())
        names = list(self.makers)
        session = ort.Inference(cut.exposing(wide, names), path, optimize=False, names=names)
        self.shapes: dict[str, tuple[Shape, ...]] = dict.fromkeys(names, ())
        self.values: dict[str, list[Array]] = {name: [] for name in names}
        for inputs in calls:
            for name, value in session.run(inputs).items():
                places = np.random.default_rng(0).integers(max(value.size, 1), size=min(value.size, _ELEMENTS))
                some = value.reshape(-1)[places].astype(np.float64)
                self.shapes[name] += (value.shape,)
                self.values[name].append(np.where(np.abs(some) < _FILL, some, 1.0))

    def entries(self, name: str) -> list[str]:
        """Gives the tensors, nearest first, through which alone data reaches this one from a few nodes before."""
        found: list[str] = []
        edge, order = {name}, {tensor: place for place, tensor in enumerate(self.makers)}
        for _ in range(_DEEPEST):
            if not edge or not edge <= order.keys():
                break
            edge.remove(latest := max(edge, key=order.__getitem__))
            edge |= {self.origin(operand) for operand in names_of(self.makers[latest].inputs) if operand in self._data}
            found += edge & order.keys() if len(edge) == 1 else ()
        return found

    def origin(self, name: str) -> str:
        """Gives what it was before any cast or quantizer."""
        if name not in self.makers:
            return name
        (value,) = (value for value in self.makers[name].outputs if value.name == name)
        return [*itertools.takewhile(self.makers.__contains__, names_of(sources_of(value, _NO_STEP)))][-1]


class _Matcher:
    def __init__(self, ours: _Graph, theirs: _Graph) -> None:
        self._ours, self._theirs = ours, theirs
        self.pairs: dict[str, str] = {}
        self._by_values()
        agreeing = dict(self.pairs)
        # Values mislead where two weights were swapped, so the same operators in the same place outrank them.
        placed: dict[str, str] = {}
        while found := self._by_place(self._from_outputs(), placed):
            placed |= found
            taken = set(placed.values())
            agreeing = {name: other for name, other in agreeing.items() if name not in placed and other not in taken}
            self.pairs = agreeing | placed
        for name, other in agreeing.items():
            self.pairs |= self._hidden(ours.makers[name], theirs.makers[other], _DEEPEST) or {}

    def _distance(self, ours: str, theirs: str) -> float:
        if ours not in self._ours.shapes or self._ours.shapes[ours] != self._theirs.shapes.get(theirs):
            return math.inf
        pairs = zip(self._ours.values[ours], self._theirs.values[theirs], strict=True)
        return max(float(np.linalg.norm(first - second) / (np.linalg.norm(first) or 1.0)) for first, second in pairs)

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

    def _by_place(self, disputed: Sequence[tuple[str, str]], placed: dict[str, str]) -> dict[str, str]:
        """Gives those that both graphs make by the same operators from earlier pairs, with the tensors on the way."""
        found: dict[str, str] = {}
        for ours, theirs in disputed:
            earlier = self._hidden(self._ours.makers[ours], self._theirs.makers[theirs], _DEEPEST, overruling=True)
            found |= {} if earlier is None else {ours: theirs, **earlier}
        return {name: other for name, other in found.items() if name not in placed}

    def _hidden(self, ours: ir.Node, theirs: ir.Node, depth: int, *, overruling: bool = False) -> dict[str, str] | None:
        """Gives the tensors between two nodes and earlier pairs, if both graphs make them by the same operators.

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
            if (first in self.pairs and not overruling) or self._distance(first, second) == math.inf:
                return None
            makers = self._ours.makers[first], self._theirs.makers[second]
            if (earlier := self._hidden(*makers, depth - 1, overruling=overruling)) is None:
                return None
            found |= {first: second, **earlier}
        return found

    def _from_outputs(self) -> list[tuple[str, str]]:
        """Gives the tensors that stand in the same place, although one of them has another counterpart."""
        taken, seen, disputed = set(self.pairs.values()), set(self.pairs), []
        pending = [(name, name) for name in self._ours.outputs]
        while pending:
            ours, theirs = self._ours.origin(pending[-1][0]), self._theirs.origin(pending.pop()[1])
            if self.pairs.get(ours) == theirs or self._distance(ours, theirs) == math.inf:
                continue
            if ours in seen or theirs in taken:
                disputed.append((ours, theirs))
            if ours in seen:
                continue
            seen.add(ours)
            self.pairs[ours] = theirs
            # If it also stands for an earlier tensor, the source lacks what lies between the two.
            if theirs not in taken:
                first, second = self._ours.makers[ours], self._theirs.makers[theirs]
                pending += (
                    self._operands(first, second) if first.op_type == second.op_type else self._past(ours, theirs)
                )
        return disputed

    def _past(self, ours: str, theirs: str) -> list[tuple[str, str]]:
        """Gives the input of an operator that one graph has whole and the other in steps, as a LayerNormalization."""
        own, other = self._ours.entries(ours), self._theirs.entries(theirs)
        options = [*itertools.product(own[:1], other), *itertools.product(own, other[:1])]
        return [pair for pair in options if self._are_alike(*pair)][:1]

    def _are_alike(self, ours: str, theirs: str) -> bool:
        ours, theirs = self._ours.origin(ours), self._theirs.origin(theirs)
        if self._distance(ours, theirs) == math.inf:
            return False
        return self._ours.makers[ours].op_type == self._theirs.makers[theirs].op_type

    def _operands(self, ours: ir.Node, theirs: ir.Node) -> list[tuple[str, str]]:
        orders = [names_of(theirs.inputs)]
        if ours.op_type in _COMMUTATIVE:
            orders.append(orders[0][::-1])
        options = [list(zip(names_of(ours.inputs), order, strict=False)) for order in orders]
        return max(
            options,
            key=lambda pairs: sum(self._are_alike(*pair) + (self.pairs.get(pair[0]) == pair[1]) for pair in pairs),
        )


def align(source: ir.Model, reference: ir.Model, path: Path, calls: Sequence[Tensors]) -> None:
    """Renames the source's tensors, so that it shares a name with the reference only where they correspond."""
    ours, theirs = _Graph(reference, path, calls), _Graph(source, path, calls)
    pairs, builder = _Matcher(ours, theirs).pairs, Builder(source)
    edges = {"", *calls[0], *ours.outputs, *theirs.outputs}
    aliases = defaultdict(list)
    for name in ours.makers:
        if name in pairs and name not in edges and pairs[name] not in edges:
            aliases[pairs[name]].append(name)
    for value in [*source.graph.initializers.values(), *(value for node in source.graph for value in node.outputs)]:
        if value.name not in edges:
            value.name, *more = aliases.get(str(value.name)) or [f"{value.name}~source"]
            for alias in more:
                own_name, copy = value.name, builder.intercept(value, builder.Identity)
                value.name, copy.name = own_name, alias
                value = copy
    source.graph.sort()


def differences(reference: ir.Model, source: ir.Model) -> Iterator[str]:
    """Names the weights that only the first piece has, and the operators that either has more of."""

    def weights(model: ir.Model) -> dict[str | None, Array]:
        operands = (value for node in model.graph.all_nodes() for value in node.inputs if value and is_float(value))
        arrays = {value.name: array_of(value) for value in operands if constant_of(value) is not None}
        # They are sorted, since one export may store a matrix transposed.
        return {name: np.sort(array.astype(np.float32), None) for name, array in arrays.items() if array.size > 1}

    def operators(model: ir.Model) -> Counter[str]:
        return Counter(node.op_type for node in model.graph if node.op_type not in {*_NO_STEP, "Constant"})

    theirs = weights(source).values()
    for name, own in weights(reference).items():
        if not any(own.shape == other.shape and np.allclose(own, other, rtol=2**-7, atol=1e-6) for other in theirs):
            yield f"The engine's ONNX file has no weight there that equals the reference's {name!r}."
    before, after = operators(reference), operators(source)
    for word, counts in (("fewer", before - after), ("more", after - before)):
        if counts:
            listed = ", ".join(f"{count} {operator}" for operator, count in counts.items())
            yield f"Compared with the reference, the engine's ONNX file has {listed} {word} there."
