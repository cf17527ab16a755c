"""What the cases that passed could have shown, and what they have left unexercised."""

import contextlib
import functools
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.rows import rows_of
from trtcheck.cases.space import Feed
from trtcheck.core import Case, LoadError, OutputFact, RunError, dtypes, identical, sizes_of
from trtcheck.judge.detects import rounded_up, smallest_error
from trtcheck.session.runner import Runner
from trtcheck.session.stages import REFERENCE, announce

_TRIES = 3
_SECONDS = 5.0
_SHOWN = 4


@dataclass(frozen=True)
class Sensitivity:
    detects: dict[str, float]
    """It has each output's least relative error that fails, which is infinite if there is none."""
    never_varied: list[str]
    missed: list[str]
    """It names the profile's opt and max, if no case has passed there."""


def sensitivity(runner: Runner, cases: Sequence[Case], widest: dict[str, float]) -> Sensitivity:
    """Finds what could have failed. The most telling case comes first, and `widest` has their largest tolerances."""
    profile = runner.runtime.profiles[cases[0].profile]
    judge = runner.judge(profile.index)
    space = runner.space(profile.index)
    facts = {name: judge.facts.get(name, OutputFact()) for name, rule in judge.rules.items() if not rule.ignore}
    # A shape's zeros, or an empty cache, are right by design.
    varying = {name for name in facts if not facts[name].is_constant}
    # What draws can show depends on the size of each case, so no one figure holds for a random output.
    names = [name for name in facts if not facts[name].random]
    detects = dict.fromkeys(names, math.inf)
    tries = dict.fromkeys(names, 0)
    first: dict[object, object] = {}
    shapes = []
    unvaried = set(varying)
    for case in dict.fromkeys(rows_of(space, space.lean(case))[0] for case in cases):
        doubtful = [name for name in names if math.isinf(detects[name]) and tries[name] < _TRIES]
        if not unvaried and not varying.intersection(doubtful):
            break
        call = runner.prepare(case)
        shapes.append(tuple(sizes_of(profile.signature, call.inputs).values()))
        reruns = judge.reruns(call.inputs, call.category, seen=call.expected, medians=names)
        expected = reruns.padding.blanked(call.expected)
        for name, value in expected.items():
            if name in doubtful and value.size and (value.any() or not dtypes.is_float(value)):
                tries[name] += 1
                detects[name] = smallest_error(judge, reruns, expected, name)
            if name in unvaried:
                result = value.shape, zlib.crc32(dtypes.raw_bytes(call.expected[name]).data)
                if first.setdefault((name, shapes[-1]), result) != result:
                    unvaried.remove(name)

    # The floor often grows with the size, and a case that passes at first sight has not had its own measured.
    largest = next((case for case in cases if case.label == "max" and not case.sample), None)
    if largest and not judge.variants.is_noisy:
        call = runner.prepare(space.lean(largest))
        scores = judge.compare(call.expected, call.expected, call.inputs, thorough=True).scores
        widest |= {name: max(score.relative.allowed, widest.get(name, 0)) for name, score in scores.items()}
    detects |= {name: 0.0 for name in names if name not in varying and not tries[name]}
    for name in filter(widest.get, names):
        detects[name] = max(detects[name], rounded_up(widest[name], judge.cap))

    def has_passed(which: str) -> bool:
        sizes = {name: getattr(bounds, which) for name, bounds in profile.bounds.items()}
        generated = tuple(space.corner(which).items())
        samples = (sizes_of(profile.signature, runner.inputs(case)) for case in cases if case.sample)
        return any(case.sizes == generated and not case.sample for case in cases) or sizes in samples

    was_repeated = len(set(shapes)) < len(shapes)
    missed = [which for which in ("opt", "max") if not has_passed(which)]
    return Sensitivity(detects, sorted(unvaried) if was_repeated else [], missed)


def unexercised(runner: Runner, passed: Sequence[Case]) -> list[str]:
    """Names the branches that no case has taken and the inputs that change nothing, as far as time allows."""
    reference = runner.reference
    assert reference
    space = runner.space(passed[0].profile)
    announce(REFERENCE)
    lines = []
    with contextlib.suppress(TimeoutError, LoadError, RunError):
        branches = reference.untaken_branches(map(runner.inputs, _in_time(passed, time.monotonic() + _SECONDS)))
        lines += [f"{name} was never taken" for name in branches[:_SHOWN]]
        if branches[_SHOWN:]:
            lines.append(f"{len(branches) - _SHOWN} more branches were never taken")
    if len(space.feeds) < 2:  # An only input that changes nothing shows as an output that never varies.
        return lines

    # An input may matter only beside certain values of another, or only at a large size.
    odd = tuple(odd_sizes(space).items())
    generated = [case for case in passed if not case.sample]
    small = {case.values: case for case in reversed(generated) if case.sizes == odd}
    cases = sorted(small.values(), key=lambda case: len(case.values)) + generated[:3]
    outputs_of = functools.lru_cache(1)(lambda case: reference.run(runner.inputs(case)))
    deadline = time.monotonic() + _SECONDS

    def is_idle(feed: Feed) -> bool:
        """Tells whether it has been changed, alone, and no output has followed."""
        was_changed = False
        for number, case in enumerate(_in_time(cases, deadline)):
            inputs = runner.inputs(case)
            distributions = feed.distributions if not number or len(feed.sizes) < 2 else feed.distributions[:1]
            for distribution in distributions:
                other = runner.inputs(replace(case, values=((feed.name, distribution),), seed=case.seed + 1))
                changed = {feed.name: other[feed.name]}
                if not identical(inputs, changed):
                    was_changed = True
                    if not identical(outputs_of(case), reference.run({**inputs, **changed})):
                        return False
        return was_changed

    for feed in space.feeds.values():
        with contextlib.suppress(TimeoutError, RunError):  # A refusal shows that the input matters.
            if feed.kind != "shape" and is_idle(feed):
                lines.append(f"the input {feed.name!r} never changed an output")
    return lines


def _in_time(cases: Sequence[Case], deadline: float) -> Iterator[Case]:
    for case in cases:
        if time.monotonic() > deadline:
            raise TimeoutError
        yield case
