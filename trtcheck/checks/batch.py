"""batch: a row's result depends neither on its position nor on its neighbours."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.space import Space
from trtcheck.checks.run import CheckRun, Experiment, Skipped
from trtcheck.core import Array, Call, Case, RunError, Tensors, identical
from trtcheck.core.arrays import is_close
from trtcheck.references.source import ReferenceSource
from trtcheck.session.comparing import agreement
from trtcheck.session.runner import Runner

# A variation goes by how many places it moves the rows, so the opposite shift undoes it.
_VARIATIONS = {1: "rows moved by one place", 0: "odd rows replaced"}


class Batch(Experiment):
    name = "batch"
    circumstance = "when its rows are moved or get other neighbours"

    def run(self, run: CheckRun) -> None:
        told = run.settings.independent_rows
        if told is False:
            run.skip("independent_rows is false.")
        if not run.target.reference and not told:
            run.skip(
                "With no reference, rows are not known to be independent. "
                f"Set independent_rows under {run.target.where()}."
            )
        space = run.space()
        batch, _ = _batch(space)
        if isinstance(batch, str) and (dim := space.dims[batch]).max > 1 and not dim.formula:
            small = corners.odd_sizes(space)
            shapes = [space.fit({**small, batch: size}, {batch}) for size in (3, max(dim.opt, 2), dim.max)]
        elif isinstance(batch, int) and batch > 1:
            shapes = [space.corner("opt")]
        else:
            run.skip("The profile has no batch of two rows or more.")
        cases = dict.fromkeys(space.case(sizes, run.seed) for sizes in shapes)
        skips = []
        for case in cases:
            try:
                self.conduct(run, [case, replace(case, seed=run.seed + 1)])
            except Skipped as skip:
                skips.append(skip)
        if len(skips) == len(cases):
            raise skips[0]
        run.require_a_check()

    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """Runs the first case's rows moved by one place, and then its even rows among the second case's odd ones.

        A failure gives the first call and the varied one. As cases, those two lead to the same variation again.
        """
        first, other = map(runner.prepare, cases)
        for call in (first, other):
            if not call.reached_engine:
                return [first.with_verdict(call.verdict), other.with_verdict(call.verdict)]
        _, batched = _batch(runner.space(first.case.profile))
        rows = len(first.inputs[batched[0]]) if batched else 0
        if rows < 2 or any(other.inputs[name].shape != first.inputs[name].shape for name in batched):
            raise Skipped("There are no two batches of one shape to mix.")
        with runner.new_context(first.case) as context:
            first = runner.call(first, context)
            if first.status != "ok":
                return [first, other]
            independent = {name for name, value in first.outputs.items() if value.shape[:1] == (rows,)}
            calls = {}
            for shift, words in _VARIATIONS.items():
                inputs = {**first.inputs, **_vary(first.inputs, batched, shift, other.inputs)}
                call = Call(first.case, inputs, description=f"{first.description}; {words}")
                calls[shift] = call = runner.call(call, context)
                # The reference is asked only if the engine's rows have changed at all.
                has_changed = not identical(first.outputs, _restored(first, call, shift, independent))
                if has_changed and runner.reference and not runner.target.settings.independent_rows:
                    independent &= _unaffected(runner.reference, first.expected, inputs, shift, rows)
        if not independent:
            raise Skipped("No output has a row for each input row that depends on that row alone.")
        judged = [_judged(runner, first, call, shift, independent) for shift, call in calls.items()]
        for call in judged:
            if call.failed:
                return [replace(first, expected=first.expected or first.outputs), call]
        return judged


def _batch(space: Space) -> tuple[int | str | None, list[str]]:
    """Gives the size that most inputs have on their first axis, a dynamic one before a fixed one, and those inputs."""
    feeds = [feed for feed in space.feeds.values() if feed.sizes and feed.kind != "shape"]
    counts = Counter(space.leader(feed.sizes[0]) for feed in feeds)
    batch = max(counts, key=lambda size: (isinstance(size, str), counts[size]), default=None)
    return batch, [feed.name for feed in feeds if space.leader(feed.sizes[0]) == batch]


def _vary(tensors: Tensors, names: Iterable[str], shift: int, filler: Tensors) -> dict[str, Array]:
    """Gives the named tensors with their rows moved. With no shift, their odd rows become the filler's."""
    varied = {name: tensors[name] for name in names}
    for name, value in varied.items():
        if value.shape == filler[name].shape:  # Another shape is left for the comparison to name.
            varied[name] = np.roll(value, shift, 0)
            if not shift:
                varied[name][1::2] = filler[name][1::2]
    return varied


def _unaffected(reference: ReferenceSource, before: Tensors, inputs: Tensors, shift: int, rows: int) -> set[str]:
    """Gives the outputs whose rows a variation leaves as they were."""
    try:
        after = reference.run(inputs)
    except RunError:
        return set()
    by_row = [name for name, value in before.items() if value.shape[:1] == (rows,) and after[name].shape == value.shape]
    return {name for name, value in _vary(after, by_row, -shift, before).items() if is_close(value, before[name])}


def _restored(first: Call, call: Call, shift: int, names: set[str]) -> Tensors:
    return {**first.outputs, **_vary(call.outputs, names.intersection(call.outputs), -shift, first.outputs)}


def _judged(runner: Runner, first: Call, call: Call, shift: int, independent: set[str]) -> Call:
    """The verdict is on the rows put back in their places. The call keeps them as the engine gave them."""
    if not call.outputs:
        return call
    restored = replace(first, outputs=_restored(first, call, shift, independent))
    verdict = agreement(runner, restored, first.outputs, "first call")
    return call.judged(verdict, {**call.outputs, **_vary(first.outputs, independent, shift, call.outputs)})
