"""batch: a row's result depends neither on its position nor on its neighbours."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.space import Space
from trtcheck.compare.norms import norms
from trtcheck.core import dtypes
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import RunError
from trtcheck.core.verdict import Verdict
from trtcheck.execution.station import Station
from trtcheck.execution.trials import agreement
from trtcheck.harness.experiment import conduct
from trtcheck.harness.job import Job, Skipped

CIRCUMSTANCE = "when its rows are moved or get other neighbours"
_SAME = 1e-4


def run(job: Job) -> None:
    told = job.target.settings.independent_rows
    if told is False:
        raise Skipped("independent_rows is false.")
    if not job.target.onnx and not told:
        raise Skipped(
            f"With no reference, rows are not known to be independent. Set independent_rows under {job.target.where()}."
        )
    space = job.space()
    batch = _batch(space)
    if isinstance(batch, str) and space.dims[batch].max > 1 and not space.dims[batch].formula:
        dim, small = space.dims[batch], corners.odd_sizes(space)
        shapes = [space.fit({**small, batch: size}, {batch}) for size in (3, max(dim.opt, 2), dim.max)]
    elif isinstance(batch, int) and batch > 1:
        shapes = [space.corner("opt")]
    else:
        raise Skipped("The profile has no batch of two rows or more.")
    reasons = []
    for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in shapes):
        cases = [space.case(dict(sizes), job.seed + number) for number in range(2)]
        reasons.append(conduct(job, experiment, cases, CIRCUMSTANCE))
    if all(reasons):
        raise Skipped(reasons[0])
    job.require_a_check()


def _batch(space: Space) -> int | str | None:
    """The size that most inputs have on their first axis; a dynamic one before a fixed one."""
    firsts = Counter(feed.sizes[0] for feed in space.feeds.values() if feed.sizes and feed.kind != "shape")
    return max(firsts, key=lambda size: (isinstance(size, str), firsts[size]), default=None)


def experiment(station: Station, cases: Sequence[Case]) -> list[Verdict] | str:
    """The first case's rows, moved by one place; then its even rows among the second case's odd ones."""
    (inputs, expected, refused), (other, _, other_refused) = (station.prepare(case) for case in cases)
    if verdict := refused or other_refused:
        return [verdict, verdict]
    space = station.survey(cases[0].profile).space
    batch = _batch(space)
    batched = [name for name, feed in space.feeds.items() if feed.sizes[:1] == (batch,) and feed.kind != "shape"]
    rows = len(inputs[batched[0]]) if batched else 0
    if rows < 2 or any(other[name].shape != inputs[name].shape for name in batched):
        return "There are no two batches of one shape to mix."

    def mixed(even: Array, odd: Array) -> Array:
        result = even.copy()
        result[1::2] = odd[1::2]
        return result

    # Each variation has its inputs, and a way from its outputs and the first case's to what should equal the latter.
    variations: list[tuple[Tensors, Callable[[Array, Array], Array]]] = [
        (
            {**inputs, **{name: np.roll(inputs[name], 1, 0) for name in batched}},
            lambda new, old: np.roll(new, -1, 0),
        ),
        ({**inputs, **{name: mixed(inputs[name], other[name]) for name in batched}}, mixed),
    ]

    def restored(new: Tensors, old: Tensors, undo: Callable[[Array, Array], Array]) -> dict[str, Array]:
        fitting = (name for name, value in old.items() if value.shape[:1] == (rows,) and new[name].shape == value.shape)
        return {name: undo(new[name], old[name]) for name in fitting}

    independent = set(station.runtime.signature.outputs)
    if station.reference and not station.target.settings.independent_rows:
        for varied, undo in variations:
            try:
                again = restored(station.reference.run(varied), expected, undo)
            except RunError:
                again = {}
            independent &= {name for name, value in again.items() if _same(value, expected[name])}
    verdicts = []
    with station.new_context(cases[0].profile) as context:
        first, called = station.call(cases[0], inputs, context)
        if called.findings or not first:
            return [called, Verdict()]
        if not (independent := {name for name in independent if first[name].shape[:1] == (rows,)}):
            return "No output has a row for each input row that depends on that row alone."
        for (varied, undo), how in zip(variations, ("rows moved by one place", "odd rows replaced"), strict=True):
            outputs, called = station.call(cases[0], varied, context)
            called = dataclasses.replace(called, call=f"{called.call}; {how}")
            if outputs:
                back = restored(outputs, first, undo)
                outputs = {
                    name: back.get(name, outputs[name]) if name in independent else value
                    for name, value in first.items()
                }
                called = station.conclude(
                    cases[0],
                    called,
                    agreement(station, cases[0], inputs, outputs, first, "first call"),
                    outputs,
                    first,
                )
            verdicts.append(called)
    return verdicts


def _same(first: Array, second: Array) -> bool:
    if not dtypes.is_float(first):
        return bool(np.array_equal(first, second))
    return norms(first, second)[1] <= _SAME * norms(second)[1]
