"""A profile's valid inputs, from its bounds, the graph and the configuration, in rising authority."""

import graphlib
from collections.abc import Mapping
from dataclasses import replace

from trtcheck.cases import formula
from trtcheck.cases.feeds import Reach, Shapes, fact_for, feed_for
from trtcheck.cases.space import CONFIGURED, NAMED, RANGED, Dim, Space
from trtcheck.config.settings import DimRule, Target
from trtcheck.core import ConfigError, LoadError, Profile, Signature, suggest
from trtcheck.core.files import FORMULA_LENGTH
from trtcheck.references.source import Outline, Ranges


def check_tensor_names(target: Target, signature: Signature) -> None:
    for table, known in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        for name in getattr(target.settings, table):
            if name not in known:
                raise ConfigError(f"{target.where(table)} has no tensor {name!r}. {suggest(name, known)}")


def infer_space(profile: Profile, outline: Outline | None, target: Target, reach: Reach) -> Space:
    graph = facts = None
    if outline:
        inputs = outline.signature.inputs
        facts = outline.input_facts
        if set(inputs) != set(profile.bounds):
            raise LoadError(
                f"{target.reference} takes {', '.join(inputs)}, but the engine takes "
                f"{', '.join(profile.bounds)}. Name the ONNX file that the engine was built from."
            )
        if outline.is_of_a_graph or any(any(spec.dim_names) for spec in inputs.values()):
            graph = outline.signature
    dims, sizes = _dimensions(profile, graph)
    space = _with_rules(Space(profile.index, dims, {}, target.settings.adjust), target)
    for spec in profile.signature.inputs.values():
        space = space.with_feeds(feed_for(spec, fact_for(spec, facts), sizes, space.dims, target, reach))

    strict = space.without_named_formulas()
    if not strict.admits(strict.corner("opt")):
        rules = "; ".join(str(dim) for dim in strict.dims.values() if dim.formula)
        raise ConfigError(
            f"{target.where('dims')}: no shape of profile {profile.index} meets {rules}. Correct the rule."
        )
    return _within(space, outline.ranges) if outline else space


def _within(space: Space, ranges: Ranges) -> Space:
    """Keeps only the sizes that the reference takes. A dimension that has none of them stays as it is."""
    for (name, axis), taken in ranges.items():
        dim = space.dims.get(str(space.leader(space.feeds[name].sizes[axis])))
        if dim and not dim.formula:
            sizes = list(filter(dim.takes, range(taken.start, min(taken.stop, dim.max + 1), taken.step)))
            if 0 < len(sizes) < dim.count:
                space = space.with_dims(dim.limited_to(sizes, RANGED))
    return space


def _dimensions(profile: Profile, graph: Signature | None) -> tuple[dict[str, Dim], Shapes]:
    """Gives the dimensions, and each input's sizes in their terms. `graph` has the names of the axes."""
    dims: dict[str, Dim] = {}
    sizes: dict[str, tuple[int | str, ...]] = {}
    formulas = {}
    for name, spec in profile.signature.inputs.items():
        bounds = profile.bounds[name]
        named = graph.inputs[name] if graph else spec
        row: list[int | str] = []
        for axis, corners in enumerate(zip(bounds.min, bounds.opt, bounds.max, strict=True)):
            given = "" if spec.is_shape else named.dim_name(axis)
            if not (given or spec.is_shape or spec.shape is None or spec.shape[axis] < 0):
                row.append(corners[0])
                continue
            is_formula = formula.names_in(given) not in (None, {given})
            dim = Dim(formula.identifier(given if given and not is_formula else f"{name}_{axis}"), *corners)
            if is_formula:
                formulas[dim.name] = given
            elif not graph and not spec.is_shape and dim.count > 1:
                dim = _tied_by_bounds(dim, axis, sizes, dims)
            dims[dim.name] = _shared(dims[dim.name], dim, profile) if dim.name in dims else dim
            row.append(dim.name)
        sizes[name] = tuple(row)
    for name, text in formulas.items():
        if (formula.names_in(text) or set()) <= dims.keys() - formulas:
            dims[name] = replace(dims[name], formula=text, reason=NAMED)
    return dims, sizes


def _tied_by_bounds(dim: Dim, axis: int, sizes: Shapes, dims: Mapping[str, Dim]) -> Dim:
    """With no graph, the same axis with the same bounds is most likely the same size."""
    for row in sizes.values():
        other = dims.get(str(row[axis])) if axis < len(row) else None
        if other and not other.formula and other.corners == dim.corners:
            return replace(dim, formula=other.name, reason="same axis and bounds")
    return dim


def _with_rules(space: Space, target: Target) -> Space:
    dims = dict(space.dims)
    for key, rule in target.settings.dims.items():
        name = formula.identifier(key)
        if name not in dims:
            raise ConfigError(f"{target.where('dims')} has no dimension {key!r}. {suggest(key, dims)}")
        dims[name] = _configured(dims[name], rule, dims, target.where("dims", key))
    try:
        return space.with_dims(*dims.values())
    except graphlib.CycleError as error:
        cycle = ", ".join(sorted(set(error.args[1])))
        raise ConfigError(f"{target.where('dims')}: {cycle} depend on each other. Leave one of them free.") from None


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
    low = -(-max(dim.min, rule.min or 0) // step) * step
    high = dim.max if rule.max is None else min(dim.max, rule.max)
    if low > high:
        raise ConfigError(f"{where} leaves no size between {dim.min} and {dim.max}. Loosen it.")
    return replace(dim.narrowed(low, high, step, CONFIGURED), formula=None)
