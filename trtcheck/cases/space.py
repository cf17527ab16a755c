"""The valid inputs of one profile."""

from __future__ import annotations

import dataclasses
import functools
import graphlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

from trtcheck.cases import formula
from trtcheck.core import DTYPES, Case, Shape

Sizes = dict[str, int]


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

    @property
    def count(self) -> int:
        return (self.max - self.min) // self.step + 1

    def nth(self, index: int) -> int:
        return self.min + index * self.step

    def snap(self, size: int) -> int:
        """The largest valid size that is no larger, or else the smallest."""
        return self.nth(min(max((size - self.min) // self.step, 0), self.count - 1))

    def narrowed(self, low: int, high: int, step: int, reason: str) -> Dim:
        dim = dataclasses.replace(self, min=low, max=high, step=step, reason=reason)
        return dataclasses.replace(dim, opt=dim.snap(self.opt), max=dim.snap(high))

    def __str__(self) -> str:
        if self.formula:
            rule = f"= {self.formula}"
        else:
            rule = f"{self.min} to {self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")
        return f"{self.name} {rule}" + (f" ({self.reason})" if self.reason else "")


@dataclass(frozen=True)
class Feed:
    """How to make one input."""

    name: str
    dtype: str
    sizes: tuple[int | str, ...]
    """The shape, or a shape tensor's values: numbers and names of dimensions."""
    kind: str = "values"
    """values, mask, length or shape."""
    distributions: tuple[str, ...] = ()
    """The ordinary one comes first."""
    range: tuple[float, float] | None = None
    limit: int | str | None = None
    """The size that a length may reach, or that an index stays below."""
    shape: Shape = ()
    """Of a shape tensor."""
    reason: str = ""

    def __str__(self) -> str:
        what = {"values": "any values", "mask": "a mask", "shape": "a shape tensor"}.get(self.kind, "")
        if self.kind == "length":
            what = f"lengths up to {self.limit}"
        elif self.range:
            what = f"{self.range[0]} to {self.range[1]}"
        elif self.limit is not None:
            what = f"below {self.limit}"
        return f"{self.name}: {what}" + (f" ({self.reason})" if self.reason else "")


@dataclass(frozen=True)
class Space:
    profile: int
    dims: Mapping[str, Dim]
    """A dimension with a formula comes after those that it uses."""
    feeds: Mapping[str, Feed]
    adjust: str | None = None
    """`module:function`, the user's last word on each case."""

    @functools.cached_property
    def free(self) -> tuple[Dim, ...]:
        return tuple(dim for dim in self.dims.values() if not dim.formula)

    @property
    def shape_count(self) -> int:
        return math.prod(dim.count for dim in self.free)

    def with_dims(self, *changed: Dim) -> Space:
        dims = {**self.dims, **{dim.name: dim for dim in changed}}
        return dataclasses.replace(self, dims=in_order(dims))

    def resolve(self, free: Mapping[str, int]) -> Sizes:
        sizes = dict(free)
        for dim in self.dims.values():
            if dim.formula:
                sizes[dim.name] = formula.evaluate(dim.formula, sizes)
        return sizes

    def admits(self, free: Mapping[str, int]) -> bool:
        if set(free) != {dim.name for dim in self.free}:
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
                moves = (dim.snap(sizes[dim.name] + sign * stride * dim.step) for sign in (0, -1, 1))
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
    sorter = graphlib.TopologicalSorter[str](dict.fromkeys(dims, ()))
    for name, dim in dims.items():
        sorter.add(name, *sorted(formula.names_in(dim.formula or "") or ()))
    return {name: dims[name] for name in sorter.static_order()}
