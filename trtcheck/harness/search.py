"""The search for a failing case on one context: corners, samples, then generated cases."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from trtcheck.cases import corners
from trtcheck.cases.strategies import derive_seed, draw_cases
from trtcheck.core import Call, Case, Finding
from trtcheck.core.errors import ConfigError
from trtcheck.execution.describing import sample_cases
from trtcheck.harness.failure import fail, report
from trtcheck.harness.run import CheckRun
from trtcheck.harness.sequence import CallSequence

_BISECTIONS = 16
_LONGEST_HISTORY = 2000


class Search:
    def __init__(self, run: CheckRun) -> None:
        self._run, self._space, self._sequence = run, run.space(), CallSequence(run)
        self._growing = run.setup().data_dependent
        self._reached: dict[str, set[int]] = {}
        self.passed: list[Call] = []

    def run(self) -> None:
        """Fails the check on a finding, or if too few cases could be checked."""
        run = self._run
        self._try_all()
        for name, sizes in self._reached.items():
            words = ((0, "empty"), (1, "single"))
            small = ", ".join(f"{word} {'reached' if size in sizes else 'not reached'}" for size, word in words)
            run.result.notes.append(f"{name!r} had {len(sizes)} lengths from {min(sizes)} to {max(sizes)}: {small}.")
        first = next((call for call in self._sequence.calls if call.verdict.unchecked), None)
        if first and not run.tally.is_enough:
            verdict = dataclasses.replace(first.verdict, findings=[Finding("unchecked", "", first.verdict.reason)])
            report(run, [first.with_verdict(verdict)], remark=run.advice)
        run.require_a_check()

    def _try_all(self) -> None:
        run = self._run
        # The bounds get the same values in every run, so that two runs' errors can be compared.
        first = corners.bounds(self._space, 0)
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the worker creates its context.
            drawing = helper.submit(draw_cases, self._space, run.examples + 2, derive_seed(run.seed, 0))
            tried = list(map(self._try, first))
        for call in tried:
            for name, score in call.verdict.scores.items():
                run.result.typical_error[name] = max(run.result.typical_error.get(name, 0.0), score.error)
        rest = corners.corners(self._space, run.seed)[len(first) :]
        samples = run.ask(sample_cases, run.profile.index) if run.target.settings.samples else []
        for done, (case, upcoming) in enumerate(itertools.pairwise([*rest, *samples, None])):
            assert case
            if run.is_overdue:
                run.result.not_checked.append(
                    f"{len(rest) + len(samples) - done} corners and samples, and all generated cases: "
                    "the time budget is spent"
                )
                return
            call = self._try(case, upcoming)
            if case.sample and call.status == "rejected":
                raise ConfigError(
                    f"{case.sample}: the reference rejects this sample: {call.verdict.reason} Correct or remove it."
                )
        self._steer()
        generated = 0
        for case, upcoming in itertools.pairwise(itertools.chain(self._generated(drawing.result()), [None])):
            assert case
            if run.is_overdue or (generated == run.examples and not run.is_open_ended):
                break
            generated += self._try(case, upcoming).reached_engine
        if run.deadline is not None:
            run.result.notes.append(f"In its share of the time budget: every corner and {generated} generated cases.")

    def _generated(self, first: list[Case]) -> Iterator[Case]:
        """More than were asked for, so that a rejected case can be drawn again."""
        run = self._run
        yield from first
        for batch in itertools.count(1) if run.is_open_ended else range(1, 3):
            yield from draw_cases(self._space, max(run.examples, 10), derive_seed(run.seed, batch))

    def _try(self, case: Case, upcoming: Case | None = None) -> Call:
        if len(self._sequence.calls) >= _LONGEST_HISTORY:  # Any longer, and a failure could not be replayed in time.
            self._sequence = CallSequence(self._run)
        call = self._sequence.call(case, upcoming)
        if self._sequence.failed:
            fail(self._run, self._sequence.calls)
        if call.status == "ok" and len(self.passed) < _LONGEST_HISTORY:
            self.passed.append(call)
        for name in self._growing if call.status == "ok" else ():
            if name in call.shapes:
                self._reached.setdefault(name, set()).add(self._length(name, call))
        return call

    def _length(self, name: str, call: Call) -> int:
        """The size of the output along the axes that the data decides."""
        spec, shape = self._run.description.signature.outputs[name], call.shapes[name]
        known = {size for feed in self._space.feeds.values() for size in feed.sizes}
        open_axes = [axis for axis, size in enumerate(spec.shape or [-1] * len(shape)) if size < 0]
        unnamed = [axis for axis in open_axes if spec.dim_name(axis) not in known] or open_axes
        return 0 if 0 in shape else math.prod(shape[axis] for axis in unnamed[-1:])

    def _steer(self) -> None:
        """Shift the float inputs until each data-dependent output has been empty, single and at its largest."""
        for name in self._growing:

            def length(case: Case, offset: float, name: str = name) -> int | None:
                call = self._try(dataclasses.replace(case, offset=offset))
                return self._length(name, call) if name in call.shapes else None

            for which in ("max", "opt"):
                case = self._space.case(self._space.corner(which), self._run.seed)
                ends = {offset: length(case, offset) for offset in (0.0, -8.0, 8.0)}
            empty = next((offset for offset, size in ends.items() if size == 0), None)
            full = next((offset for offset, size in ends.items() if size), None)
            for _ in range(_BISECTIONS):
                if empty is None or full is None or 1 in self._reached.get(name, ()):
                    break
                middle = (empty + full) / 2
                empty, full = (empty, middle) if length(case, middle) else (middle, full)
