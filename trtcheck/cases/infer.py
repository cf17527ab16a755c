"""A profile's valid inputs, from its bounds, the graph and the configuration, in rising authority."""

import graphlib
from collections.abc import Mapping
from dataclasses import replace

from trtcheck.cases import formula
from trtcheck.cases.feeds import Reach, fact_for, feed_for
from trtcheck.cases.space import CONFIGURED, NAMED, RANGED, Dim, Space, in_order
from trtcheck.config.settings import DimRule, Target
from trtcheck.core import ConfigError, InputFact, LoadError, Profile, Signature, suggest
from trtcheck.core.files import FORMULA_LENGTH
from trtcheck.references.source import Ranges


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
    reach: Reach = "extreme",
) -> Space:
    dims, sizes = _dimensions(profile, graph)
    dims = _with_rules(dims, target)
    feeds = {
        name: feed_for(spec, fact_for(spec, facts), sizes=sizes, dims=dims, target=target, reach=reach)
        for name, spec in profile.signature.inputs.items()
    }
    space = Space(profile.index, dims, feeds, target.settings.adjust)
    strict = space.with_dims(*(replace(dim, formula=None) for dim in dims.values() if dim.reason == NAMED))
    if not strict.admits(strict.corner("opt")):
        rules = "; ".join(str(dim) for dim in strict.dims.values() if dim.formula)
        raise ConfigError(
            f"{target.where('dims')}: no shape of profile {profile.index} meets {rules}. Correct the rule."
        )
    return space


def within(space: Space, ranges: Ranges) -> Space:
    """With only the sizes that the reference takes. A profile that has none of them stays as it is."""
    for (name, axis), taken in ranges.items():
        size = space.leader(space.feeds[name].sizes[axis])
        if isinstance(size, str) and not (dim := space.dims[size]).formula:
            sizes = [
                size for size in taken[: max((dim.max - taken.start) // taken.step + 1, 0)] if dim.snap(size) == size
            ]
            if 0 < len(sizes) < dim.count:
                space = space.with_dims(dim.limited_to(sizes, RANGED))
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
                dim = replace(dim, name=formula.identifier(f"{name}_{axis}"))
                formulas[dim.name] = given
            elif not graph and not spec.is_shape and dim.count > 1:
                dim = _tie_by_bounds(dim, axis, sizes, dims)
            dims[dim.name] = _shared(dims[dim.name], dim, profile) if dim.name in dims else dim
            row.append(dim.name)
        sizes[name] = tuple(row)
    for name, text in formulas.items():
        if (formula.names_in(text) or set()) <= set(dims) - set(formulas):
            dims[name] = replace(dims[name], formula=text, reason=NAMED)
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
            return replace(dim, formula=other.name, reason="same axis and bounds")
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
        if len(rule) > FORMULA_LENGTH:
            raise ConfigError(f"{where} has {len(rule)} characters, and the limit is {FORMULA_LENGTH}. Shorten it.")
        names = formula.names_in(rule)
        if names is None:
            raise ConfigError(f"{where} is {rule!r}. Use names of dimensions, whole numbers and + - * //.")
        if name := min(names - set(dims), default=None):
            raise ConfigError(f"{where} uses {name!r}, which is no dimension. {suggest(name, dims)}")
        return replace(dim, formula=rule, reason=CONFIGURED)
    step = rule.multiple_of or 1
    low = -(-max(dim.min, dim.min if rule.min is None else rule.min) // step) * step
    high = min(dim.max, dim.max if rule.max is None else rule.max)
    if low > high:
        raise ConfigError(f"{where} leaves no size between {dim.min} and {dim.max}. Loosen it.")
    return replace(dim.narrowed(low, high, step, CONFIGURED), formula=None)
