"""What the cases that passed have left unexercised. It asks the reference, and claims only what it has settled."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

from trtcheck.cases import corners
from trtcheck.cases.space import Feed, Space
from trtcheck.core import Case, ReferenceSource, Tensors
from trtcheck.core.errors import LoadError, RunError
from trtcheck.execution import stages
from trtcheck.execution.runner import Runner
from trtcheck.execution.trials import identical
from trtcheck.worker.messages import announce

_SECONDS = 5.0
_SHOWN = 4


def unexercised(runner: Runner, passed: Sequence[Case]) -> list[str]:
    reference, space = runner.engine.reference, runner.engine.valid_inputs(passed[0].profile).space
    assert reference
    announce(stages.REFERENCE)
    lines = []
    with contextlib.suppress(TimeoutError, LoadError, RunError):
        branches = reference.untaken_branches(map(runner.inputs, _in_time(passed, time.monotonic() + _SECONDS)))
        lines += [f"{name} was never taken" for name in branches[:_SHOWN]]
        lines += [f"{len(branches) - _SHOWN} more branches were never taken"] if branches[_SHOWN:] else []
    # With one input, that is an output that never varies.
    feeds = [feed for feed in space.feeds.values() if feed.kind != "shape" and len(space.feeds) > 1]
    influence, idle = _Influence(runner, reference, space, passed), []
    with contextlib.suppress(TimeoutError):
        for feed in feeds:
            idle += [feed.name] if influence.is_idle(feed) else []
    return lines + [f"the input {name!r} never changed an output" for name in idle]


def _in_time(cases: Sequence[Case], deadline: float) -> Iterator[Case]:
    for case in cases:
        if time.monotonic() > deadline:
            raise TimeoutError
        yield case


class _Influence:
    def __init__(self, runner: Runner, reference: ReferenceSource, space: Space, passed: Sequence[Case]) -> None:
        self._runner, self._reference, self._deadline = runner, reference, time.monotonic() + _SECONDS
        # An input may matter only beside certain values of another, or only at a large size.
        odd = tuple(corners.odd_sizes(space).items())
        generated = [case for case in passed if not case.sample]
        small = {case.values: case for case in reversed(generated) if case.sizes == odd}
        self._cases = [*sorted(small.values(), key=lambda case: len(case.values)), *generated[:3]]
        self._outputs: dict[Case, Tensors] = {}

    def is_idle(self, feed: Feed) -> bool:
        """Whether it has been changed, alone, and no output has followed."""
        was_changed = False
        for number, case in enumerate(_in_time(self._cases, self._deadline)):
            inputs = self._runner.inputs(case)
            for distribution in feed.distributions if not number or len(feed.sizes) < 2 else feed.distributions[:1]:
                other = dataclasses.replace(case, values=((feed.name, distribution),), seed=case.seed + 1)
                changed = {**inputs, feed.name: self._runner.inputs(other)[feed.name]}
                if not identical(changed, {feed.name: inputs[feed.name]}):
                    was_changed = True
                    if self._moves(case, inputs, changed):
                        return False
        return was_changed

    def _moves(self, case: Case, inputs: Tensors, changed: Tensors) -> bool:
        try:
            if case not in self._outputs:
                self._outputs = {case: self._reference.run(inputs)}
            return not identical(self._reference.run(changed), self._outputs[case])
        except RunError:
            return True
