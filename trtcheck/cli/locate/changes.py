"""The cheap changes that may make an engine pass, around the place of its fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from trtcheck.building.recipe import Recipe
from trtcheck.cases.space import Space, spell
from trtcheck.config.settings import Settings, ShapeRange
from trtcheck.core import Shape, counted, show_shape
from trtcheck.graph import cut, definitions
from trtcheck.graph.flow import PLUMBING
from trtcheck.graph.values import name_of, names_of, outputs_of

_LEVELS = ("5", "1")
_NEAREST = (2, 8, 32)


@dataclass(frozen=True)
class Change:
    words: str
    settings: dict[str, Any]
    of_the_build: bool = True
    """Its settings are those of the `build` table."""

    def applied_to(self, settings: Settings) -> Settings:
        if self.of_the_build:
            return replace(settings, build=replace(settings.build, **self.settings))
        return replace(settings, **self.settings)


class Place:
    """Holds some nodes of the file that the engine was built from, and the tensor that they end in."""

    def __init__(self, recipe: Recipe, tensor: str, nodes: Sequence[str] = ()) -> None:
        flow = definitions.load(recipe.source.path, recipe.target.settings.operators)
        graph = cut.Cutter(flow.model)
        self._floats = flow.data.intersection(flow.floats)

        def computes(node: ir.Node) -> bool:
            has_floats = any(value in flow.floats for value in (*node.inputs, *node.outputs))
            return has_floats and node.op_type not in {*PLUMBING, "Constant", "Shape"}

        self.every = list(filter(computes, graph.needed(graph.outputs)[0]))
        reached = [graph.values[tensor].producer()] if tensor in graph.values else []
        seen = set(reached)
        for node in reached:
            earlier = [other for other in node.predecessors() if other not in seen] if node else []
            seen.update(earlier)
            reached += earlier
        self.before = [node for node in reached if node and computes(node)]
        """It has the nodes that lead to the tensor, the nearest first."""
        self.nodes = [node for node in self.every if name_of(node) in nodes]

    @property
    def tensors(self) -> list[str]:
        """Gives those in and around its nodes."""
        values = dict.fromkeys((*(value for node in self.nodes for value in node.inputs), *outputs_of(self.nodes)))
        return names_of(
            value for value in values if value in self._floats and value.producer() and not value.is_graph_output()
        )


def in_float32(recipe: Recipe, place: Place, *, widening: bool) -> Iterator[Change]:
    """Gives the place's own nodes first. With `widening`, ever more of those before it follow, and at last all."""
    groups = [place.nodes]
    if widening:
        groups += [*([*place.nodes, *place.before[:count]] for count in _NEAREST), place.every]
    build = recipe.target.settings.build
    for group in dict.fromkeys(map(frozenset, filter(None, groups))):
        names = [name_of(node) for node in place.every if node in group]
        settings: dict[str, Any] = {"keep_float32": tuple(dict.fromkeys((*build.keep_float32, *names)))}
        if len(names) == len(place.every) > _NEAREST[-1]:
            settings["keep_float32"] = ("*",)
        if not (recipe.source.half or build.convert or recipe.source.quantized):
            settings["convert"] = "autocast"
        yield Change(f"{counted(len(names), 'node')} in float32", settings)


def of_the_builder(recipe: Recipe, place: Place, *, specializes: bool) -> Iterator[Change]:
    settings = recipe.target.settings
    if tensors := place.tensors:
        unfuse = tuple(dict.fromkeys((*settings.build.unfuse, *tensors)))
        yield Change(f"no fusion across {counted(len(tensors), 'tensor')}", {"unfuse": unfuse})
    if specializes and settings.kernel_specialization != "none":
        yield Change("kernel specialization off", {"kernel_specialization": "none"}, of_the_build=False)
    flag = "--builderOptimizationLevel"
    words = [word for word in recipe.command.words if not word.startswith(f"{flag}=")]
    for level in _LEVELS:
        if level not in recipe.command.values(flag):
            line = replace(recipe.command, words=(*words, f"{flag}={level}")).line
            yield Change(f"optimization level {level}", {"trtexec": line})


def of_the_profile(recipe: Recipe, space: Space, failing: dict[str, Shape]) -> Iterator[Change]:
    """Gives the profile split at the failing size of its widest dimension, and then that shape alone in its place."""
    if not space.varying:
        return
    opt = space.sizes_in(failing)
    widest = max(space.varying, key=lambda dim: dim.count).name
    middle = {widest: opt[widest]}

    def profiles(*parts: Sequence[dict[str, int]]) -> dict[str, Any]:
        every = list(recipe.target.settings.profiles)
        every[space.profile : space.profile + 1] = (
            {
                name: ShapeRange(*(spell(feed.sizes, space.resolve(corner)) for corner in (low, high, opt)))
                for name, feed in space.feeds.items()
            }
            for low, high in parts
        )
        return {"profiles": tuple(every)}

    halves = (space.corner("min"), space.corner("max", **middle)), (space.corner("min", **middle), space.corner("max"))
    yield Change(f"the profile split at {widest} = {opt[widest]}", profiles(*halves), of_the_build=False)
    shapes = ", ".join(f"{name} {show_shape(shape)}" for name, shape in failing.items())
    yield Change(f"a static profile, which takes only {shapes}", profiles((opt, opt)), of_the_build=False)
