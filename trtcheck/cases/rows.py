"""Heavy cases are put together from a few rows, so that the reference has to compute each only once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trtcheck.cases.space import Space
from trtcheck.core import Case, Tensors
from trtcheck.core.arrays import joined

_ROWS = 4
_FEW_VALUES = 32  # A smaller input, such as a label or a timestep, needs many draws to show its values.


def rows_of(space: Space, case: Case) -> list[Case]:
    """Gives a case for each row, or one for all if they are not independent. Seeds in a row start with other rows."""
    if case.pool is None or not space.is_heavy:
        return [case]
    row = replace(space.lean(case), pool=None)
    if min(map(math.prod, space.shapes(row).values()), default=0) < _FEW_VALUES:
        return [case]
    count = dict(case.sizes).get(space.batch, 1)
    rng = np.random.default_rng(case.seed)
    order = np.concatenate([rng.permutation(_ROWS) for _ in range(math.ceil(count / _ROWS))])[:count]
    seeds = case.pool * _ROWS + (order - order[0] + case.seed) % _ROWS
    return [replace(row, seed=seed) for seed in seeds.tolist()]


def stacked(compute: Callable[[Case], Tensors], rows: Sequence[Case]) -> Tensors:
    parts = {row: compute(row) for row in dict.fromkeys(rows)}
    first = parts[rows[0]]
    return {name: joined([parts[row][name] for row in rows]) for name in first} if rows[1:] else first
