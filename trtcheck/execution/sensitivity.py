"""What the cases that passed could have shown of each output."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from trtcheck.core import Case, OutputFact, dtypes, sizes_of
from trtcheck.execution.runner import Runner
from trtcheck.judge.detects import rounded_up, smallest_error

_TRIES = 3


@dataclass(frozen=True)
class Sensitivity:
    detects: dict[str, float]
    """By output, the least relative error that fails. Infinite if there is none."""
    never_varied: list[str]
    missed: list[str]
    """Those of the profile's opt and max at which no case has passed."""


def measure(runner: Runner, cases: Sequence[Case], widest: dict[str, float]) -> Sensitivity:
    """`cases` have passed, and the most telling comes first. `widest` has the largest tolerance that they got."""
    profile, judge = runner.runtime.profiles[cases[0].profile], runner.engine.judge(cases[0].profile)
    space = runner.engine.valid_inputs(profile.index).space
    names = [name for name, rule in judge.rules.items() if not rule.ignore]
    # A shape's zeros, or an empty cache, are right by design.
    varying = {name for name in names if not judge.facts.get(name, OutputFact()).is_constant}
    # What draws can show depends on the size of each case, so no one figure holds for a random output.
    names = [name for name in names if not judge.facts.get(name, OutputFact()).random]
    detects, tries = dict.fromkeys(names, math.inf), dict.fromkeys(names, 0)
    seen: dict[object, set[object]] = {}
    shapes = []
    unvaried = set(varying)
    for case in cases:
        doubtful = [name for name in names if math.isinf(detects[name]) and tries[name] < _TRIES]
        if not unvaried and not varying.intersection(doubtful):
            break
        call = runner.prepare(case)
        shapes.append(tuple(sizes_of(profile.signature, call.inputs).values()))
        reruns = judge.reruns(call.inputs, call.standing, seen=call.expected, medians=names)
        expected = reruns.padding.blanked(call.expected)
        for name, value in expected.items():
            if name in doubtful and value.size and (value.any() or not dtypes.is_float(value)):
                tries[name] += 1
                reruns.make_probes()
                detects[name] = smallest_error(judge, reruns, expected, name)
            if name in unvaried:
                results = seen.setdefault((name, shapes[-1]), set())
                results.add((value.shape, zlib.crc32(dtypes.raw_bytes(call.expected[name]).data)))
                if len(results) > 1:
                    unvaried.remove(name)
    detects |= {name: 0.0 for name in names if name not in varying and not tries[name]}

    # The floor often grows with the size, and a case that passes at first sight has not had its own measured.
    largest = next((case for case in cases if case.label == "max" and not case.sample), None)
    if largest and not judge.variants.is_noisy:
        call = runner.prepare(largest)
        scores = judge.compare(call.expected, call.expected, call.inputs, thorough=True).scores
        widest |= {name: max(score.relative.allowed, widest.get(name, 0)) for name, score in scores.items()}
    detects |= {
        name: max(detects[name], rounded_up(size, judge.cap)) for name, size in widest.items() if size and name in names
    }

    def has_passed(which: str) -> bool:
        sizes = {name: getattr(bounds, which) for name, bounds in profile.bounds.items()}
        generated = tuple(space.corner(which).items())
        samples = (sizes_of(profile.signature, runner.inputs(case)) for case in cases if case.sample)
        return any(case.sizes == generated and not case.sample for case in cases) or sizes in samples

    was_repeated = len(set(shapes)) < len(shapes)
    missed = [which for which in ("opt", "max") if not has_passed(which)]
    return Sensitivity(detects, sorted(unvaried) if was_repeated else [], missed)
