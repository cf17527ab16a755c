"""Work on large tensors, which is split among threads, gives what NumPy gives in one piece."""

import numpy as np
import pytest

from trtcheck.core import arrays
from trtcheck.judge import ruler

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(1, 0), (1, 5), (1, 3, arrays.STRETCH // 2 + 1)])
def test_rows_are_joined_in_their_order(shape):
    parts = [RNG.standard_normal(shape, np.float32) for _ in range(3)]
    assert arrays.is_equal(arrays.joined(parts), np.concatenate(parts))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_slice_of_a_large_tensor_is_measured_apart(axis):
    expected = RNG.standard_normal((2, 7, arrays.STRETCH // 4), np.float32)
    small = np.moveaxis(expected, axis, 0)[-1]
    small *= 1e-3
    measure = ruler.Ruler.of(expected)
    assert {key: own.tolist() for key, own in measure.slices.items()} == {axis: [expected.shape[axis] - 1]}
    assert measure.size[ruler.FIRST_SLICE] == pytest.approx(np.linalg.norm(small.astype(float)), rel=1e-3)
