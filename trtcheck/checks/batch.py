"""batch: a row's result depends neither on its position nor on its neighbours."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.space import Feed, Space
from trtcheck.checks.run import CheckRun, Experiment, Skipped
from trtcheck.core import Array, Call, Case, RunError, Tensors, dtypes
from trtcheck.core.arrays import norms
from trtcheck.references.source import ReferenceSource
from trtcheck.session.comparing import agreement
from trtcheck.session.runner import Runner

_SAME = 1e-4


@dataclasses.dataclass(frozen=True)
class _Variation:
    """Both functions take the rows that matter, then a batch to fill the other places from."""

    words: str
    apply: Callable[[Array, Array], Array]
    undo: Callable[[Array, Array], Array]


def _even_rows(kept: Array, filler: Array) -> Array:
    mixed = kept.copy()
    mixed[1::2] = filler[1::2]
    return mixed


_VARIATIONS = (
    _Variation("rows moved by one place", lambda rows, _: np.roll(rows, 1, 0), lambda rows, _: np.roll(rows, -1, 0)),
    _Variation("odd rows replaced", _even_rows, _even_rows),
)


class Batch(Experiment):
    name = "batch"
    circumstance = "when its rows are moved or get other neighbours"

    def run(self, run: CheckRun) -> None:
        told = run.target.settings.independent_rows
        if told is False:
            run.skip("independent_rows is false.")
        if not run.target.reference and not told:
            run.skip(
                "With no reference, rows are not known to be independent. "
                f"Set independent_rows under {run.target.where()}."
            )
        space = run.space()
        batch = _batch(space)
        if isinstance(batch, str) and space.dims[batch].max > 1 and not space.dims[batch].formula:
            dim, small = space.dims[batch], corners.odd_sizes(space)
            shapes = [space.fit({**small, batch: size}, {batch}) for size in (3, max(dim.opt, 2), dim.max)]
        elif isinstance(batch, int) and batch > 1:
            shapes = [space.corner("opt")]
        else:
            run.skip("The profile has no batch of two rows or more.")
        distinct, skips = dict.fromkeys(tuple(sizes.items()) for sizes in shapes), []
        for sizes in distinct:
            try:
                self.conduct(run, [space.case(dict(sizes), run.seed + number) for number in range(2)])
            except Skipped as skip:
                skips.append(skip)
        if len(skips) == len(distinct):
            raise skips[0]
        run.require_a_check()

    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """Runs the first case's rows moved by one place, and then its even rows among the second case's odd ones.

        A failure gives the first call and the varied one. As cases, those two lead to the same variation again.
        """
        first, other = (runner.prepare(case) for case in cases)
        if refused := next((call for call in (first, other) if not call.reached_engine), None):
            return [call.with_verdict(refused.verdict) for call in (first, other)]
        space = runner.space(first.case.profile)
        batch = _batch(space)
        batched = [name for name, feed in space.feeds.items() if _rows(space, feed) == batch]
        rows = len(first.inputs[batched[0]]) if batched else 0
        if rows < 2 or any(other.inputs[name].shape != first.inputs[name].shape for name in batched):
            raise Skipped("There are no two batches of one shape to mix.")
        varied = {
            variation: _replaced(first.inputs, batched, variation.apply, other.inputs) for variation in _VARIATIONS
        }
        independent = set(runner.runtime.signature.outputs)
        if (reference := runner.reference) and not runner.target.settings.independent_rows:
            for variation, inputs in varied.items():
                independent &= _unaffected(reference, variation, inputs, first.expected, rows)
        with runner.new_context(first.case) as context:
            first = runner.call(first, context)
            if first.status != "ok":
                return [first, other]
            if not (independent := {name for name in independent if first.outputs[name].shape[:1] == (rows,)}):
                raise Skipped("No output has a row for each input row that depends on that row alone.")
            calls = []
            for variation, inputs in varied.items():
                call = runner.call(
                    Call(first.case, inputs, description=f"{first.description}; {variation.words}"), context
                )
                calls.append(_judged(runner, first, call, variation, independent) if call.outputs else call)
                if calls[-1].failed:
                    return [replace(first, expected=first.expected or first.outputs), calls[-1]]
        return calls


def _batch(space: Space) -> int | str | None:
    """Gives the size that most inputs have on their first axis; a dynamic one before a fixed one."""
    firsts = Counter(size for feed in space.feeds.values() if (size := _rows(space, feed)) is not None)
    return max(firsts, key=lambda size: (isinstance(size, str), firsts[size]), default=None)


def _rows(space: Space, feed: Feed) -> int | str | None:
    return space.leader(feed.sizes[0]) if feed.sizes and feed.kind != "shape" else None


def _replaced(
    tensors: Tensors, names: Collection[str], change: Callable[[Array, Array], Array], filler: Tensors
) -> Tensors:
    """Those of `names` that have the filler's shape are changed. Another shape is left for the comparison to name."""
    fitting = [name for name in names if tensors[name].shape == filler[name].shape]
    return {**tensors, **{name: change(tensors[name], filler[name]) for name in fitting}}


def _unaffected(
    reference: ReferenceSource, variation: _Variation, inputs: Tensors, before: Tensors, rows: int
) -> set[str]:
    """Gives the outputs whose rows the variation leaves as they were in the reference."""
    try:
        after = reference.run(inputs)
    except RunError:
        return set()
    by_row = [name for name, value in before.items() if value.shape[:1] == (rows,) and after[name].shape == value.shape]
    return {name for name in by_row if _same(variation.undo(after[name], before[name]), before[name])}


def _judged(runner: Runner, first: Call, call: Call, variation: _Variation, independent: set[str]) -> Call:
    """The verdict is on the rows put back in their places. The call keeps them as the engine gave them."""
    ours = {name: call.outputs[name] for name in independent}
    restored = {**first.outputs, **_replaced(ours, independent, variation.undo, first.outputs)}
    verdict = agreement(runner, replace(first, outputs=restored), first.outputs, "first call")
    theirs = {name: first.outputs[name] for name in independent}
    return call.judged(verdict, {**call.outputs, **_replaced(theirs, independent, variation.apply, call.outputs)})


def _same(first: Array, second: Array) -> bool:
    if not dtypes.is_float(first):
        return bool(np.array_equal(first, second))
    return norms(first, second)[1] <= _SAME * norms(second)[1]
