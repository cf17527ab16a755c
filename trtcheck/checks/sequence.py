"""sequence: many fresh contexts, each driven through changes of shape, of values and of profile."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from trtcheck.cases import corners, strategies
from trtcheck.cases.space import Sizes, Space
from trtcheck.checks.run import BaseCheck, CheckRun, no_inputs
from trtcheck.checks.search import try_last_failure, try_pinned
from trtcheck.core import Case
from trtcheck.failures.tries import as_cold

_STEPS = 6


class SequenceCheck(BaseCheck):
    name = "sequence"
    gates_recording = searches = True

    def run(self, run: CheckRun) -> None:
        if run.target.ambiguous:
            run.need_reference()
        space = run.space()
        if not run.target.reference:
            run.note("With no reference, a reused context is compared with a fresh one.")
            try_pinned(run)  # With one, `accuracy` has them.
        try_last_failure(run)
        others = _other_profiles(run)
        if run.target.is_candidate and run.target.reference:  # It keeps nothing between calls, so two calls will do.
            _follow(run, next(_scripts(run, others))[:2])
            run.require_a_check()
            return
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the worker runs the scripts.
            first = helper.submit(_walks, run, space, others, 0)
            scripts = list(_scripts(run, others))
            run.planned = sum(map(len, scripts)) + run.examples
            for number, script in enumerate(scripts):
                if number and run.is_overdue:
                    run.leave_out("further sequences: the time budget is spent")
                    break
                _follow(run, script)
        _explore(run, first.result())
        batches = itertools.count(1)
        while run.is_open_ended and not run.is_overdue:
            _explore(run, _walks(run, space, others, next(batches)))
        run.require_a_check()


def _explore(run: CheckRun, walks: Iterable[list[Case]]) -> None:
    for walk in walks:
        run.session.restart()
        for case in walk:
            if run.is_overdue:
                return
            run.call(case)


def _follow(run: CheckRun, script: list[Case]) -> None:
    run.session.restart()
    for case in script:
        call = run.call(case)
        if call.status == "rejected" and case.label and not run.target.reference:
            raise no_inputs(
                f"the profile's {case.label} cannot run",
                f"{call.description}   {call.verdict.reason}",
                f"Name its ONNX, or give `dims` or `inputs`, under {run.target.where()}.",
            )


def _scripts(run: CheckRun, others: Sequence[Space]) -> Iterator[list[Case]]:
    """Gives sequences that go from small to large and back, through other profiles, and on cold contexts."""
    space = run.space()
    odd = corners.odd_sizes(space)
    seeds = itertools.count(run.seed)

    def at(which: str, space: Space = space) -> Case:
        if which == "odd":
            return space.case(odd, next(seeds))
        return space.case(space.corner(which), next(seeds), which)

    def second(number: int) -> Case:
        """With a runtime cache, only a shape that is new to it gets a kernel made."""
        sizes = space.fit({dim.name: dim.snap(odd[dim.name], 2 * number) for dim in space.free})
        return space.case(sizes if run.description.has_cache and space.admits(sizes) else odd, next(seeds))

    yield [at(which) for which in ("min", "odd", "max", "min", "min", "opt")]
    if space.shape_count > 1:
        yield [at(which) for which in ("max", "min", "odd", "max", "max")]
        # A kernel that is made for the first shape and kept for the next shows on only some fresh contexts.
        for number in range(max(2, run.examples // 4)):
            yield [at("min"), at("opt") if number % 4 == 3 else second(number)]
    for other in others:
        yield [at("opt", other), at("opt"), at("max", other), at("min")]
    if run.description.has_cache:
        yield as_cold([at(which) for which in ("min", "odd", "opt", "max")])


def _other_profiles(run: CheckRun) -> list[Space]:
    """Gives the two neighbours, and one that goes by the seed. With all, the work would grow with their square."""
    own = run.profile.index
    count = len(run.description.profiles)
    steps = (1, -1, 2 + run.seed % max(count - 3, 1))
    return [run.space(index) for index in sorted({(own + step) % count for step in steps} - {own})]


def _walks(run: CheckRun, space: Space, others: Sequence[Space], batch: int) -> list[list[Case]]:
    """Gives the calls of each context. They are drawn before any is made, so Hypothesis never shrinks them."""
    if not (run.examples or batch):
        return []
    seed = strategies.derive_seed(run.seed, batch)
    contexts = max(2, run.examples // _STEPS)
    # Engines specialize on their first call, so each context starts on another shape.
    pairs = itertools.zip_longest(strategies.draw_cases(space, contexts, seed), corners.openers(space, seed))
    openers = itertools.cycle(filter(None, itertools.chain(*pairs)))
    walks: list[list[Case]] = []

    class Machine(RuleBasedStateMachine):
        @initialize()
        def first_call(self) -> None:
            self.cases = [next(openers)]
            walks.append(self.cases)

        @rule(case=strategies.cases(space))
        def change_values(self, case: Case) -> None:
            self.cases.append(case.resized(self.sizes))

        @rule(case=strategies.cases(space), pick=st.sampled_from([max, min]))
        def grow_or_shrink(self, case: Case, pick: Callable[[int, int], int]) -> None:
            sizes = {name: pick(size, self.sizes[name]) for name, size in case.sizes}
            self.cases.append(case.resized(space.fit(sizes)))

        @rule(case=strategies.cases(space))
        def change_shape(self, case: Case) -> None:
            self.cases.append(case)

        @rule(back=st.integers(1, _STEPS), seed=strategies.below(4096))
        def go_back(self, back: int, seed: int) -> None:
            self.cases.append(replace(self.cases[-1 - back % len(self.cases)], seed=seed))

        @precondition(lambda self: bool(others))
        @rule(case=st.one_of([strategies.cases(other) for other in others or [space]]), home=strategies.cases(space))
        def visit_another_profile(self, case: Case, home: Case) -> None:
            self.cases += [case, home]

        @property
        def sizes(self) -> Sizes:
            """Gives those of the last call on the check's own profile."""
            return next(dict(case.sizes) for case in reversed(self.cases) if case.profile == space.profile)

    settings = strategies.generation(contexts, stateful_step_count=_STEPS)
    run_state_machine_as_test(hypothesis.seed(seed)(Machine), settings=settings)
    return [*walks, as_cold(walks[-1][:2])] if batch and run.description.has_cache else walks
