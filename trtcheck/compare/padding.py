"""Outputs at padding on the left are not compared.

There a causal model has nothing to attend to. What comes out is up to the kernel, and no caller reads it.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from trtcheck.core import Array, Mask, Shape, Tensors, TrueIs, dtypes


class LeftPadding:
    """Of one call."""

    def __init__(self, masks: Mapping[str, Mask], inputs: Tensors) -> None:
        self._padded: list[Array] = []
        self.true_is: dict[str, TrueIs] = {}
        """Of the masks that have any. A record of the call keeps it, since the graph may not be at hand later."""
        for name in sorted(masks.keys() & inputs.keys()):
            is_kept = np.asarray(inputs[name]) == masks[name].keep
            if is_kept.ndim > 1 and is_kept.size == len(is_kept) * is_kept.shape[-1] > 0:
                rows = is_kept.reshape(len(is_kept), -1)
                padded = (np.cumsum(rows, 1) == 0) & rows.any(1, keepdims=True)
                # With a cache, the new tokens are the mask's last.
                shapes = [np.shape(value) for value in inputs.values() if np.ndim(value) in (2, 3)]
                lengths = {rows.shape[1], *(shape[1] for shape in shapes if shape[0] == len(rows) and shape[1])}
                self._padded += [padded[:, -length:] for length in lengths if padded[:, -length:].any()]
                self.true_is |= {name: masks[name].true_is} if padded.any() else {}

    def blanked(self, outputs: Tensors, like: Tensors | None = None) -> Tensors:
        """Floats become zero there. An index, for which zero is no blank, becomes what it is in `like`."""
        if not self._padded:
            return outputs
        blanked = dict(outputs)
        for name, value in outputs.items():
            other = np.zeros((), value.dtype) if dtypes.is_float(value) else (like or outputs).get(name, value)
            if other.shape in ((), value.shape):
                blanked[name] = np.where(self.places(value.shape), other.astype(value.dtype), value)
        return blanked

    def places(self, shape: Shape) -> Array:
        """To be broadcast. Any two axes of the right sizes may be the batch and the tokens, or else one may be both."""
        places, axes = np.zeros((), bool), range(len(shape))
        for count in (2, 1):
            for padded, chosen in itertools.product(self._padded, itertools.permutations(axes, count)):
                laid_out = padded if count == 2 else padded.ravel()
                if tuple(shape[axis] for axis in chosen) == laid_out.shape:
                    others = [axis for axis in axes if axis not in chosen]
                    places = places | np.expand_dims(laid_out.transpose(np.argsort(chosen)), others)
            if places.any():
                break
        return places
