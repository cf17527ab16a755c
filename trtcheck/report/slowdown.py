"""Which parts of a model take longer in one engine than in another."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtcheck.core import Layer, Timing, milliseconds
from trtcheck.core.times import are_mostly_placed

_SHOWN, _WORTH_SHOWING = 5, 0.1


@dataclass(frozen=True)
class Part:
    """Times are in milliseconds, with the profiler's own few microseconds in each layer."""

    name: str
    old: float
    new: float
    layer: str
    """This is the one among the new engine's layers in it that has added most."""

    @property
    def growth(self) -> float:
        return self.new - self.old


def worst_corner(pairs: Iterable[tuple[Timing, Timing]]) -> str:
    """Gives the corner whose time has grown by the largest factor, from pairs of old and new timings."""
    return max(pairs, key=lambda pair: pair[1].median / (pair[0].median or math.inf))[1].corner


def parts(old: Sequence[Layer], new: Sequence[Layer], corner: str) -> list[Part]:
    """Gives them in the order in which they run. There are none unless both engines have layers for this corner."""
    old, new = ([layer for layer in layers if corner in layer.milliseconds] for layers in (old, new))
    if not (old and new):
        return []
    is_placed = are_mostly_placed(old) and are_mostly_placed(new)
    # Without detailed verbosity most layers name no node. Those that do, in both engines, are all there is to go by.
    blocks = {layer.node: layer.block for layer in old if layer.node}
    shared = {layer.node: blocks[layer.node] for layer in new if layer.node in blocks}
    # Only at detailed verbosity does a layer tell a node that is not in its name.
    by_node = all(any(layer.node not in layer.name for layer in layers) for layers in (old, new))

    def times(layers: Sequence[Layer]) -> dict[str, dict[str, float]]:
        by_part: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        labelled = _by_block(layers) if is_placed else _by_stretch(layers, shared)
        for name, layer in labelled:
            by_part[name][layer.node if by_node and layer.node else layer.kernel] += layer.milliseconds[corner]
        return by_part

    before, after = times(old), times(new)
    found = []
    for name in after | before:
        was, now = before[name], after[name]
        grown = [kernel for kernel in now if now[kernel] > was[kernel]]
        most = max(grown, key=lambda kernel: now[kernel] - was[kernel], default="")
        found.append(Part(name, sum(was.values()), sum(now.values()), most))
    return found


def slower(found: Sequence[Part]) -> list[Part]:
    """Gives the few that have added most, in that order."""
    ranked = sorted(found, key=lambda part: -part.growth)[:_SHOWN]
    return [part for part in ranked if part.growth > 0 and part.growth >= _WORTH_SHOWING * ranked[0].growth]


def lines(found: Sequence[Part], corner: str) -> Iterator[str]:
    added = sum(max(part.growth, 0) for part in found)
    if causes := slower(found):
        yield f"Where the time at {corner} was added, by the profiler:"
    for part in causes:
        times = f"{milliseconds(part.old)} -> {milliseconds(part.new)} ms"
        where = "" if part.layer in ("", part.name) else f", most in {part.layer}"
        yield f"{part.growth / added:>4.0%}  {part.name}   {times}{where}"


def _by_block(layers: Sequence[Layer]) -> Iterator[tuple[str, Layer]]:
    """Gives each layer with its part. One that has no block counts for the block before it."""
    block = next(layer.block for layer in layers if layer.block)
    for layer in layers:
        block = layer.block or block
        yield block, layer


def _by_stretch(layers: Sequence[Layer], blocks: dict[str, str]) -> Iterator[tuple[str, Layer]]:
    """Gives each layer with its part. The nodes in `blocks` divide the model up, and the rest lie between them."""
    names = ["the start", *blocks.values(), "the end"]
    places = {node: place for place, node in enumerate(blocks, 1)}
    place = 0
    for layer in layers:
        place = places.get(layer.node, place)
        first, last = names[place : place + 2]
        if layer.node in blocks or first == last:
            yield first, layer
        else:
            yield f"from {first} to {last}", layer
