"""How to make each input, from what the graph says of it and from the configuration, which outranks that."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from trtcheck.cases import formula, values
from trtcheck.cases.space import CONFIGURED, Feed
from trtcheck.config.settings import InputRule, Target
from trtcheck.core import DTYPES, ConfigError, InputFact, Mask, Signature, Tensors, TensorSpec, suggest
from trtcheck.core.facts import GUESSED, Extent, Range, guess

Shapes = Mapping[str, tuple[int | str, ...]]
Reach = Literal["extreme", "wide", "ordinary"]
"""It says how far floats go: to any size if the reference tells what overflows, and no further than a calibration."""


def fact_for(spec: TensorSpec, facts: Mapping[str, InputFact] | None) -> InputFact:
    fact = guess(spec) if facts is None else facts.get(spec.name)
    return fact or InputFact()


def masks_of(
    signature: Signature, facts: Mapping[str, InputFact] | None, rules: Mapping[str, InputRule]
) -> dict[str, Mask]:
    """Gives the masks whose padding value is known."""
    masks = {}
    for name, spec in signature.inputs.items():
        fact = _overruled(fact_for(spec, facts), rules.get(name, InputRule()))
        if fact.mask and fact.mask.is_sure:
            masks[name] = fact.mask
    return masks


def _overruled(fact: InputFact, rule: InputRule) -> InputFact:
    if rule.kind == "mask" or rule.padding or rule.true_is:
        mask = fact.mask or Mask()
        if rule.true_is and not (mask.is_sure and mask.true_is == rule.true_is):
            mask = Mask.where_true_is(rule.true_is)
        return InputFact(CONFIGURED, "mask", mask=mask)
    if rule.values is not None:
        return InputFact(CONFIGURED, values=tuple(dict.fromkeys(rule.values)))
    if rule.kind or rule.range or rule.length_of:
        kind = "length" if rule.length_of else "values"
        low, high = rule.range or (-math.inf, math.inf)
        inside = tuple(value for value in fact.values + fact.constants if low <= value <= high)
        return InputFact(CONFIGURED, rule.kind or kind, rule.range, constants=inside)
    return fact


def feed_for(
    spec: TensorSpec, fact: InputFact, sizes: Shapes, dims: Collection[str], target: Target, reach: Reach
) -> Feed:
    rule = target.settings.inputs.get(spec.name, InputRule())
    where = target.where("inputs", spec.name)
    plain = Feed(name=spec.name, dtype=spec.dtype, sizes=sizes[spec.name], padding=rule.padding or "both")
    if spec.is_shape:
        if rule != InputRule():
            names = ", ".join(map(str, plain.sizes))
            raise ConfigError(f"{where} is a shape tensor. Limit its values under `dims`, as {names}.")
        return replace(plain, kind="shape", shape=spec.shape or ())
    _check(rule, spec, fact, where)
    feed = _with_fact(plain, _overruled(fact, rule), sizes)
    if feed.kind == "length" and feed.limit is None:
        feed = _with_length_limit(feed, rule, sizes, dims, where)
    if feed.range:
        feed = replace(feed, range=_representable(feed.range, feed.dtype, rule, where))
    if rule.distributions and feed.reason != CONFIGURED:  # They say what kind of input it is, too.
        kinds = (feed, plain, replace(plain, kind="mask", reason=CONFIGURED))
        feed = next((kind for kind in kinds if set(rule.distributions) <= set(values.distributions(kind))), feed)
    return replace(feed, distributions=_distributions(feed, rule, where, reach))


def like_samples(feed: Feed, samples: Sequence[Tensors]) -> Feed:
    """Where nothing else tells an input's values, its ordinary ones are like the samples'."""
    if not samples or not (feed.reason == GUESSED or "normal" in feed.distributions):
        return feed
    every = np.concatenate([sample[feed.name] for sample in samples], axis=None).astype(float)
    every = every[np.isfinite(every)]
    if not every.size:
        return feed
    low, high = float(every.min()), float(every.max())
    if feed.reason == GUESSED:
        return replace(feed, range=(int(low), int(high)), reason="as in the samples")
    return replace(feed, usual=(every.mean(), every.std(), low, high)) if low < high else feed


def _check(rule: InputRule, spec: TensorSpec, fact: InputFact, where: str) -> None:
    # The first three keys each fix the kind of input, and go only with keys of that kind.
    kinds = {"values": "values", "padding": "mask", "true_is": "mask", "range": "", "length_of": "", "kind": rule.kind}
    given = [key for key in kinds if getattr(rule, key) is not None]
    for key, other in itertools.combinations(given, 2):
        if kinds[key] and kinds[key] != kinds[other]:
            raise ConfigError(f"{where}: `{key}` and `{other}` contradict each other. Remove one.")
    dtype = DTYPES[spec.dtype]
    if rule.values == ():
        raise ConfigError(f"{where}: `values` is empty. List those that the input takes.")
    for value in rule.values or ():
        if not dtype.limits[0] <= value <= dtype.limits[1] or not (dtype.is_float or value == int(value)):
            raise ConfigError(f"{where}: {spec.dtype} has no value {value}. Correct `values`.")
    if rule.non_finite and not dtype.is_float:
        raise ConfigError(f"{where} is {spec.dtype}, which has no NaN or infinity. Remove `non_finite`.")
    is_no_mask = not fact.mask and (fact.other_range or fact.limit or (fact.range and fact.range[1] > 1))
    if is_no_mask and (rule.padding or rule.true_is) and not rule.kind:
        raise ConfigError(
            f"{where}: `padding` and `true_is` are for masks, and this input {fact.reason}. "
            'Move them to the mask, or add kind = "mask".'
        )


def _with_fact(feed: Feed, fact: InputFact, sizes: Shapes) -> Feed:
    def size_of(extent: Extent | None) -> int | str | None:
        if not isinstance(extent, tuple):
            return extent
        name, axis = extent
        return sizes[name][axis] if name in sizes else None

    fields: dict[str, Any] = vars(fact) | {
        "limit": _cache_length(feed, sizes) if fact.kind == "positions" else size_of(fact.limit),
        "span": size_of(fact.span) or 1,
        "mask": fact.mask or Mask(),
        "area": tuple(size_of(extent) or 1 for extent in fact.area),
    }
    if not DTYPES[feed.dtype].is_float:
        fields |= {"values": tuple(map(int, fact.values)), "constants": tuple(map(int, fact.constants))}
    return replace(feed, **fields)


def _cache_length(feed: Feed, sizes: Shapes) -> str | None:
    """Gives the size that varies in a tensor of keys or values, and is not the positions' own."""
    axes = (size for row in sizes.values() for size in row[1:-1])
    return next((size for size in axes if isinstance(size, str) and size not in feed.sizes), None)


def _with_length_limit(feed: Feed, rule: InputRule, sizes: Shapes, dims: Collection[str], where: str) -> Feed:
    if rule.length_of:
        name = formula.identifier(rule.length_of)
        if name not in dims:
            raise ConfigError(f"{where}: {rule.length_of!r} is no dimension. {suggest(rule.length_of, dims)}")
        return replace(feed, limit=name)
    if axes := [size for row in sizes.values() for size in row[1:]]:
        return replace(feed, limit=next((size for size in axes if size in dims), axes[0]))
    return replace(feed, kind="values", range=(1, 8), reason="a length of nothing known")


def _representable(wanted: Range, dtype: str, rule: InputRule, where: str) -> Range:
    low, high = wanted
    if not DTYPES[dtype].is_float:
        low, high = math.ceil(low), math.floor(high)
    lowest, highest = DTYPES[dtype].limits
    if rule.range and not lowest <= low <= high <= highest:
        raise ConfigError(f"{where}: {dtype} has no values all over {list(rule.range)}. Correct the range.")
    return max(low, lowest), min(high, highest)


def _distributions(feed: Feed, rule: InputRule, where: str, reach: Reach) -> tuple[str, ...]:
    offered = chosen = values.distributions(feed)
    if rule.distributions:
        chosen = rule.distributions
        for name in chosen:
            if name not in offered:
                raise ConfigError(f"{where} has no distribution {name!r}. {suggest(name, offered)}")
    elif reach == "ordinary" and DTYPES[feed.dtype].is_float and feed.kind == "values":
        chosen = offered[:1]
    elif reach != "extreme":
        chosen = tuple(name for name in offered if name not in values.EXTREME)
        if "large" in offered:
            chosen += (values.WIDE,)
    return (*chosen, *values.NON_FINITE) if rule.non_finite else tuple(chosen)
