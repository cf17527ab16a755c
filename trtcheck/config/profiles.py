"""Profiles for a model that is not a plan, and so carries none."""

import math
from collections.abc import Mapping, Sequence

from trtcheck.config.settings import ShapeRange
from trtcheck.core import Bounds, ConfigError, Profile, Signature, TensorSpec, show_shape, suggest

# Each is a min, an opt and a max.
_BATCH = 1, 2, 4
_SEQUENCE = 1, 16, 64
_IMAGE = 32, 64, 128
_SIZE = 1, 4, 8


def ranges(bounds: Sequence[Mapping[str, Bounds]]) -> tuple[dict[str, ShapeRange], ...]:
    return tuple({name: ShapeRange(**vars(limits)) for name, limits in profile.items()} for profile in bounds)


def declared_profiles(
    signature: Signature, declared: Sequence[Mapping[str, ShapeRange]], where: str
) -> tuple[tuple[Profile, ...], bool]:
    """Gives the declared profiles or else one of modest sizes, and whether any size was assumed."""
    profiles = []
    for index, given in enumerate(declared or [_modest(signature)]):
        for name in given:
            if name not in signature.inputs:
                raise ConfigError(f"{where}: there is no input {name!r}. {suggest(name, signature.inputs)}")
        bounds = {name: _declared(spec, given.get(name), where) for name, spec in signature.inputs.items()}
        profiles.append(Profile(index, bounds, signature))
    return tuple(profiles), not declared and any(entry.min != entry.max for entry in bounds.values())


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


def _modest(signature: Signature) -> dict[str, ShapeRange]:
    """Gives bounds for each input whose rank is known. Axes of one name get the same."""
    profile = {}
    named: dict[object, tuple[int, ...]] = {}
    for name, spec in signature.inputs.items():
        if spec.shape is None:
            continue
        if spec.is_shape:
            axes: list[tuple[int, ...]] = [_SIZE] * math.prod(spec.shape)
        else:
            axes = [(size,) * 3 for size in spec.shape]
            for axis, size in enumerate(spec.shape):
                if size < 0:
                    usual = _IMAGE if axis >= 2 and spec.shape[2:] == (-1, -1) else _SEQUENCE
                    axes[axis] = named.setdefault(spec.dim_name(axis) or (name, axis), usual if axis else _BATCH)
        low, opt, high = (tuple(sizes[corner] for sizes in axes) for corner in range(3))
        profile[name] = ShapeRange(low, high, opt)
    return profile
