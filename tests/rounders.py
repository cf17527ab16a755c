"""Rounding to each precision, done apart from trtcheck's own."""

import ml_dtypes
import numpy as np

X = np.random.RandomState(0).standard_normal((16, 8)).astype(np.float32)


def tf32(array):
    bits = array.view(np.uint32)
    return ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(np.float32)


ROUNDERS = {
    "fp16": lambda array: array.astype(np.float16).astype(np.float32),
    "bf16": lambda array: array.astype(ml_dtypes.bfloat16).astype(np.float32),
    "tf32": tf32,
}
