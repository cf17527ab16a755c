"""Profiles for a model that is not a plan, and so carries none."""

import math
from collections.abc import Mapping, Sequence

from trtcheck.config.settings import ShapeRange
from trtcheck.core import Bounds, ConfigError, Profile, Signature, TensorSpec, show_shape, suggest

_BATCH, _SEQUENCE, _IMAGE, _SIZE = (1, 2, 4), (1, 16, 64), (32, 64, 128), (1, 4, 8)


def ranges(bounds: Sequence[Mapping[str, Bounds]]) -> tuple[dict[str, ShapeRange], ...]:
    return tuple({name: ShapeRange(**vars(limits)) for name, limits in profile.items()} for profile in bounds)


def declared_profiles(
    signature: Signature, declared: Sequence[Mapping[str, ShapeRange]], where: str
) -> tuple[tuple[Profile, ...], bool]:
    """The profiles from the configuration or else one of modest sizes, and whether it is that one."""
    if not declared:
        named: dict[str, tuple[int, int, int]] = {}
        bounds = {name: _assumed(spec, named, where) for name, spec in signature.inputs.items()}
        return (Profile(0, bounds, signature),), any(entry.min != entry.max for entry in bounds.values())
    profiles = []
    for index, given in enumerate(declared):
        for name in given:
            if name not in signature.inputs:
                raise ConfigError(f"{where}: there is no input {name!r}. {suggest(name, signature.inputs)}")
        bounds = {name: _declared(spec, given.get(name), where) for name, spec in signature.inputs.items()}
        profiles.append(Profile(index, bounds, signature))
    return tuple(profiles), False


def _declared(spec: TensorSpec, given: ShapeRange | None, where: str) -> Bounds:
    if given is None:
        if spec.shape is None or -1 in spec.shape or spec.is_shape:
            what = "values" if spec.is_shape else "shape"
            raise ConfigError(f"{where}: {spec.name!r} is {spec}. Give the min, opt and max of its {what}.")
        return Bounds(spec.shape, spec.shape, spec.shape)
    bounds = Bounds(given.min, given.opt or given.max, given.max)
    if spec.shape is not None:
        fixed = (-1,) * math.prod(spec.shape) if spec.is_shape else spec.shape
        fits = len(fixed) == len(bounds.min) and all(
            size < 0 or low == size == high for size, low, high in zip(fixed, bounds.min, bounds.max, strict=True)
        )
        if not fits or (not spec.is_shape and min(bounds.min, default=0) < 0):
            raise ConfigError(
                f"{where}: {spec.name!r} is {spec}, which {show_shape(bounds.min)} to "
                f"{show_shape(bounds.max)} does not fit. Correct the bounds."
            )
    return bounds


def _assumed(spec: TensorSpec, named: dict[str, tuple[int, int, int]], where: str) -> Bounds:
    if spec.shape is None:
        return _declared(spec, None, where)
    if spec.is_shape:
        axes = [_SIZE] * math.prod(spec.shape)
    else:
        axes = []
        for axis, size in enumerate(spec.shape):
            is_image = len(spec.shape) == 4 and axis >= 2 and spec.shape[2:] == (-1, -1)
            usual = _BATCH if axis == 0 else _IMAGE if is_image else _SEQUENCE
            if size >= 0:
                axes.append((size, size, size))
            else:
                axes.append(named.setdefault(spec.dim_name(axis), usual) if spec.dim_name(axis) else usual)
    return Bounds(*(tuple(sizes[corner] for sizes in axes) for corner in range(3)))
