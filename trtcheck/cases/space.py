"""The valid inputs of one profile."""

from __future__ import annotations

import bisect
import functools
import graphlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trtcheck.cases import formula
from trtcheck.core import DTYPES, Case, Mask, Shape
from trtcheck.core.facts import Range

Sizes = dict[str, int]
CONFIGURED, NAMED = "configured", "named so in the ONNX"
RANGED = "all that the reference takes"
_SHOWN_RUNS = 2


@dataclass(frozen=True)
class Dim:
    """A size that varies: an axis, or one value of a shape tensor. It is `min` plus some `step`s."""

    name: str
    min: int
    opt: int
    max: int
    step: int = 1
    formula: str | None = None
    reason: str = ""
    """Where a step, a formula or narrower bounds come from."""
    only: tuple[int, ...] = ()
    """The valid sizes, where no step gives them."""

    @property
    def sizes(self) -> Sequence[int]:
        return self.only or range(self.min, self.max + 1, self.step)

    @property
    def count(self) -> int:
        return len(self.sizes)

    def nth(self, index: int) -> int:
        """Beyond the ends, the first or the last."""
        return self.sizes[min(max(index, 0), self.count - 1)]

    def index(self, size: int) -> int:
        """Of the largest valid size that is no larger."""
        return bisect.bisect(self.only, size) - 1 if self.only else (size - self.min) // self.step

    def snap(self, size: int, further: int = 0) -> int:
        """The largest valid size that is no larger, or else the smallest; or the one that many `further`."""
        return self.nth(self.index(size) + further)

    def narrowed(self, low: int, high: int, step: int, reason: str) -> Dim:
        dim = replace(self, min=low, max=high, step=step, reason=reason)
        return replace(dim, opt=dim.snap(self.opt), max=dim.snap(high))

    def limited_to(self, sizes: Sequence[int], reason: str) -> Dim:
        steps = {after - before for before, after in itertools.pairwise(sizes)} or {1}
        listed = replace(self, only=tuple(sizes) if len(steps) > 1 else ())
        return listed.narrowed(sizes[0], sizes[-1], 1 if listed.only else steps.pop(), reason)

    def __str__(self) -> str:
        if self.formula:
            rule = f"= {self.formula}"
        elif self.only:
            rule = show_sizes(self.only)
        else:
            rule = f"{self.min} to {self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")
        return f"{self.name} {rule}" + (f" ({self.reason})" if self.reason else "")


def show_sizes(sizes: Sequence[int]) -> str:
    runs = [[size for _, size in run] for _, run in itertools.groupby(enumerate(sizes), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts if len(texts) <= _SHOWN_RUNS + 2 else [*texts[:_SHOWN_RUNS], "...", texts[-1]])


@dataclass(frozen=True)
class Feed:
    """How to make one input."""

    name: str
    dtype: str
    sizes: tuple[int | str, ...]
    """The shape, or a shape tensor's values: numbers and names of dimensions."""
    kind: str = "values"
    """As in `InputFact`, which explains the fields that both have; or shape."""
    distributions: tuple[str, ...] = ()
    """The ordinary one comes first."""
    range: Range | None = None
    other_range: Range | None = None
    is_whole: bool = False
    values: tuple[float, ...] = ()
    constants: tuple[float, ...] = ()
    limit: int | str | None = None
    """The size that a length may reach, that an index stays below, or of the cache that positions continue."""
    span: int | str = 1
    mask: Mask = field(default_factory=Mask)
    area: tuple[int | str, ...] = ()
    usual: tuple[float, float, float, float] | None = None
    """The samples' mean, standard deviation, least and largest value, which its ordinary values follow."""
    padding: str = "both"
    shape: Shape = ()
    """Of a shape tensor."""
    reason: str = ""

    def __str__(self) -> str:
        also = f", often {', '.join(map(show_number, self.constants))}" if self.constants else ""
        return f"{self.name}: {self._what()}{also}" + (f" ({self.reason})" if self.reason else "")

    def _what(self) -> str:
        if self.kind == "mask":
            pad = f"{self.mask.pad:g}" + ("" if self.mask.is_sure else f" or {self.mask.keep:g}")
            return f"a mask with {pad} on padding" + ("" if self.padding == "both" else f" on the {self.padding}")
        if self.kind in ("length", "offsets"):
            return f"lengths up to {self.limit}" if self.kind == "length" else f"offsets from 0 to below {self.limit}"
        if self.kind in ("shape", "positions"):
            return "a shape tensor" if self.kind == "shape" else "positions that count the tokens"
        if self.values:
            return f"one of {', '.join(map(show_number, self.values))}"
        if self.area and self.range:
            return f"boxes all over {' x '.join(map(str, self.area))} cells of {self.range[1]:g}"
        if self.range:
            ranges = ", or ".join(f"{low} to {high}" for low, high in filter(None, (self.range, self.other_range)))
            return f"boxes within {ranges}" if self.kind == "boxes" else ranges
        if self.limit is not None:
            return f"below {self.limit}" if self.span == 1 else f"up to {self.limit} - {self.span}"
        return "values like those of the samples" if self.usual else "any values"


def show_number(value: float) -> str:
    return str(int(value) if value == int(value) else value)


@dataclass(frozen=True)
class Space:
    profile: int
    dims: Mapping[str, Dim]
    """A dimension with a formula comes after those that it uses."""
    feeds: Mapping[str, Feed]
    adjust: str | None = None
    """`module:function`, the user's last word on each case."""
    broadcasts: tuple[Sizes, ...] = ()
    """Sizes that break a tie, since the reference takes one row of an input against many of another."""

    @functools.cached_property
    def free(self) -> tuple[Dim, ...]:
        return tuple(dim for dim in self.dims.values() if not dim.formula)

    @property
    def shape_count(self) -> int:
        return math.prod(dim.count for dim in self.free)

    def with_dims(self, *changed: Dim) -> Space:
        dims = {**self.dims, **{dim.name: dim for dim in changed}}
        return replace(self, dims=in_order(dims))

    def unpadded(self, case: Case) -> Case:
        whole = tuple((name, "full") for name, feed in self.feeds.items() if "full" in feed.distributions)
        return replace(case, values=whole)

    def with_feeds(self, *changed: Feed) -> Space:
        return replace(self, feeds={**self.feeds, **{feed.name: feed for feed in changed}})

    def leader(self, size: int | str) -> int | str:
        """The dimension that this one is tied to, or else itself."""
        while isinstance(size, str) and (tied := self.dims[size].formula) and tied in self.dims:
            size = tied
        return size

    def resolve(self, free: Mapping[str, int]) -> Sizes:
        sizes = dict(free)
        for dim in self.dims.values():
            if dim.formula and dim.name not in free:
                sizes[dim.name] = formula.evaluate(dim.formula, sizes)
        return sizes

    def admits(self, free: Mapping[str, int]) -> bool:
        if set(free) != {dim.name for dim in self.free} and free not in self.broadcasts:
            return False
        return all(self.dims[name].snap(size) == size for name, size in self.resolve(free).items())

    def corner(self, which: str, **changes: int) -> Sizes:
        """The sizes at "min", "opt" or "max", but for `changes`."""
        return self.fit({**{dim.name: getattr(dim, which) for dim in self.free}, **changes}, keep=set(changes))

    def fit(self, wanted: Mapping[str, int], keep: set[str] | None = None) -> Sizes:
        """Valid sizes near the wanted ones. Those in `keep` are the last to give way."""
        sizes = {dim.name: dim.snap(wanted[dim.name]) for dim in self.free}
        if len(self.free) == len(self.dims):
            return sizes
        order = sorted(self.free, key=lambda dim: dim.name in (keep or ()))
        for dim in order * 2:
            if not self._excess(sizes):
                break
            # The excess of a sum or a product falls toward one side, so halving the stride finds its low point.
            stride = 1 << dim.count.bit_length()
            while stride:
                moves = (dim.snap(sizes[dim.name], sign * stride) for sign in (0, -1, 1))
                best = min(
                    moves, key=lambda size: (self._excess({**sizes, dim.name: size}), abs(size - wanted[dim.name]))
                )
                stride = stride // 2 if best == sizes[dim.name] else stride
                sizes[dim.name] = best
        return sizes

    def _excess(self, free: Mapping[str, int]) -> int:
        return sum(abs(self.dims[name].snap(size) - size) for name, size in self.resolve(free).items())

    def case(self, sizes: Mapping[str, int], seed: int = 0, label: str = "") -> Case:
        return Case(self.profile, tuple(sizes.items()), seed=seed, label=label)

    def shapes(self, case: Case) -> dict[str, Shape]:
        sizes = self.resolve(dict(case.sizes))
        return {
            name: feed.shape if feed.kind == "shape" else spell(feed.sizes, sizes) for name, feed in self.feeds.items()
        }

    def input_bytes(self, case: Case) -> int:
        shapes = self.shapes(case)
        return sum(math.prod(shapes[name]) * DTYPES[feed.dtype].numpy.itemsize for name, feed in self.feeds.items())

    def describe(self) -> list[str]:
        return [*map(str, self.dims.values()), *map(str, self.feeds.values())]


def spell(sizes: tuple[int | str, ...], dims: Mapping[str, int]) -> Shape:
    return tuple(dims[size] if isinstance(size, str) else size for size in sizes)


def in_order(dims: Mapping[str, Dim]) -> dict[str, Dim]:
    """The free dimensions as they came, then each other after those that it uses. Raises graphlib's CycleError."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(dims, ()))
    for name, dim in dims.items():
        sorter.add(name, *sorted(formula.names_in(dim.formula or "") or ()))
    return {name: dims[name] for name in sorter.static_order()}
