"""sequence: many fresh contexts, each driven through changes of shape, of values and of profile."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from trtcheck.cases import corners, strategies
from trtcheck.cases.space import Sizes, Space
from trtcheck.core.case import Case
from trtcheck.core.errors import TrtcheckError
from trtcheck.harness.driver import Driver
from trtcheck.harness.failure import fail, try_known_failures
from trtcheck.harness.job import Failed, Job

_STEPS = 6


def run(job: Job) -> None:
    if job.target.ambiguous:
        job.need_reference()
    job.setup()
    if not job.target.onnx:
        job.result.notes.append("With no reference, a reused context is compared with a fresh one.")
    try_known_failures(job)
    for number, calls in enumerate(_scripts(job)):
        if number and job.is_overdue:
            job.result.not_checked.append("further sequences: the time budget is spent")
            break
        driver = Driver(job)
        for case in calls:
            verdict = driver.run(case)
            if driver.failed:
                fail(job, driver.steps)
            if verdict.status == "rejected" and case.label and not job.target.onnx:
                raise Failed(
                    f"the profile's {case.label} cannot run",
                    f"{verdict.call}   {verdict.reason}",
                    f"Name its ONNX, or state valid inputs, under {job.target.where()}.",
                )
    for batch in itertools.count() if job.is_open_ended else range(1 if job.examples else 0):
        if job.is_overdue:
            break
        _explore(job, strategies.derive_seed(job.seed, batch))
    job.require_a_check()


def _scripts(job: Job) -> Iterator[list[Case]]:
    """Small to large, large to small and back, and through every other profile."""
    space, seeds = job.space(), itertools.count(job.seed)

    def at(which: str, space: Space = space) -> Case:
        if which == "odd":
            return space.case(corners.odd_sizes(space), next(seeds))
        return space.case(space.corner(which), next(seeds), which)

    yield [at(which) for which in ("min", "odd", "max", "min", "min", "opt")]
    if space.shape_count > 1:
        yield [at(which) for which in ("max", "min", "odd", "max", "max")]
        # A kernel that is made for the first shape and kept for the next shows on only some fresh contexts.
        for number in range(max(2, job.examples // 4)):
            yield [at("min"), at("opt" if number % 4 == 3 else "odd")]
    for other in job.description.profiles:
        if other.index != space.profile:
            yield [at("opt", job.space(other.index)), at("opt"), at("max", job.space(other.index)), at("min")]


def _explore(job: Job, seed: int) -> None:
    space = job.space()
    contexts = max(2, job.examples // _STEPS)
    # Engines specialize on their first call, so each context starts on another shape.
    edges = corners.openers(space, seed)
    drawn = strategies.draw_cases(space, contexts, seed)
    openers = itertools.cycle([case for pair in itertools.zip_longest(drawn, edges) for case in pair if case])
    others = [job.space(profile.index) for profile in job.description.profiles if profile.index != space.profile]
    endings: list[Driver | TrtcheckError] = []

    class Machine(RuleBasedStateMachine):
        """A failure is kept and not raised, which leaves the shrinking to `fail`."""

        @initialize()
        def first_call(self) -> None:
            self.driver = Driver(job)
            self.calls: list[Case] = []
            self.call(next(openers))

        def call(self, case: Case) -> None:
            self.calls.append(case)
            if endings or job.is_overdue:
                return
            try:
                self.driver.run(case)
            except TrtcheckError as error:
                endings.append(error)
            if self.driver.failed:
                endings.append(self.driver)

        @property
        def sizes(self) -> Sizes:
            return next(dict(case.sizes) for case in reversed(self.calls) if case.profile == space.profile)

        @rule(case=strategies.cases(space))
        def change_values(self, case: Case) -> None:
            self.call(case.resized(self.sizes))

        @rule(case=strategies.cases(space), pick=st.sampled_from([max, min]))
        def grow_or_shrink(self, case: Case, pick: Callable[[int, int], int]) -> None:
            self.call(case.resized(space.fit({name: pick(size, self.sizes[name]) for name, size in case.sizes})))

        @rule(case=strategies.cases(space))
        def change_shape(self, case: Case) -> None:
            self.call(case)

        @rule(back=st.integers(1, _STEPS), seed=strategies.below(4096))
        def go_back(self, back: int, seed: int) -> None:
            self.call(dataclasses.replace(self.calls[-1 - back % len(self.calls)], seed=seed))

        @precondition(lambda self: bool(others))
        @rule(
            case=st.one_of([strategies.cases(other) for other in others or [space]]),
            home=strategies.cases(space),
        )
        def visit_another_profile(self, case: Case, home: Case) -> None:
            self.call(case)
            self.call(home)

    settings = strategies.generation(contexts, stateful_step_count=_STEPS)
    run_state_machine_as_test(hypothesis.seed(seed)(Machine), settings=settings)
    for ending in endings:
        if isinstance(ending, TrtcheckError):
            raise ending
        fail(job, ending.steps)
