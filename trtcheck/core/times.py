"""Measured times: those of a call, and those of an engine's layers."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

_STRETCHES = 5
# The key, in a result's environment, of what NVML saw besides the engine. `diff` gates on no such result.
DISTURBANCE = "disturbance"
_NOISE_FACTOR = 3
ON_THE_HOST = ("single", "blocking", "cpu")
"""Part of the time of these methods is the host's. For a small detector it differed by 8% between processes."""
HOST_THRESHOLD = 0.2


@dataclass(frozen=True)
class Timing:
    """Times are in milliseconds."""

    corner: str
    call: str
    """It has the inputs' dtypes and shapes."""
    profile: str
    """It has the profile's bounds, which stay the same when profiles are reordered."""
    method: str
    """It is queued, graph, single or cpu. Older files also have blocking."""
    median: float
    p5: float
    p95: float
    p99: float
    enqueue: float
    samples: tuple[float, ...]
    steady: bool = True
    clock_mhz: int | None = None
    power_limit_w: int | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.profile, self.call, self.method

    @property
    def waits(self) -> bool:
        return self.method in ON_THE_HOST

    @property
    def noise(self) -> float:
        """Gives how much the median moves from one stretch of the measurement to the next."""
        size = max(len(self.samples) // _STRETCHES, 1)
        medians = [statistics.median(self.samples[start : start + size]) for start in range(0, len(self.samples), size)]
        return statistics.pstdev(medians) if medians else 0.0

    def is_over(self, baseline: Timing, threshold: float) -> bool:
        return self.median > (1 + threshold) * baseline.median

    def doubt(self, baseline: Timing, threshold: float) -> str | None:
        """Says why a timing that `is_over` its baseline cannot be put down to the engine, if it cannot."""
        now, then = self.clock_mhz, baseline.clock_mhz
        if now and then and self.median * now / then <= baseline.median * (1 + threshold):
            return f"the GPU runs at {now} MHz, and ran at {then} MHz for the baseline"
        now, then = self.power_limit_w, baseline.power_limit_w
        if now and then and now < then:
            return f"the GPU is limited to {now} W, and had {then} W for the baseline"
        if self.waits:  # A busy host delays some calls, but not the quickest.
            is_gross = self.is_over(baseline, HOST_THRESHOLD) and self.p5 > (1 + HOST_THRESHOLD) * baseline.p5
            return None if is_gross else "this engine waits for the host within a call, so its time depends on the host"
        if not self.steady:
            return "the time never became steady"
        noise = math.hypot(self.noise, baseline.noise)
        return None if self.median - baseline.median > _NOISE_FACTOR * noise else "the times are too noisy to tell"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer is a kernel of an engine, or what TensorRT times as one."""

    name: str
    node: str = ""
    """This ONNX node does most of its work, if the plan tells."""
    block: str = ""
    """It belongs to this part of the model, such as `encoder.layer.3`."""
    precision: str = ""
    """It is that of its narrowest tensor, if the plan tells."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """They go by corner."""

    @property
    def kernel(self) -> str:
        """Gives its name without the numbers that change with every build."""
        return re.sub(r"_myl\d+_\d+|(?<=__mye)\d+", "", self.name)


@dataclass(frozen=True)
class ProfiledLayer:
    """It is a layer as the runtime reports it for one call."""

    name: str
    milliseconds: float
    nodes: tuple[str, ...] = ()
    precision: str = ""


def are_mostly_placed(layers: Sequence[Layer]) -> bool:
    """Tells whether so many have a block that the others can be put down to the one before them."""
    return sum(bool(layer.block) for layer in layers) >= 0.6 * len(layers)


def merged(passes: Iterable[Sequence[Layer]]) -> list[Layer]:
    """Corners that ran the same kernels share one list of them."""
    lists: dict[tuple[str, ...], Sequence[Layer]] = {}
    for layers in passes:
        names = tuple(layer.name for layer in layers)
        pairs = zip(lists.get(names, layers), layers, strict=True)
        lists[names] = [replace(layer, milliseconds=known.milliseconds | layer.milliseconds) for known, layer in pairs]
    return [layer for layers in lists.values() for layer in layers]
