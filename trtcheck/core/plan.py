"""What a plan reveals of how it was built, and of its layers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class PlanFacts:
    """It does not reveal its optimization level or its memory pools, and seldom its precision."""

    file_bytes: int
    weight_bytes: int | None = None
    """From TensorRT 10.14."""
    flags: dict[str, str] = field(default_factory=dict)
    """Those of trtexec that it must have had, with their values."""
    layouts: dict[str, str] = field(default_factory=dict)
    """Of the inputs and outputs that are not linear."""
    aux_streams: int = 0
    tactic_sources: int = 0
    """As TensorRT's mask. Its defaults differ between versions, so a rebuild leaves this and the streams alone."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A kernel of an engine, or what TensorRT times as one."""

    name: str
    node: str = ""
    """The ONNX node that does most of its work, if the plan tells."""
    block: str = ""
    """The part of the model that it belongs to, such as `encoder.layer.3`."""
    precision: str = ""
    """The narrowest of its tensors, if the plan tells."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """By corner."""

    @property
    def kernel(self) -> str:
        """Its name without the numbers that change with every build."""
        return re.sub(r"_myl\d+_\d+|(?<=__mye)\d+", "", self.name)


@dataclass(frozen=True)
class ProfiledLayer:
    """As the runtime reports it for one call."""

    name: str
    milliseconds: float
    nodes: tuple[str, ...] = ()
    precision: str = ""


def are_mostly_placed(layers: Sequence[Layer]) -> bool:
    """Whether so many have a block that the others can be put down to the one before them."""
    return sum(bool(layer.block) for layer in layers) >= 0.6 * len(layers)


def merged(passes: Iterable[Sequence[Layer]]) -> list[Layer]:
    """Corners that ran the same kernels share one list of them."""
    lists: dict[tuple[str, ...], Sequence[Layer]] = {}
    for layers in passes:
        names = tuple(layer.name for layer in layers)
        pairs = zip(lists.get(names, layers), layers, strict=True)
        lists[names] = [replace(layer, milliseconds=known.milliseconds | layer.milliseconds) for known, layer in pairs]
    return [layer for layers in lists.values() for layer in layers]
