"""Outputs at padding that has nothing to attend to are not compared.

What comes out there is up to the kernel, and no caller reads it. For a causal model, that is all padding on the left,
which the masks alone show. Other such places, as behind a sliding window, take further runs of the reference.
"""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from trtcheck.core import Array, Mask, OutputFact, Shape, Tensors, TrueIs, dtypes, is_named
from trtcheck.core.arrays import converted


class Padding:
    """Finds one call's padding. The reference has found the `undefined` places. The `pooled` outputs have no tokens."""

    def __init__(
        self, masks: Mapping[str, Mask], inputs: Tensors, undefined: Tensors | None = None, pooled: Collection[str] = ()
    ) -> None:
        self._pooled = pooled
        self._left: list[Array] = []
        self.undefined = undefined or {}
        self.true_is: dict[str, TrueIs] = {}
        """It has the masks that are padded on the left. A record keeps it, since the graph may not be at hand later."""
        for name in sorted(masks.keys() & inputs.keys()):
            is_kept = np.asarray(inputs[name]) == masks[name].keep
            has_rows = is_kept.ndim > 1 and is_kept.size == len(is_kept) * is_kept.shape[-1] > 0
            if not has_rows or _is_an_encoders(name, inputs):
                continue
            rows = is_kept.reshape(len(is_kept), -1)
            padded = (rows.cumsum(1) == 0) & rows.any(1, keepdims=True)
            if padded.any():
                self.true_is[name] = masks[name].true_is
                tails = (padded[:, -count:] for count in _token_counts(rows.shape, inputs))
                self._left += filter(np.any, tails)

    def blanked(self, outputs: Tensors, like: Tensors | None = None) -> Tensors:
        """Floats become zero at the padding. An index, for which zero is no blank, becomes what it is in `like`."""
        if not self._left and not self.undefined:
            return outputs
        blanked = dict(outputs)
        for name, value in outputs.items():
            blank = np.zeros(()) if dtypes.is_float(value) else (like or outputs).get(name, value)
            if blank.shape in ((), value.shape):
                copy = blanked[name] = converted(value, value.dtype)
                np.copyto(copy, blank.astype(value.dtype), where=self.places(name, value.shape))
        return blanked

    def places(self, name: str, shape: Shape) -> Array:
        """Marks an output's padding, in an array that can be broadcast to its shape."""
        places = np.zeros((), bool)
        if name not in self._pooled:
            # Any two axes of the right sizes may be the batch and the tokens, or else one may be both.
            places = _laid_over(shape, self._left)
            if not places.any():
                places = _laid_over(shape, [padded.ravel() for padded in self._left])
        if name in self.undefined and self.undefined[name].shape == shape:
            places = places | self.undefined[name]
        return places


def _laid_over(shape: Shape, paddings: list[Array]) -> Array:
    """Lays each padding along all axes that have its sizes."""
    places = np.zeros((), bool)
    indices = np.indices(shape, sparse=True)
    for padded in paddings:
        for axes in itertools.permutations(indices, padded.ndim):
            if tuple(map(np.size, axes)) == padded.shape:
                places = places | padded[axes]
    return places


def other_padding(masks: Mapping[str, Mask], inputs: Tensors) -> tuple[dict[str, Array], Array]:
    """Gives the inputs that have tokens, with each row's first real one under all its padding, and that padding."""
    given = (inputs[name] != mask.keep for name, mask in masks.items() if name in inputs and inputs[name].ndim == 2)
    padded = next(filter(np.any, given), np.zeros((0, 0), bool))
    changed = {}
    for name, value in inputs.items():
        if padded.size and name not in masks and value.shape[:2] == padded.shape:
            first = value[np.arange(len(value)), padded.argmin(1), None]
            changed[name] = _replaced(value, padded, first)
    return changed, padded


def valid_rows(outputs: Tensors, facts: Mapping[str, OutputFact]) -> Tensors:
    """Puts zeros in the rows beyond those that another output counts."""
    kept = dict(outputs)
    for name, value in outputs.items():
        counts = outputs.get(facts[name].counted_by or "") if name in facts else None
        if counts is not None and value.ndim > 1 and counts.size == len(value):
            is_beyond = np.arange(value.shape[1]) >= counts.reshape(-1, 1)
            kept[name] = _replaced(value, is_beyond, np.zeros((), value.dtype))
    return kept


def _replaced(value: Array, places: Array, other: Array) -> Array:
    """`places` has the first two axes of the value."""
    return np.where(places.reshape(*places.shape, *[1] * (value.ndim - 2)), other, value)


def _is_an_encoders(mask: str, inputs: Tensors) -> bool:
    """An encoder's places are not the decoder's, however alike their sizes are."""
    decoders = [name for name in inputs if is_named(name, "decoder|tgt")]
    return is_named(mask, "enc|encoder|cross|memory") or (bool(decoders) and mask not in decoders)


def _token_counts(mask: Shape, inputs: Tensors) -> set[int]:
    """Gives the mask's length, and that of new tokens which fill it up behind a cache."""
    batch, length = mask
    shapes = [np.shape(value) for value in inputs.values()]
    cached = {size for shape in shapes if len(shape) >= 3 for size in shape[:-1]}
    new = {shape[1] for shape in shapes if len(shape) in (2, 3) and shape[0] == batch}
    return {length, *(count for count in new if count and length - count in cached)}
