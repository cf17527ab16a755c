"""A twin against the ONNX file that it was built from: which tensor of the graph each of TensorRT's stands for.

TensorRT names the nodes of the layer that made a tensor. Which of their results it is, and in which order its axes are,
shows only in its values.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtcheck.core import Array, RunError, Shape, Tensors, dtypes
from trtcheck.graph.flow import CASTS, MOVES, unchanged
from trtcheck.graph.values import names_of, outputs_of, result_of
from trtcheck.layers.walk import NEAR, Walk

_ELEMENTS = 256
_MOST_AXES = 6


class _Match(NamedTuple):
    name: str
    shape: Shape
    axes: Shape
    own_axes: Shape
    """The graph's tensor with its `axes` in this order has the elements of TensorRT's with its `own_axes`."""
    distance: float

    def arranged(self, array: Array) -> Array:
        moved = array.transpose(self.own_axes).reshape([self.shape[axis] for axis in self.axes])
        return np.asarray(moved.transpose(np.argsort(self.axes)), order="C")


class Matcher:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._graph = walk.graph
        self.offered = 0
        """It counts the tensors that are of a type to be matched."""
        self._nodes: dict[str, list[ir.Node]] = defaultdict(list)
        for node in walk.graph.model.graph:
            self._nodes[str(node.name)].append(node)
            self._nodes[f"node_of_{result_of(node).name}"].append(node)  # As TensorRT's parser calls one with no name.

    def take(self, name: str, nodes: Collection[str], array: Array) -> None:
        """Hands the tensor to the walk, if it can be one of the graph."""
        walk = self._walk
        is_code = dtypes.name_of(array) in ("int8", "fp8")
        if not (is_code or dtypes.is_float(array)):
            return
        self.offered += 1
        if not (candidates := self._candidates(name, nodes, is_code)):
            return
        values = self._values(candidates, walk.held)
        matches = _matches(values, array)
        if walk.doubts:  # It may follow from a faulty one.
            with contextlib.suppress(RunError):
                matches += _matches(self._values(candidates, walk.held | walk.doubts), array)
        if matches:
            match = self._choose(matches)
            walk.take(match.name, match.arranged(array), own=values[match.name], is_guess=match.distance >= NEAR)

    def _candidates(self, name: str, nodes: Collection[str], is_code: bool) -> list[str]:
        standard = self._walk.standard
        graph = self._graph
        held = self._walk.held
        made = [graph.values.get(name), *outputs_of(node for label in nodes for node in self._nodes[label])]
        names = standard.places.intersection(names_of(standard.flow.downstream(made, unchanged)))
        names &= graph.live(held).difference(held, graph.outputs)
        return sorted((name for name in sorted(names) if (name in standard.codes) == is_code), key=graph.place_of)

    def _values(self, candidates: Sequence[str], start: Tensors) -> Tensors:
        given = {name: value for name, value in start.items() if name not in candidates}
        return self._graph.run(candidates, given)

    def _choose(self, matches: Sequence[_Match]) -> _Match:
        least = min(match.distance for match in matches)
        if least < NEAR:  # Of those with the same values, the first has the most readers.
            return next(match for match in matches if match.distance <= 1.5 * least)
        # It is far off, or no tensor of the graph. If it is one, that is likely the layer's last result.
        makers = {match.name: self._graph.values[match.name].producer() for match in matches}
        last = [name for name, node in makers.items() if node and node.op_type not in MOVES | CASTS][-1:]
        return min(matches, key=lambda match: match.distance * (0.85 if match.name in last else 1))


def _matches(values: Tensors, array: Array) -> list[_Match]:
    """Gives each tensor of the right size with its best layout. A few wild elements count for little."""
    own_orders, own = _samples(array)
    matches = []
    for name, value in values.items():
        if value.size == array.size:
            orders, wanted = _samples(value)
            scale = np.abs(wanted).mean() or 1
            distances = np.minimum(np.abs(wanted[:, None] - own[None]) / scale, 1).mean(-1)
            distances[0, 0] *= 0.9  # Where the values say nothing, the plain order is the likeliest.
            row, column = np.unravel_index(distances.argmin(), distances.shape)
            matches.append(_Match(name, value.shape, orders[row], own_orders[column], float(distances.min())))
    return matches


def _samples(array: Array) -> tuple[list[Shape], Array]:
    """Gives each order of its axes, and for each the elements at the same few places."""
    long = [axis for axis, size in enumerate(array.shape) if size > 1]
    short = [axis for axis, size in enumerate(array.shape) if size == 1]
    permutations = itertools.permutations(long) if len(long) <= _MOST_AXES else [long]
    orders = [(*short, *axes) for axes in permutations]
    places = np.random.default_rng(0).integers(array.size, size=_ELEMENTS)
    rows = np.array([array.transpose(order).flat[places] for order in orders], np.float32)
    return orders, np.clip(np.nan_to_num(rows), -6e4, 6e4)
