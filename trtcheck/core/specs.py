"""Tensors and optimization profiles, as frozen values that cross processes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtcheck.core.dtypes import DTYPES, Array, name_of
from trtcheck.core.errors import InputError, UnfitError, suggest


@dataclass(frozen=True, kw_only=True)
class PlanFacts:
    """A plan reveals these. It does not reveal its optimization level or its memory pools, and seldom its precision."""

    file_bytes: int
    weight_bytes: int | None = None
    """TensorRT tells it from 10.14."""
    flags: dict[str, str] = field(default_factory=dict)
    """It must have been built with these flags of trtexec."""
    layouts: dict[str, str] = field(default_factory=dict)
    """These inputs and outputs are not linear."""
    aux_streams: int = 0
    tactic_sources: int = 0
    """It is TensorRT's mask. Its defaults differ between versions, so a rebuild leaves this and the streams alone."""


Shape = tuple[int, ...]
CORNERS = ("min", "opt", "max")


def show_shape(shape: Iterable[Any]) -> str:
    return f"[{','.join(map(str, shape))}]"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: Shape | None
    """-1 marks a dynamic size. It is None when an ONNX file does not give the rank."""
    dim_names: tuple[str, ...] = ()
    """An axis with no name has ""."""
    is_shape: bool = False
    """This input's values decide shapes, so a profile bounds its values."""

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.dtype].numpy

    def dim_name(self, axis: int) -> str:
        return self.dim_names[axis] if axis < len(self.dim_names) else ""

    def as_array(self, value: Any, *, cast: bool) -> Array:
        """Gives the value in this tensor's dtype. Without `cast`, it must have that already."""
        array = np.asarray(value)
        if array.dtype != self.numpy and not cast:
            raise self.wrong_dtype(name_of(array))
        return array.astype(self.numpy, copy=False)

    def wrong_dtype(self, given: str) -> InputError:
        return InputError(
            f"Input {self.name!r} is {given}, but the engine takes {self.dtype}. Convert it, or pass cast=True."
        )

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        sizes = (size if size >= 0 else self.dim_name(axis) or "?" for axis, size in enumerate(self.shape))
        return self.dtype + show_shape(sizes)


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def check_names(self, given: Iterable[str]) -> None:
        names = list(given)
        for name in names:
            if name not in self.inputs:
                raise InputError(f"There is no input {name!r}. {suggest(name, self.inputs)}")
        for name, spec in self.inputs.items():
            if name not in names:
                raise InputError(f"Input {name!r} ({spec}) is missing. Pass every input.")


def sizes_of(signature: Signature, tensors: Mapping[str, Any]) -> dict[str, Shape]:
    """Gives what a profile bounds: each input's shape, or its values if it is a shape tensor."""
    return {
        name: tuple(tensor.reshape(-1).tolist() if signature.inputs[name].is_shape else tensor.shape)
        for name, tensor in tensors.items()
    }


@dataclass(frozen=True)
class Bounds:
    """These limit one input's shape, or its values if it is a shape tensor."""

    min: Shape
    opt: Shape
    max: Shape

    def admits(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True)
        )

    def __str__(self) -> str:
        if self.min == self.max:
            return show_shape(self.min)
        return " / ".join(show_shape(getattr(self, corner)) for corner in CORNERS)


def show_bounds(bounds: Mapping[str, Bounds]) -> str:
    return "; ".join(f"{name} {bounds[name]}" for name in sorted(bounds))


@dataclass(frozen=True)
class Profile:
    """This is an optimization profile. `bounds` has an entry for every input."""

    index: int
    bounds: Mapping[str, Bounds]
    signature: Signature = field(repr=False, compare=False)
    space: object = field(default=None, repr=False, compare=False)
    """The profile that a fixture gives has its valid inputs here, for `trtcheck.inputs`."""

    @property
    def key(self) -> str:
        """Gives the bounds as text, which stays the same when profiles are reordered."""
        return show_bounds(self.bounds)

    def refusal(self, sizes: Mapping[str, Sequence[int]]) -> str | None:
        """Says why these shapes (for shape tensors, values) are outside the profile, if they are."""
        for name, given in sizes.items():
            if name not in self.bounds:
                raise InputError(f"There is no input {name!r}. {suggest(name, self.bounds)}")
            bounds = self.bounds[name]
            if not bounds.admits(given):
                what = "values" if self.signature.inputs[name].is_shape else "shape"
                allowed = show_shape(bounds.min)
                if bounds.min != bounds.max:
                    allowed += f" to {show_shape(bounds.max)}"
                return f"{name!r} has {what} {show_shape(given)}; profile {self.index} takes {allowed}"
        return None

    def require(self, sizes: Mapping[str, Sequence[int]]) -> None:
        if refusal := self.refusal(sizes):
            raise InputError(f"Input {refusal}. Use another profile, or rebuild with a wider one.")


def tightest(profiles: Sequence[Profile], sizes: Mapping[str, Sequence[int]]) -> Profile:
    """Gives the profile that admits `sizes` and the fewest other shapes."""
    fitting = [profile for profile in profiles if not profile.refusal(sizes)]
    if not fitting:
        raise UnfitError(
            f"No profile takes these inputs: {'; '.join(str(profile.refusal(sizes)) for profile in profiles)}. "
            "Correct their shapes, or rebuild the engine with a wider profile."
        )
    return min(fitting, key=_volume)


def _volume(profile: Profile) -> int:
    limits = profile.bounds.values()
    return math.prod(high - low + 1 for each in limits for low, high in zip(each.min, each.max, strict=True))


def pick_profile(profiles: Sequence[Profile], profile: int | Profile) -> Profile:
    index = profile.index if isinstance(profile, Profile) else profile
    if not 0 <= index < len(profiles):
        raise InputError(f"There is no profile {index}. Choose from 0 to {len(profiles) - 1}.")
    return profiles[index]
