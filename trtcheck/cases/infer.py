"""A profile's valid inputs, from its bounds, the graph and the configuration, in rising authority."""

import dataclasses
import graphlib
import math
from collections.abc import Mapping

from trtcheck.cases import formula, values
from trtcheck.cases.space import Dim, Feed, Space, in_order
from trtcheck.config.settings import DimRule, InputRule, Target
from trtcheck.core import DTYPES, InputFact, Profile, Signature, TensorSpec, fact_from_name
from trtcheck.core.errors import ConfigError, LoadError, suggest

CONFIGURED = "configured"


def check_tensor_names(target: Target, signature: Signature) -> None:
    for table, known in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        for name in getattr(target.settings, table):
            if name not in known:
                raise ConfigError(f"{target.where(table)} has no tensor {name!r}. {suggest(name, known)}")


def infer_space(
    profile: Profile,
    target: Target,
    *,
    graph: Signature | None = None,
    facts: Mapping[str, InputFact] | None = None,
    gentle: bool = False,
) -> Space:
    """`gentle` leaves out the extreme values, for when nothing could tell their honest error."""
    dims, sizes = _dimensions(profile, graph)
    dims = _with_rules(dims, target)
    feeds = {}
    for name, spec in profile.signature.inputs.items():
        fact = fact_from_name(spec) if facts is None else facts.get(name)
        if facts is None and not fact and spec.dtype in ("int32", "int64"):
            fact = InputFact("safe as an index, with no graph to tell", range=(0, 1))
        feeds[name] = _feed(spec, sizes, dims, fact, target, gentle)
    space = Space(profile.index, dims, feeds, target.settings.adjust)
    if not space.admits(space.corner("opt")):
        rules = "; ".join(str(dim) for dim in dims.values() if dim.formula)
        raise ConfigError(
            f"{target.where('dims')}: no shape of profile {profile.index} meets {rules}. Correct the rule."
        )
    return space


def _dimensions(profile: Profile, graph: Signature | None) -> tuple[dict[str, Dim], dict[str, tuple[int | str, ...]]]:
    dims: dict[str, Dim] = {}
    sizes: dict[str, tuple[int | str, ...]] = {}
    formulas: dict[str, str] = {}
    for name, spec in profile.signature.inputs.items():
        bounds, names = profile.bounds[name], graph.inputs.get(name, spec) if graph else spec
        row: list[int | str] = []
        for axis, corners in enumerate(zip(bounds.min, bounds.opt, bounds.max, strict=True)):
            given = "" if spec.is_shape else names.dim_name(axis)
            is_dynamic = spec.is_shape or spec.shape is None or spec.shape[axis] < 0
            if not given and not is_dynamic:
                row.append(corners[0])
                continue
            dim = Dim(formula.identifier(given or f"{name}_{axis}"), *corners)
            if given and formula.names_in(given) not in (None, {given}):
                dim = dataclasses.replace(dim, name=formula.identifier(f"{name}_{axis}"))
                formulas[dim.name] = given
            elif not graph and not spec.is_shape and dim.count > 1:
                dim = _tie_by_bounds(dim, axis, sizes, dims)
            dims[dim.name] = _shared(dims[dim.name], dim, profile) if dim.name in dims else dim
            row.append(dim.name)
        sizes[name] = tuple(row)
    for name, text in formulas.items():
        if (formula.names_in(text) or set()) <= set(dims) - set(formulas):
            dims[name] = dataclasses.replace(dims[name], formula=text, reason="named so in the ONNX")
    return dims, sizes


def _with_rules(inferred: Mapping[str, Dim], target: Target) -> dict[str, Dim]:
    dims = dict(inferred)
    for key, rule in target.settings.dims.items():
        name = formula.identifier(key)
        if name not in dims:
            raise ConfigError(f"{target.where('dims')} has no dimension {key!r}. {suggest(key, dims)}")
        dims[name] = _configured(dims[name], rule, dims, target.where("dims", key))
    try:
        return in_order(dims)
    except graphlib.CycleError as error:
        cycle = ", ".join(sorted(set(error.args[1])))
        raise ConfigError(f"{target.where('dims')}: {cycle} depend on each other. Leave one of them free.") from None


def _tie_by_bounds(dim: Dim, axis: int, sizes: Mapping[str, tuple[int | str, ...]], dims: Mapping[str, Dim]) -> Dim:
    """With no graph, the same axis with the same bounds is most likely the same size."""
    for row in sizes.values():
        other = dims.get(str(row[axis])) if axis < len(row) else None
        if other and not other.formula and (other.min, other.opt, other.max) == (dim.min, dim.opt, dim.max):
            return dataclasses.replace(dim, formula=other.name, reason="same axis and bounds")
    return dim


def _shared(first: Dim, second: Dim, profile: Profile) -> Dim:
    low, high = max(first.min, second.min), min(first.max, second.max)
    if low > high:
        raise LoadError(
            f"Profile {profile.index} has no valid input: {first.name!r} is {first.min} to {first.max} in one "
            f"input and {second.min} to {second.max} in another. Give both the same bounds."
        )
    return first.narrowed(low, high, 1, "")


def _configured(dim: Dim, rule: str | DimRule, dims: Mapping[str, Dim], where: str) -> Dim:
    if isinstance(rule, str):
        names = formula.names_in(rule)
        if names is None:
            raise ConfigError(f"{where} is {rule!r}. Use names of dimensions, whole numbers and + - * //.")
        for name in sorted(names - set(dims)):
            raise ConfigError(f"{where} uses {name!r}, which is no dimension. {suggest(name, dims)}")
        return dataclasses.replace(dim, formula=rule, reason=CONFIGURED)
    step = rule.multiple_of or 1
    low = -(-max(dim.min, dim.min if rule.min is None else rule.min) // step) * step
    high = min(dim.max, dim.max if rule.max is None else rule.max)
    if low > high:
        raise ConfigError(f"{where} leaves no size between {dim.min} and {dim.max}. Loosen it.")
    return dataclasses.replace(dim.narrowed(low, high, step, CONFIGURED), formula=None)


def _feed(
    spec: TensorSpec,
    sizes: Mapping[str, tuple[int | str, ...]],
    dims: Mapping[str, Dim],
    fact: InputFact | None,
    target: Target,
    gentle: bool,
) -> Feed:
    rule, where = target.settings.inputs.get(spec.name, InputRule()), target.where("inputs", spec.name)
    feed = Feed(spec.name, spec.dtype, sizes[spec.name])
    if spec.is_shape:
        if rule != InputRule():
            names = ", ".join(map(str, feed.sizes))
            raise ConfigError(f"{where} is a shape tensor. Limit its values under `dims`, as {names}.")
        return dataclasses.replace(feed, kind="shape", shape=spec.shape or ())
    if fact:
        limit = sizes[fact.limit[0]][fact.limit[1]] if fact.limit and fact.limit[0] in sizes else None
        feed = dataclasses.replace(feed, kind=fact.kind, range=fact.range, limit=limit, reason=fact.reason)
    if rule.kind or rule.range or rule.length_of:
        kind = rule.kind or ("length" if rule.length_of else "values")
        feed = dataclasses.replace(feed, kind=kind, range=rule.range, limit=None, reason=CONFIGURED)
    if feed.kind == "length" and feed.limit is None:
        limit = _length_limit(rule, sizes, dims, where)
        feed = dataclasses.replace(feed, limit=limit)
        if limit is None:
            feed = dataclasses.replace(feed, kind="values", range=(1, 8), reason="a length of nothing known")
    if feed.range:
        feed = dataclasses.replace(feed, range=_representable(feed, rule, where))
    return dataclasses.replace(feed, distributions=_distributions(feed, rule, where, gentle))


def _distributions(feed: Feed, rule: InputRule, where: str, gentle: bool) -> tuple[str, ...]:
    offered = values.distributions(feed)
    for name in rule.distributions or ():
        if name not in offered:
            raise ConfigError(f"{where} has no distribution {name!r}. {suggest(name, offered)}")
    chosen = rule.distributions or tuple(name for name in offered if not gentle or name not in values.EXTREME)
    if rule.non_finite and not DTYPES[feed.dtype].is_float:
        raise ConfigError(f"{where} is {feed.dtype}, which has no NaN or infinity. Remove `non_finite`.")
    return (*chosen, *(values.NON_FINITE if rule.non_finite else ()))


def _length_limit(
    rule: InputRule, sizes: Mapping[str, tuple[int | str, ...]], dims: Mapping[str, Dim], where: str
) -> int | str | None:
    if rule.length_of:
        if formula.identifier(rule.length_of) not in dims:
            raise ConfigError(f"{where}: {rule.length_of!r} is no dimension. {suggest(rule.length_of, dims)}")
        return formula.identifier(rule.length_of)
    axes = [size for row in sizes.values() for size in row[1:]]
    return next((size for size in axes if isinstance(size, str)), axes[0] if axes else None)


def _representable(feed: Feed, rule: InputRule, where: str) -> tuple[float, float]:
    assert feed.range
    dtype, (low, high) = DTYPES[feed.dtype], feed.range
    if not dtype.is_float:
        low, high = math.ceil(low), math.floor(high)
    lowest, highest = dtype.limits
    if rule.range and not lowest <= low <= high <= highest:
        raise ConfigError(f"{where}: {feed.dtype} has no values all over {list(rule.range)}. Correct the range.")
    return max(low, lowest), min(high, highest)
