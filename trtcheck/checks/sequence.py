"""sequence: many fresh contexts, each driven through changes of shape, of values and of profile."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from trtcheck.cases import corners, strategies
from trtcheck.cases.space import Sizes, Space
from trtcheck.core import Call, Case
from trtcheck.core.errors import TrtcheckError
from trtcheck.harness.failure import fail, try_last_failure
from trtcheck.harness.kinds import PlainCheck
from trtcheck.harness.pinning import try_pinned
from trtcheck.harness.run import CheckRun, Failed
from trtcheck.harness.sequence import CallSequence
from trtcheck.harness.warmth import as_cold

_STEPS = 6


class SequenceCheck(PlainCheck):
    name = "sequence"
    gates_recording = searches = True

    def run(self, run: CheckRun) -> None:
        if run.target.ambiguous:
            run.need_reference()
        run.setup()
        if not run.target.reference:
            run.result.notes.append("With no reference, a reused context is compared with a fresh one.")
            try_pinned(run)  # With one, `accuracy` has them.
        try_last_failure(run)
        for number, script in enumerate(_scripts(run)):
            if number and run.is_overdue:
                run.result.not_checked.append("further sequences: the time budget is spent")
                break
            _follow(run, script)
        for batch in itertools.count() if run.is_open_ended else range(1 if run.examples else 0):
            if run.is_overdue:
                break
            seed = strategies.derive_seed(run.seed, batch)
            _explore(run, seed)
            if batch and run.description.has_cache and not run.is_overdue:
                _follow(run, as_cold(strategies.draw_cases(run.space(), 2, seed)))
        run.require_a_check()


def _follow(run: CheckRun, script: list[Case]) -> None:
    sequence = CallSequence(run)
    for case in script:
        call = sequence.call(case)
        if sequence.failed:
            fail(run, sequence.calls)
        if call.status == "rejected" and case.label and not run.target.reference:
            raise Failed(
                f"the profile's {case.label} cannot run",
                f"{call.description}   {call.verdict.reason}",
                f"Name its ONNX, or state valid inputs, under {run.target.where()}.",
            )


def _scripts(run: CheckRun) -> Iterator[list[Case]]:
    """Small to large, large to small and back, through other profiles, and on cold contexts."""
    space, seeds = run.space(), itertools.count(run.seed)

    def at(which: str, space: Space = space) -> Case:
        if which == "odd":
            return space.case(corners.odd_sizes(space), next(seeds))
        return space.case(space.corner(which), next(seeds), which)

    yield [at(which) for which in ("min", "odd", "max", "min", "min", "opt")]
    if space.shape_count > 1:
        yield [at(which) for which in ("max", "min", "odd", "max", "max")]
        # A kernel that is made for the first shape and kept for the next shows on only some fresh contexts.
        for number in range(max(2, run.examples // 4)):
            yield [at("min"), at("opt" if number % 4 == 3 else "odd")]
    for other in _others(run):
        yield [at("opt", other), at("opt"), at("max", other), at("min")]
    if run.description.has_cache:
        yield as_cold([at("min"), at("odd")])


def _others(run: CheckRun) -> list[Space]:
    """The two neighbours, and one that goes by the seed. With all of them, the work would grow with their square."""
    own, count = run.profile.index, len(run.description.profiles)
    steps = (1, -1, 2 + run.seed % max(count - 3, 1))
    return [run.space(index) for index in sorted({(own + step) % count for step in steps} - {own})]


def _explore(run: CheckRun, seed: int) -> None:
    space = run.space()
    contexts = max(2, run.examples // _STEPS)
    # Engines specialize on their first call, so each context starts on another shape.
    edges, drawn = corners.openers(space, seed), strategies.draw_cases(space, contexts, seed)
    openers = itertools.cycle([case for pair in itertools.zip_longest(drawn, edges) for case in pair if case])
    others = _others(run)
    walk = _Walk(run)

    class Machine(RuleBasedStateMachine):
        @initialize()
        def first_call(self) -> None:
            walk.start(next(openers))

        @rule(case=strategies.cases(space))
        def change_values(self, case: Case) -> None:
            walk.call(case.resized(walk.sizes))

        @rule(case=strategies.cases(space), pick=st.sampled_from([max, min]))
        def grow_or_shrink(self, case: Case, pick: Callable[[int, int], int]) -> None:
            walk.call(case.resized(space.fit({name: pick(size, walk.sizes[name]) for name, size in case.sizes})))

        @rule(case=strategies.cases(space))
        def change_shape(self, case: Case) -> None:
            walk.call(case)

        @rule(back=st.integers(1, _STEPS), seed=strategies.below(4096))
        def go_back(self, back: int, seed: int) -> None:
            walk.call(dataclasses.replace(walk.cases[-1 - back % len(walk.cases)], seed=seed))

        @precondition(lambda self: bool(others))
        @rule(case=st.one_of([strategies.cases(other) for other in others or [space]]), home=strategies.cases(space))
        def visit_another_profile(self, case: Case, home: Case) -> None:
            walk.call(case)
            walk.call(home)

    settings = strategies.generation(contexts, stateful_step_count=_STEPS)
    run_state_machine_as_test(hypothesis.seed(seed)(Machine), settings=settings)
    if walk.error:
        raise walk.error
    if walk.failure:
        fail(run, walk.failure)


class _Walk:
    """The state machine's calls. A failure or an error is kept and not raised, which leaves the shrinking to `fail`."""

    def __init__(self, run: CheckRun) -> None:
        self._run = run
        self.failure: list[Call] = []
        self.error: TrtcheckError | None = None

    def start(self, case: Case) -> None:
        self._sequence = CallSequence(self._run)
        self.cases: list[Case] = []
        self.call(case)

    def call(self, case: Case) -> None:
        self.cases.append(case)
        if self.failure or self.error or self._run.is_overdue:
            return
        try:
            if self._sequence.call(case).failed:
                self.failure = self._sequence.calls
        except TrtcheckError as error:
            self.error = error

    @property
    def sizes(self) -> Sizes:
        """Of the last call on the check's own profile."""
        return next(dict(case.sizes) for case in reversed(self.cases) if case.profile == self._run.profile.index)
