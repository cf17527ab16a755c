"""Outputs at padding on the left are not compared.

There a causal model has nothing to attend to. What comes out is up to the kernel, and no caller reads it.
"""

from collections.abc import Mapping

import numpy as np

from trtcheck.core import Array, Mask, Tensors


def excusing_left_padding(masks: Mapping[str, Mask], inputs: Tensors, actual: Tensors, expected: Tensors) -> Tensors:
    """`actual`, with the expected values in those places."""
    for name, mask in masks.items():
        if name not in inputs or np.ndim(inputs[name]) != 2:
            continue
        is_kept = np.asarray(inputs[name]) == mask.keep
        padded = (np.cumsum(is_kept, 1) == 0) & is_kept.any(1, keepdims=True)
        if padded.any():
            # With a cache, the new tokens are the mask's last.
            shapes = (np.shape(value) for value in inputs.values())
            lengths = {shape[1] for shape in shapes if len(shape) in (2, 3) and 0 < shape[1] <= padded.shape[1]}
            actual = {key: _excused(value, expected.get(key), padded, lengths) for key, value in actual.items()}
    return actual


def _excused(actual: Array, expected: Array | None, padded: Array, lengths: set[int]) -> Array:
    if expected is None or actual.shape != expected.shape or actual.ndim < 2 or len(actual) != len(padded):
        return actual
    # As in [batch, heads, tokens, width], or else [batch, tokens, ...].
    for axis in (max(actual.ndim - 2, 1), 1):
        if (length := actual.shape[axis]) in lengths:
            places = np.expand_dims(padded[:, -length:], [other for other in range(1, actual.ndim) if other != axis])
            return np.where(places, expected.astype(actual.dtype), actual)
    return actual
