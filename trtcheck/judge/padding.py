"""Outputs at padding that has nothing to attend to are not compared.

What comes out there is up to the kernel, and no caller reads it. For a causal model, that is all padding on the left,
which the masks alone show. Other such places, as behind a sliding window, take further runs of the reference.
"""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from trtcheck.core import Array, Mask, OutputFact, Shape, Tensors, TrueIs, dtypes, is_named


class Padding:
    """Of one call. `undefined` has the places that the reference has found. The `pooled` outputs have no tokens."""

    def __init__(
        self, masks: Mapping[str, Mask], inputs: Tensors, undefined: Tensors | None = None, pooled: Collection[str] = ()
    ) -> None:
        self._pooled = pooled
        self._left: list[Array] = []
        self.undefined = undefined or {}
        self.true_is: dict[str, TrueIs] = {}
        """Of the masks that are padded on the left. A record keeps it, since the graph may not be at hand later."""
        for name in sorted(masks.keys() & inputs.keys()):
            is_kept = np.asarray(inputs[name]) == masks[name].keep
            has_rows = is_kept.ndim > 1 and is_kept.size == len(is_kept) * is_kept.shape[-1] > 0
            if has_rows and not _is_an_encoders(name, inputs):
                rows = is_kept.reshape(len(is_kept), -1)
                padded = (np.cumsum(rows, 1) == 0) & rows.any(1, keepdims=True)
                tails = (padded[:, -count:] for count in _token_counts(rows.shape, inputs))
                self._left += [tail for tail in tails if tail.any()]
                self.true_is |= {name: masks[name].true_is} if padded.any() else {}

    def blanked(self, outputs: Tensors, like: Tensors | None = None) -> Tensors:
        """Floats become zero there. An index, for which zero is no blank, becomes what it is in `like`."""
        if not self._left and not self.undefined:
            return outputs
        blanked = dict(outputs)
        for name, value in outputs.items():
            other = np.zeros((), value.dtype) if dtypes.is_float(value) else (like or outputs).get(name, value)
            if other.shape in ((), value.shape):
                blanked[name] = np.where(self.places(name, value.shape), other.astype(value.dtype), value)
        return blanked

    def places(self, name: str, shape: Shape) -> Array:
        """To be broadcast. Any two axes of the right sizes may be the batch and the tokens, or else one may be both."""
        places, axes = np.zeros((), bool), range(len(shape))
        for count in () if name in self._pooled else (2, 1):
            for padded, chosen in itertools.product(self._left, itertools.permutations(axes, count)):
                laid_out = padded if count == 2 else padded.ravel()
                if tuple(shape[axis] for axis in chosen) == laid_out.shape:
                    others = [axis for axis in axes if axis not in chosen]
                    places = places | np.expand_dims(laid_out.transpose(np.argsort(chosen)), others)
            if places.any():
                break
        return (
            places | self.undefined[name] if name in self.undefined and self.undefined[name].shape == shape else places
        )


def other_padding(masks: Mapping[str, Mask], inputs: Tensors) -> tuple[dict[str, Array], Array]:
    """The inputs that have tokens, with each row's first real one under all its padding. Also gives the padding."""
    given = (inputs[name] != mask.keep for name, mask in masks.items() if name in inputs and inputs[name].ndim == 2)
    padded = next((places for places in given if places.any()), np.zeros((0, 0), bool))
    changed = {}
    for name, value in inputs.items():
        if padded.size and name not in masks and value.shape[:2] == padded.shape:
            first = value[np.arange(len(value)), padded.argmin(1)][:, None]
            changed[name] = np.where(padded.reshape(*padded.shape, *[1] * (value.ndim - 2)), first, value)
    return changed, padded


def valid_rows(outputs: Tensors, facts: Mapping[str, OutputFact]) -> Tensors:
    """With zeros in the rows beyond those that another output counts."""
    kept = dict(outputs)
    for name, value in outputs.items():
        counts = outputs.get(facts[name].counted_by or "") if name in facts else None
        if counts is not None and value.ndim > 1 and counts.size == len(value):
            is_valid = np.arange(value.shape[1]) < counts.reshape(-1, 1)
            kept[name] = np.where(
                is_valid.reshape(*is_valid.shape, *[1] * (value.ndim - 2)), value, np.zeros((), value.dtype)
            )
    return kept


def _is_an_encoders(mask: str, inputs: Tensors) -> bool:
    """Its places are not the decoder's, however alike their sizes are."""
    decoders = [name for name in inputs if is_named(name, "decoder|tgt")]
    return is_named(mask, "enc|encoder|cross|memory") or (bool(decoders) and mask not in decoders)


def _token_counts(mask: Shape, inputs: Tensors) -> set[int]:
    """The mask's length, and that of new tokens which fill it up behind a cache."""
    shapes = [np.shape(value) for value in inputs.values()]
    cached = {size for shape in shapes if len(shape) >= 3 for size in shape[:-1]}
    new = {shape[1] for shape in shapes if len(shape) in (2, 3) and shape[0] == mask[0] and shape[1]}
    return {mask[1], *(count for count in new if mask[1] - count in cached)}
