"""The tensor files of a failure's bundle."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trtcheck.cases import polygraphy
from trtcheck.core import FATAL, Array, Call, ErrorMap, Tensors, TrueIs, dtypes, first_failure, tensors
from trtcheck.execution import named_samples
from trtcheck.execution.runner import Runner
from trtcheck.execution.stored import judge_for
from trtcheck.judge.explain import gaps
from trtcheck.judge.norms import norms
from trtcheck.judge.padding import Padding
from trtcheck.records import bundle as bundles
from trtcheck.records.golden import StoredCase
from trtcheck.records.storage import SampleFile

_MAP_ROWS, _MAP_COLUMNS = 16, 48


@dataclasses.dataclass(frozen=True)
class TensorFiles:
    files: dict[str, bytes]
    true_is: dict[str, TrueIs]
    """Of the masks that are padded on the left."""
    samples: list[SampleFile | None]
    """For each call whose tensors are left out, the sample that it was made with."""
    error_map: ErrorMap | None = None
    peak: float = 0.0
    """The failing output's largest error."""
    spread: float = 0.0
    """How much that output varies."""


def tensor_files(runner: Runner, calls: Sequence[Call], stored: StoredCase | None) -> TensorFiles:
    failing = first_failure(calls)
    finding = calls[failing].verdict.findings[0]
    runner.restart()
    is_safe = finding.kind not in FATAL  # Otherwise another call of the engine could end the worker.
    calls = [_with_tensors(runner, call, is_safe and number <= failing) for number, call in enumerate(calls)]
    inputs, expected = [call.inputs for call in calls], [call.expected for call in calls]
    samples = [named_samples.name_of(runner, call.case) for call in calls]
    # Outputs can tell as much as their sample. Those of a golden have been shared already, and only it has them.
    shared = [Call(call.case) if sample else call for call, sample in zip(calls, samples, strict=True)]
    sides = {
        bundles.INPUTS: [call.inputs for call in shared],
        bundles.OUTPUTS: [call.outputs for call in shared],
        bundles.EXPECTED: [call.expected for call in (calls if stored else shared)],
    }
    files = {name: tensors.encode(tensors.join(side)) for name, side in sides.items()}
    judge = judge_for(runner, stored) if stored else runner.engine.judge(calls[failing].case.profile)
    paddings = list(map(judge.all_padding, inputs))
    true_is = {name: meaning for padding in paddings for name, meaning in padding.true_is.items()}
    if not any(samples):
        files |= _for_other_tools(inputs, expected, paddings)
    got, wanted = (
        paddings[failing].blanked(side, like=expected[failing]).get(finding.tensor)
        for side in (calls[failing].outputs, expected[failing])
    )
    if got is None or wanted is None or got.shape != wanted.shape or not got.size:
        return TensorFiles(files, true_is, samples)
    peak = norms(got, wanted)[1]
    error_map = _error_map(finding.tensor, got, wanted)
    spread = 0.0
    if finding.kind == "coarse":
        name = finding.tensor
        output = judge.output(name, judge.reruns(inputs[failing]), {name: got}, {name: wanted})
        spread = output.scale / math.sqrt(max(output.ruler.values.size, 1))
    return TensorFiles(files, true_is, samples, error_map, peak if math.isfinite(peak) else 0.0, spread)


def _for_other_tools(inputs: list[Tensors], expected: list[Tensors], paddings: list[Padding]) -> dict[str, bytes]:
    """Polygraphy compares every place, and has neither bfloat16 nor fp8."""
    if any(padding.true_is or padding.blind for padding in paddings):
        places = [
            {name: padding.places(name, value.shape) for name, value in call.items()}
            for padding, call in zip(paddings, expected, strict=True)
        ]
        return {bundles.NOT_COMPARED: tensors.encode(tensors.join(places))}
    kinds = {dtypes.name_of(value) for call in (*inputs, *expected) for value in call.values()}
    if not all(expected) or kinds & {"bfloat16", "fp8"}:
        return {}
    return {
        bundles.POLYGRAPHY_INPUTS: polygraphy.encode_inputs(inputs),
        bundles.POLYGRAPHY_OUTPUTS: polygraphy.encode_outputs("expected", expected),
    }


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
