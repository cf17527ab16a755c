"""Which parts of a model take longer in one engine than in another."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtcheck.core import Layer, Timing
from trtcheck.core.text import milliseconds
from trtcheck.core.times import are_mostly_placed

_SHOWN, _WORTH_SHOWING = 5, 0.1


@dataclass(frozen=True, kw_only=True)
class Part:
    """Times are in milliseconds, with the profiler's own few microseconds in each layer."""

    name: str
    old: float
    new: float
    layer: str
    """Of the new engine's layers in it, the one that has added most."""

    @property
    def growth(self) -> float:
        return self.new - self.old

    def __str__(self) -> str:
        times = f"{milliseconds(self.old)} -> {milliseconds(self.new)} ms"
        where = "" if self.layer in ("", self.name) else f", most in {self.layer}"
        return f"{self.name}   {times}{where}"


def worst_corner(pairs: Iterable[tuple[Timing, Timing]]) -> str:
    """Of old and new timings, the one that has grown by the largest factor."""
    return max(pairs, key=lambda pair: pair[1].median / (pair[0].median or math.inf))[1].corner


def parts(old: Sequence[Layer], new: Sequence[Layer], corner: str) -> list[Part]:
    """In the order in which they run. None unless both engines have layers for this corner."""
    old, new = ([layer for layer in layers if corner in layer.milliseconds] for layers in (old, new))
    if not (old and new):
        return []
    is_placed = are_mostly_placed(old) and are_mostly_placed(new)
    labels = [_by_block(old), _by_block(new)] if is_placed else _between_shared_nodes(old, new)
    # Only at detailed verbosity does a layer tell a node that is not in its name.
    by_node = all(any(layer.node and layer.node not in layer.name for layer in layers) for layers in (old, new))
    times: dict[str, tuple[Counter[str], Counter[str]]] = {}
    for side, layers in ((1, new), (0, old)):
        for label, layer in zip(labels[side], layers, strict=True):
            kernel = layer.node if by_node and layer.node else layer.kernel
            times.setdefault(label, (Counter(), Counter()))[side][kernel] += layer.milliseconds[corner]  # type: ignore[assignment]
    return [
        Part(
            name=label,
            old=before.total(),
            new=after.total(),
            layer=next(iter(dict((after - before).most_common(1))), ""),
        )
        for label, (before, after) in times.items()
    ]


def slower(found: Sequence[Part]) -> list[Part]:
    """The few that have added most, first."""
    ranked = sorted((part for part in found if part.growth > 0), key=lambda part: -part.growth)
    return [part for part in ranked[:_SHOWN] if part.growth >= _WORTH_SHOWING * ranked[0].growth]


def lines(found: Sequence[Part], corner: str) -> Iterator[str]:
    added = sum(max(part.growth, 0) for part in found)
    if causes := slower(found):
        yield f"Where the time at {corner} was added, by the profiler:"
    for part in causes:
        yield f"{part.growth / added:>4.0%}  {part}"


def _by_block(layers: Sequence[Layer]) -> list[str]:
    labels = [next(layer.block for layer in layers if layer.block)]
    for layer in layers:
        labels.append(layer.block or labels[-1])
    return labels[1:]


def _between_shared_nodes(old: Sequence[Layer], new: Sequence[Layer]) -> list[list[str]]:
    """Without detailed verbosity most layers name no node. Those that do, in both engines, divide the model up."""
    blocks = {layer.node: layer.block for layer in old if layer.node}
    marks = list(dict.fromkeys(layer.node for layer in new if layer.node in blocks))
    names = ["the start", *(blocks[node] for node in marks), "the end"]
    stretches = [first if first == last else f"from {first} to {last}" for first, last in itertools.pairwise(names)]
    places = {node: place for place, node in enumerate(marks, 1)}

    def labelled(layers: Sequence[Layer]) -> Iterator[str]:
        place = 0
        for layer in layers:
            place = places.get(layer.node, place)
            yield blocks[layer.node] if layer.node in places else stretches[place]

    return [list(labelled(old)), list(labelled(new))]
