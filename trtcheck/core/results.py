"""What a check found, and a run's results together."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from trtcheck.core.calls import Score
from trtcheck.core.errors import indented
from trtcheck.core.text import counted, one_line
from trtcheck.core.times import Layer, Timing

# A change between runs matters if it takes this share of the room that there was above the threshold.
_NOTABLE = 0.1
_LARGEST_FUSION = 50


@dataclass(frozen=True)
class Figure:
    metric: str
    value: float
    low: float
    high: float
    least: float
    """This is the lowest value that passes."""
    count: int
    worst: tuple[tuple[str, float], ...] = ()
    """These samples have the lowest figures of their own."""

    def __str__(self) -> str:
        interval = f" (95% interval {self.low:.5g} to {self.high:.5g})" if self.count > 1 else ""
        rows = counted(self.count, "row")
        return f"{self.metric} is {self.value:.5g} on {rows}{interval}, and must be at least {self.least:g}"

    @property
    def is_doubtful(self) -> bool:
        """Tells whether it may reach `least` only by chance."""
        return self.low < self.least or self.count < 2

    def has_fallen_from(self, old: "Figure") -> bool:
        """Tells whether it has done so by more than chance, and by enough to matter."""
        is_sure = self.value < old.low and self.high < old.value
        return is_sure and old.value - self.value > _NOTABLE * abs(old.value - old.least)


Outcome = Literal["passed", "failed", "skipped", "inconclusive", "known", "unchanged"]
_GROWTH = 4.0
_NEGLIGIBLE = 1e-5


def no_longer_shows(reason: str) -> str:
    return f"the known failure {reason!r} no longer shows"


def has_grown(old_error: float, new_error: float) -> bool:
    """Tells whether it is several times larger, and more than float32's own noise."""
    return new_error > max(_GROWTH * old_error, _NEGLIGIBLE)


@dataclass(frozen=True)
class Trial:
    sizes: dict[str, int]
    status: str
    used: float = 0.0
    """No output took a larger share of its tolerance."""


@dataclass(frozen=True)
class SizesTried:
    """Counts the sizes of one dimension that have run with ordinary values."""

    valid: int
    tried: int
    in_all_runs: int

    @property
    def share(self) -> float:
        return self.tried / max(self.valid, 1)


@dataclass(frozen=True)
class ErrorMap:
    """Holds the largest error in each cell of a grid over a tensor: its last axis across, the others down."""

    tensor: str
    shape: tuple[int, ...]
    cells: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Drift:
    """Says how far one output of a rollout is from the reference's, relative to its size."""

    output: str
    step: int
    error: float
    allowed: float

    @property
    def used(self) -> float:
        return self.error / self.allowed if self.allowed else 0.0

    @property
    def is_out(self) -> bool:
        return self.error > self.allowed


@dataclass(frozen=True)
class LayerError:
    """Says how far one layer's result is off, relative to its size."""

    tensor: str
    label: str
    """It names the main node, for people to read."""
    nodes: tuple[str, ...]
    error: float
    """This is its own error, on the very inputs that it had."""
    allowed: float
    so_far: float
    """This is the error with all that it has inherited."""
    fault: str = ""
    """It says how it is out of tolerance, if it is."""

    @property
    def used(self) -> float:
        return self.error / self.allowed if self.allowed else 0.0


@dataclass(frozen=True)
class LayerComparison:
    """Holds the layers of a twin against its ONNX file, or those of that file against the reference."""

    subject: str
    against: str
    call: str
    layers: tuple[LayerError, ...]
    offered: int
    """The subject gave this many tensors, the outputs among them. Each that was matched ends a layer."""
    quantizes: bool = False
    """The subject is quantized and the other is not, so the layers' own errors are what that costs."""

    @property
    def wrong(self) -> list[LayerError]:
        return [layer for layer in self.layers if layer.fault]

    @property
    def nodes(self) -> int:
        return len({node for layer in self.layers for node in layer.nodes})

    @property
    def largest(self) -> int:
        return max((len(layer.nodes) for layer in self.layers), default=0)

    @property
    def sees_inside(self) -> bool:
        """It does not if most of the model is one layer, which is larger than any that TensorRT fuses."""
        return self.largest <= max(self.nodes / 2, _LARGEST_FUSION)


@dataclass
class Coverage:
    """Holds what `accuracy` has measured, and how much it could have seen."""

    has_medians: bool = False
    """The errors are those of the median case, since the engine is quantized."""
    typical_error: dict[str, float] = field(default_factory=dict)
    """By output, this is the error on the profile's min, opt and max, with inputs that are the same in every run."""
    detects: dict[str, float | None] = field(default_factory=dict)
    """By output, this is the smallest relative error that would have failed, or None if any could have passed."""
    sizes: dict[str, SizesTried] = field(default_factory=dict)
    unexercised: list[str] = field(default_factory=list)
    """It names branches that were never taken, and inputs that never changed an output."""

    @property
    def least_sensitive(self) -> float:
        return max(math.inf if size is None else size for size in self.detects.values())


@dataclass
class Speed:
    """Holds what `timing` has measured."""

    timings: list[Timing] = field(default_factory=list)
    baselines: list[Timing] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    baseline_layers: list[Layer] = field(default_factory=list)
    """It has these only if it has failed as slower than its baseline."""
    engine_bytes: int | None = None
    device_memory_bytes: int | None = None


@dataclass
class Result:
    engine: str
    profile: int
    check: str
    outcome: Outcome = "passed"
    headline: str = ""
    """It says in one line what is wrong."""
    details: list[str] = field(default_factory=list, compare=False)
    """These lines go under the headline. They are stored only as part of `message`."""
    message: str = ""
    runtime: str = ""
    reference: str = ""
    precision: str = ""
    """It also says where that came from."""
    precision_name: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    bounds: str = ""
    seconds: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)
    """It counts the cases by status."""
    worst: dict[str, Score] = field(default_factory=dict)
    """It has each output's score in the case with the largest error."""
    is_compared: bool = False
    """Values were compared with a reference or a golden."""
    is_unchecked: bool = False
    """It has failed because it could not be checked, and not because something is wrong."""
    dims: dict[str, tuple[int, int]] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    bundle: str | None = None
    known: list[str] = field(default_factory=list)
    """It has the reasons of the `known` entries that have shown."""
    digests: dict[str, str] = field(default_factory=dict)
    """It has the first digits of the plan's and the reference's hash."""
    error_map: ErrorMap | None = None

    # Each of the rest belongs to one check.
    coverage: Coverage = field(default_factory=Coverage)
    speed: Speed = field(default_factory=Speed)
    quality: list[Figure] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)
    """This is of the output that came nearest to its tolerance, or left it first."""
    inside: list[LayerComparison] = field(default_factory=list)

    @property
    def subject(self) -> str:
        return f"{self.engine}-p{self.profile}"

    @property
    def is_own(self) -> bool:
        """Tells whether it is that of a user's test which takes our fixtures. Then its `check` is the test's id."""
        return "::" in self.check

    @property
    def largest(self) -> Score | None:
        return max(self.worst.values(), key=lambda score: score.error, default=None)

    def fail(self, headline: str, *details: str) -> None:
        """A second failure is added under the first."""
        if self.outcome == "failed":
            self.message = indented(self.message, headline, *details)
            return
        title = f"{one_line(self.engine)}, profile {self.profile}: {headline}      {self.runtime}".rstrip()
        self.outcome = "failed"
        self.headline = headline
        self.message = indented(title, *details)
        self.details = list(details)


class CheckTraits(Protocol):
    """Has what the views of a run need to know of a check. `BaseCheck` explains each."""

    needs_reference: bool
    searches: bool
    plain_calls: bool


@dataclass
class Report:
    trtcheck: str
    started: str
    seed: int
    interrupted: bool
    results: list[Result]
    problems: list[str] = field(default_factory=list)
    """These have failed the run, besides its results."""

    @property
    def subjects(self) -> list[dict[str, Result]]:
        """Gives each profile's results by check. An engine that was unchanged has not run, and is left out."""
        return list(by_subject(result for result in self.results if result.outcome != "unchanged").values())


def by_subject(results: Iterable[Result]) -> dict[tuple[str, int], dict[str, Result]]:
    """Gives each engine and profile with its results by check; those with a failure first."""
    rows: dict[tuple[str, int], dict[str, Result]] = {}
    for result in results:
        row = rows.setdefault((result.engine, result.profile), {})
        if result.check not in row or row[result.check].outcome != "failed":  # It may have run on several hosts.
            row[result.check] = result
    return dict(sorted(rows.items(), key=lambda row: (all(r.outcome != "failed" for r in row[1].values()), row[0])))
