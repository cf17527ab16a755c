"""The valid inputs of one profile."""

from __future__ import annotations

import bisect
import functools
import graphlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trtcheck.cases import formula
from trtcheck.core import DTYPES, Case, Mask, Shape
from trtcheck.core.facts import Domain

Sizes = dict[str, int]
CONFIGURED = "configured"
NAMED = "named so in the ONNX"
RANGED = "all that the reference takes"


@dataclass(frozen=True)
class Dim:
    """Describes a size that varies: an axis, or one value of a shape tensor. It is `min` plus some `step`s."""

    name: str
    min: int
    opt: int
    max: int
    step: int = 1
    formula: str | None = None
    reason: str = ""
    """It says where a step, a formula or narrower bounds come from."""
    only: tuple[int, ...] = ()
    """These are the valid sizes, where no step gives them."""

    @property
    def sizes(self) -> Sequence[int]:
        return self.only or range(self.min, self.max + 1, self.step)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def corners(self) -> Shape:
        return self.min, self.opt, self.max

    def nth(self, index: int) -> int:
        """Beyond the ends, it gives the first size or the last."""
        return self.sizes[min(max(index, 0), self.count - 1)]

    def index(self, size: int) -> int:
        """Gives the index of the largest valid size that is no larger."""
        return bisect.bisect(self.only, size) - 1 if self.only else (size - self.min) // self.step

    def snap(self, size: int, further: int = 0) -> int:
        """Gives the largest valid size that is no larger, or else the smallest. It then moves `further` sizes on."""
        return self.nth(self.index(size) + further)

    def takes(self, size: int) -> bool:
        return self.snap(size) == size

    def narrowed(self, low: int, high: int, step: int, reason: str) -> Dim:
        dim = replace(self, min=low, max=high, step=step, reason=reason)
        return replace(dim, opt=dim.snap(self.opt), max=dim.snap(high))

    def limited_to(self, sizes: Sequence[int], reason: str) -> Dim:
        step, *others = {after - before for before, after in itertools.pairwise(sizes)} or {1}
        dim = replace(self, only=tuple(sizes) if others else ())
        return dim.narrowed(sizes[0], sizes[-1], 1 if others else step, reason)

    def __str__(self) -> str:
        if self.formula:
            rule = f"= {self.formula}"
        elif self.only:
            rule = _show_sizes(self.only)
        else:
            rule = f"{self.min} to {self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")
        return f"{self.name} {rule}" + (f" ({self.reason})" if self.reason else "")


def _show_sizes(sizes: Sequence[int]) -> str:
    known = set(sizes)
    firsts = [size for size in sizes if size - 1 not in known]
    lasts = [size for size in sizes if size + 1 not in known]
    runs = [f"{first} to {last}" if last > first else f"{first}" for first, last in zip(firsts, lasts, strict=True)]
    if len(runs) > 4:
        runs[2:-1] = ["..."]
    return ", ".join(runs)


@dataclass(frozen=True, kw_only=True)
class Feed(Domain):
    """Says how to make one input. It has the fields of an `InputFact`, with dimensions in place of axes."""

    name: str
    dtype: str
    sizes: tuple[int | str, ...]
    """This is the shape, or a shape tensor's values, in numbers and names of dimensions."""
    distributions: tuple[str, ...] = ()
    """The ordinary one comes first."""
    limit: int | str | None = None
    """This is the size that a length may reach, that an index stays below, or of the cache that positions continue."""
    span: int | str = 1
    mask: Mask = field(default_factory=Mask)
    area: tuple[int | str, ...] = ()
    usual: tuple[float, float, float, float] | None = None
    """Its ordinary values follow this mean, standard deviation, least and largest value of the samples."""
    padding: str = "both"
    shape: Shape = ()
    """This is a shape tensor's own shape."""

    @property
    def input_shape(self) -> tuple[int | str, ...]:
        return self.shape if self.kind == "shape" else self.sizes

    def without(self, distribution: str) -> Feed:
        return replace(self, distributions=tuple(name for name in self.distributions if name != distribution))

    def __str__(self) -> str:
        also = f", often {', '.join(map(show_number, self.constants))}" if self.constants else ""
        return f"{self.name}: {self._what()}{also}" + (f" ({self.reason})" if self.reason else "")

    def _what(self) -> str:
        if self.kind == "mask":
            pad = f"{self.mask.pad:g}" + ("" if self.mask.is_sure else f" or {self.mask.keep:g}")
            return f"a mask with {pad} on padding" + ("" if self.padding == "both" else f" on the {self.padding}")
        by_kind = {
            "length": f"lengths up to {self.limit}",
            "offsets": f"offsets from 0 to below {self.limit}",
            "shape": "a shape tensor",
            "positions": "positions that count the tokens",
        }
        if self.kind in by_kind:
            return by_kind[self.kind]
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
    """It names the user's `module:function`, which has the last word on each case."""
    broadcasts: tuple[Sizes, ...] = ()
    """These sizes break a tie, since the reference takes one row of an input against many of another."""
    is_heavy: bool = False
    """Its largest case is so large that the reference's time matters."""
    batch: str = ""
    """In a heavy profile, each row along this dimension has a result of its own."""
    pool: int | None = None
    """Its cases get this pool, but for those with seed 0, which are whole and the same in every run."""

    @functools.cached_property
    def free(self) -> tuple[Dim, ...]:
        return tuple(dim for dim in self.dims.values() if not dim.formula)

    @property
    def varying(self) -> list[Dim]:
        return [dim for dim in self.free if dim.count > 1]

    @property
    def shape_count(self) -> int:
        return math.prod(dim.count for dim in self.free)

    def with_dims(self, *changed: Dim) -> Space:
        """The free dimensions keep their order. Formulas that depend on each other raise graphlib's CycleError."""
        dims = {dim.name: dim for dim in (*self.dims.values(), *changed)}
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(dims, ()))
        for name, dim in dims.items():
            sorter.add(name, *sorted(formula.names_in(dim.formula or "") or ()))
        return replace(self, dims={name: dims[name] for name in sorter.static_order()})

    def without_named_formulas(self) -> Space:
        named = (dim for dim in self.dims.values() if dim.reason == NAMED)
        return self.with_dims(*(replace(dim, formula=None, reason="") for dim in named))

    def unpadded(self, case: Case) -> Case:
        whole = tuple((name, "full") for name, feed in self.feeds.items() if "full" in feed.distributions)
        return replace(case, values=whole)

    def with_feeds(self, *changed: Feed) -> Space:
        return replace(self, feeds={feed.name: feed for feed in (*self.feeds.values(), *changed)})

    def leader(self, size: int | str) -> int | str:
        """Gives the dimension that this one is tied to, or else itself."""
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
        return not self._excess(free)

    def corner(self, which: str, **changes: int) -> Sizes:
        """Gives the sizes at "min", "opt" or "max", but for `changes`."""
        return self.fit({dim.name: getattr(dim, which) for dim in self.free} | changes, keep=changes)

    def fit(self, wanted: Mapping[str, int], keep: Collection[str] = ()) -> Sizes:
        """Gives valid sizes near the wanted ones. Those in `keep` are the last to give way."""
        sizes = {dim.name: dim.snap(wanted[dim.name]) for dim in self.free}
        for dim in 2 * sorted(self.free, key=lambda dim: dim.name in keep):
            if not self._excess(sizes):
                break
            name = dim.name
            # The excess of a sum or a product falls toward one side, so halving the stride finds its low point.
            stride = 1 << dim.count.bit_length()
            while stride:
                moves = (dim.snap(sizes[name], move) for move in (0, -stride, stride))
                best = min(moves, key=lambda size: (self._excess(sizes | {name: size}), abs(size - wanted[name])))
                if best == sizes[name]:
                    stride //= 2
                sizes[name] = best
        return sizes

    def _excess(self, free: Mapping[str, int]) -> int:
        """Gives how far all dimensions together are from valid sizes."""
        return sum(abs(self.dims[name].snap(size) - size) for name, size in self.resolve(free).items())

    def case(self, sizes: Mapping[str, int], seed: int = 0, label: str = "") -> Case:
        return Case(self.profile, tuple(sizes.items()), seed=seed, pool=self.pool if seed else None, label=label)

    def lean(self, case: Case) -> Case:
        """Gives it with one row, if more would only cost time."""
        return case.resized(dict(case.sizes) | {self.batch: 1}) if self.batch and not case.sample else case

    def shapes(self, case: Case) -> dict[str, Shape]:
        sizes = self.resolve(dict(case.sizes))
        return {name: spell(feed.input_shape, sizes) for name, feed in self.feeds.items()}

    def sizes_in(self, shapes: Mapping[str, Shape]) -> Sizes:
        """Gives the valid sizes that are nearest to these shapes. A shape tensor's values stand for its shape."""
        pairs = (pair for name, feed in self.feeds.items() for pair in zip(feed.sizes, shapes[name], strict=True))
        return self.fit(self.corner("opt") | {size: count for size, count in pairs if isinstance(size, str)})

    def input_bytes(self, case: Case) -> int:
        shapes = self.shapes(case)
        return sum(math.prod(shapes[name]) * DTYPES[feed.dtype].numpy.itemsize for name, feed in self.feeds.items())

    def describe(self) -> list[str]:
        lines = [*map(str, self.dims.values()), *map(str, self.feeds.values())]
        if self.is_heavy:
            lines.append(f"a heavy profile: cases share a few {f'rows along {self.batch}' if self.batch else 'inputs'}")
        return lines


def spell(sizes: tuple[int | str, ...], dims: Mapping[str, int]) -> Shape:
    return tuple(dims[size] if isinstance(size, str) else size for size in sizes)
