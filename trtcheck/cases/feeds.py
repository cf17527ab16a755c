"""How to make each input, from what the graph says of it and from the configuration, which outranks that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from trtcheck.cases import formula, values
from trtcheck.cases.space import CONFIGURED, Dim, Feed
from trtcheck.config.settings import InputRule, Target
from trtcheck.core import (
    DTYPES,
    ConfigError,
    InputFact,
    Mask,
    Signature,
    Tensors,
    TensorSpec,
    suggest,
)
from trtcheck.core.facts import GUESSED, Extent, guess

Shapes = Mapping[str, tuple[int | str, ...]]
Reach = Literal["extreme", "wide", "ordinary"]
"""How far floats go: to any size if the reference tells what overflows, and no further than a calibration."""


def fact_for(spec: TensorSpec, facts: Mapping[str, InputFact] | None) -> InputFact | None:
    return guess(spec) if facts is None else facts.get(spec.name)


def masks_of(
    signature: Signature, facts: Mapping[str, InputFact] | None, rules: Mapping[str, InputRule]
) -> dict[str, Mask]:
    """Those of which it is known what their padding looks like."""
    found = {
        name: _overruled(fact_for(spec, facts), rules.get(name, InputRule())) for name, spec in signature.inputs.items()
    }
    return {name: fact.mask for name, fact in found.items() if fact and fact.mask and fact.mask.is_sure}


def _overruled(fact: InputFact | None, rule: InputRule) -> InputFact | None:
    if rule.kind == "mask" or rule.padding or rule.true_is:
        mask = (fact and fact.mask) or Mask()
        if rule.true_is and not (mask.is_sure and mask.true_is == rule.true_is):
            mask = Mask.where_true_is(rule.true_is)
        return InputFact(CONFIGURED, "mask", mask=mask)
    if rule.values is not None:
        return InputFact(CONFIGURED, values=tuple(dict.fromkeys(rule.values)))
    if rule.kind or rule.range or rule.length_of:
        kind = rule.kind or ("length" if rule.length_of else "values")
        inside = (value for value in (*fact.values, *fact.constants) if _is_within(value, rule)) if fact else ()
        return InputFact(CONFIGURED, kind, range=rule.range, constants=tuple(inside))
    return fact


def _is_within(value: float, rule: InputRule) -> bool:
    return not rule.range or rule.range[0] <= value <= rule.range[1]


def feed_for(
    spec: TensorSpec, fact: InputFact | None, *, sizes: Shapes, dims: Mapping[str, Dim], target: Target, reach: Reach
) -> Feed:
    rule, where = target.settings.inputs.get(spec.name, InputRule()), target.where("inputs", spec.name)
    plain = Feed(spec.name, spec.dtype, sizes[spec.name], padding=rule.padding or "both")
    if spec.is_shape:
        if rule != InputRule():
            names = ", ".join(map(str, plain.sizes))
            raise ConfigError(f"{where} is a shape tensor. Limit its values under `dims`, as {names}.")
        return replace(plain, kind="shape", shape=spec.shape or ())
    _check(rule, spec, where)
    is_other = fact and not fact.mask and (fact.other_range or fact.limit or (fact.range and fact.range[1] > 1))
    if fact and is_other and (rule.padding or rule.true_is) and not rule.kind:
        raise ConfigError(
            f"{where}: `padding` and `true_is` are for masks, and this input {fact.reason}. "
            'Move them to the mask, or add kind = "mask".'
        )
    feed = _with_fact(plain, fact, sizes) if (fact := _overruled(fact, rule)) else plain
    if feed.kind == "length" and feed.limit is None:
        feed = replace(feed, limit=_length_limit(rule, sizes, dims, where))
        if feed.limit is None:
            feed = replace(feed, kind="values", range=(1, 8), reason="a length of nothing known")
    if feed.range:
        feed = replace(feed, range=_representable(feed, rule, where))
    if rule.distributions and feed.reason != CONFIGURED:  # They say what kind of input it is, too.
        kinds = (feed, plain, replace(plain, kind="mask", reason=CONFIGURED))
        feed = next((kind for kind in kinds if set(rule.distributions) <= set(values.distributions(kind))), feed)
    return replace(feed, distributions=_distributions(feed, rule, where, reach))


def like_samples(feed: Feed, samples: Sequence[Tensors]) -> Feed:
    """Where nothing else tells an input's values, its ordinary ones are like the samples'."""
    is_guessed, is_free = feed.reason == GUESSED, values.ORDINARY[0] in feed.distributions
    if not samples or not (is_guessed or is_free):
        return feed
    every = np.concatenate([sample[feed.name].reshape(-1) for sample in samples]).astype(np.float64)
    every = every[np.isfinite(every)]
    if every.size and is_guessed:
        return replace(feed, range=(int(every.min()), int(every.max())), reason="as in the samples")
    if not every.size or every.min() == every.max():
        return feed
    return replace(feed, usual=(every.mean(), every.std(), float(every.min()), float(every.max())))


def _check(rule: InputRule, spec: TensorSpec, where: str) -> None:
    kinds = {
        "values": rule.values is not None,
        "padding" if rule.padding else "true_is": rule.padding or rule.true_is,
    }
    for key in (key for key, is_set in kinds.items() if is_set):
        clashes = {**kinds, "range": rule.range, "length_of": rule.length_of}
        clashes["kind"] = rule.kind not in (None, "values" if key == "values" else "mask")
        if other := next((name for name, is_set in clashes.items() if is_set and name != key), None):
            raise ConfigError(f"{where}: `{key}` and `{other}` contradict each other. Remove one.")
    dtype = DTYPES[spec.dtype]
    if rule.values == ():
        raise ConfigError(f"{where}: `values` is empty. List those that the input takes.")
    for value in rule.values or ():
        if not dtype.limits[0] <= value <= dtype.limits[1] or not (dtype.is_float or value == int(value)):
            raise ConfigError(f"{where}: {spec.dtype} has no value {value}. Correct `values`.")
    if rule.non_finite and not dtype.is_float:
        raise ConfigError(f"{where} is {spec.dtype}, which has no NaN or infinity. Remove `non_finite`.")


def _with_fact(feed: Feed, fact: InputFact, sizes: Shapes) -> Feed:
    def size_of(extent: Extent | None) -> int | str | None:
        return extent if not isinstance(extent, tuple) else sizes[extent[0]][extent[1]] if extent[0] in sizes else None

    def typed(numbers: tuple[float, ...]) -> tuple[float, ...]:
        return numbers if DTYPES[feed.dtype].is_float else tuple(map(int, numbers))

    return replace(
        feed,
        kind=fact.kind,
        range=fact.range,
        other_range=fact.other_range,
        is_whole=fact.is_whole,
        values=typed(fact.values),
        constants=typed(fact.constants),
        limit=_cache_length(feed, sizes) if fact.kind == "positions" else size_of(fact.limit),
        span=size_of(fact.span) or 1,
        mask=fact.mask or Mask(),
        area=tuple(size_of(extent) or 1 for extent in fact.area),
        reason=fact.reason,
    )


def _cache_length(feed: Feed, sizes: Shapes) -> str | None:
    """The size that varies in a tensor of keys or values, and is not the positions' own."""
    axes = (size for row in sizes.values() if len(row) >= 3 for size in row[1:-1])
    return next((size for size in axes if isinstance(size, str) and size not in feed.sizes), None)


def _distributions(feed: Feed, rule: InputRule, where: str, reach: Reach) -> tuple[str, ...]:
    offered = values.distributions(feed)
    for name in rule.distributions or ():
        if name not in offered:
            raise ConfigError(f"{where} has no distribution {name!r}. {suggest(name, offered)}")
    chosen = offered
    if reach != "extreme":
        chosen = (*(name for name in offered if name not in values.EXTREME), *[values.WIDE] * ("large" in offered))
    if reach == "ordinary" and DTYPES[feed.dtype].is_float and feed.kind == "values":
        chosen = offered[:1]
    return (*(rule.distributions or chosen), *(values.NON_FINITE if rule.non_finite else ()))


def _length_limit(rule: InputRule, sizes: Shapes, dims: Mapping[str, Dim], where: str) -> int | str | None:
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
