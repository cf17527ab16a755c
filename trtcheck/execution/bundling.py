"""The tensor files of a failure's bundle."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trtcheck.cases import polygraphy
from trtcheck.compare.explain import gaps
from trtcheck.compare.norms import norms
from trtcheck.core import FATAL, Array, Call, ErrorMap, TrueIs, dtypes, first_failure, tensors
from trtcheck.execution.runner import Runner
from trtcheck.execution.stored import judge_for
from trtcheck.records import bundle as bundles
from trtcheck.records.golden import StoredCase

_MAP_ROWS, _MAP_COLUMNS = 16, 48


@dataclasses.dataclass(frozen=True)
class TensorFiles:
    files: dict[str, bytes]
    true_is: dict[str, TrueIs]
    """Of the masks that are padded on the left."""
    error_map: ErrorMap | None = None
    peak: float = 0.0
    """The failing output's largest error."""


def tensor_files(runner: Runner, calls: Sequence[Call], stored: StoredCase | None) -> TensorFiles:
    failing = first_failure(calls)
    finding = calls[failing].verdict.findings[0]
    runner.restart()
    is_safe = finding.kind not in FATAL  # Otherwise another call of the engine could end the worker.
    calls = [_with_tensors(runner, call, is_safe and number <= failing) for number, call in enumerate(calls)]
    inputs, expected = [call.inputs for call in calls], [call.expected for call in calls]
    sides = {bundles.INPUTS: inputs, bundles.OUTPUTS: [call.outputs for call in calls], bundles.EXPECTED: expected}
    files = {name: tensors.encode(tensors.join(side)) for name, side in sides.items()}
    kinds = {dtypes.name_of(value) for call in (*inputs, *expected) for value in call.values()}
    paddings = list(map(judge_for(runner, stored).all_padding, inputs))
    true_is = {name: meaning for padding in paddings for name, meaning in padding.true_is.items()}
    if true_is or any(padding.blind for padding in paddings):
        places = [
            {name: padding.places(name, value.shape) for name, value in call.items()}
            for padding, call in zip(paddings, expected, strict=True)
        ]
        files[bundles.NOT_COMPARED] = tensors.encode(tensors.join(places))
    elif all(expected) and not kinds & {"bfloat16", "fp8"}:  # Polygraphy compares every place, and has neither type.
        files[bundles.POLYGRAPHY_INPUTS] = polygraphy.encode_inputs(inputs)
        files[bundles.POLYGRAPHY_OUTPUTS] = polygraphy.encode_outputs("expected", expected)
    got, wanted = (
        paddings[failing].blanked(side, like=expected[failing]).get(finding.tensor)
        for side in (calls[failing].outputs, expected[failing])
    )
    if got is None or wanted is None or got.shape != wanted.shape or not got.size:
        return TensorFiles(files, true_is)
    peak = norms(got, wanted)[1]
    return TensorFiles(files, true_is, _error_map(finding.tensor, got, wanted), peak if math.isfinite(peak) else 0.0)


def _with_tensors(runner: Runner, call: Call, with_engine: bool) -> Call:
    """A call that was right left its tensors behind. With no reference, its own outputs are the expected ones."""
    if call.inputs or call.outputs:
        return call
    if not call.reached_engine:
        return Call(call.case, runner.inputs(call.case))
    again = runner.call(runner.prepare(call.case)) if with_engine else runner.prepare(call.case)
    return dataclasses.replace(again, expected=again.expected or again.outputs)


def _error_map(name: str, actual: Array, expected: Array) -> ErrorMap:
    """Cells are shares of the largest error. NaN and infinity count as the largest."""
    distance = gaps(actual, expected) if dtypes.is_float(expected) else np.asarray(actual != expected, np.float32)
    top = float(distance[np.isfinite(distance)].max(initial=0)) or 1.0
    across = next((size for size in reversed(distance.shape) if size > 1), 1)
    grid = np.nan_to_num(distance / top, nan=1, posinf=1).reshape(-1, across)
    for axis, cells in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        starts = np.unique(np.arange(cells) * grid.shape[axis] // cells)
        grid = np.maximum.reduceat(grid, starts, axis)
    return ErrorMap(name, actual.shape, tuple(tuple(round(float(cell), 2) for cell in row) for row in grid))
