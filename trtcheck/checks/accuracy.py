"""accuracy: samples, corners, generated cases and every size against the reference, on one context."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.cases.samples import SUFFIXES, find_samples
from trtcheck.checks.run import BaseCheck, CheckRun, Unchecked, no_inputs
from trtcheck.checks.search import Search, require_taken, try_last_failure, try_pinned
from trtcheck.core import Call, Case, Score, nearby, percent, some_of
from trtcheck.core.facts import GUESSED
from trtcheck.failures.failure import Failure
from trtcheck.session.coverage import Sensitivity


class Accuracy(BaseCheck):
    name = "accuracy"
    needs_reference = gates_recording = searches = True

    def run(self, run: CheckRun) -> None:
        setup, target = run.setup, run.target
        run.result.notes += setup.notes
        run.result.not_checked += setup.not_checked
        if others := find_samples(target)[1]:
            run.leave_out(f"{some_of(list(map(nearby, others)), 1)}, since samples end in {', '.join(SUFFIXES)}")
        if target.reference and target.reference.is_file() and target.engine.samefile(target.reference):
            both = f"{nearby(target.engine)} is both the engine and the reference"
            raise Unchecked(both, f"Name the original as `onnx` under {target.where()}.")
        passed = _try_samples_alone(run) if setup.why_unusable and run.settings.samples else _search(run)
        if setup.is_noisy:
            scores = _hold_medians(run, passed)
        else:
            scores = [(name, score.relative) for call in passed for name, score in call.verdict.scores.items()]
        # Each output's largest tolerance comes last, and so stays.
        widest = dict(sorted((name, score.allowed) for name, score in scores))
        run.session.progress("all cases have passed; finding the least error that would not")
        found = run.session.coverage(_most_telling(run, passed), widest)

        # No case has failed. That is a pass only if one could have.
        shown = [entry for entry in run.shown.values() if entry.kind in (None, "value")]
        for name, size in found.detects.items():
            size = max([size, *(entry.error or math.inf for entry in shown if entry.output in (None, name))])
            run.result.coverage.detects[name] = None if math.isinf(size) else size
        if reasons := list(_why_unchecked(run, found)):
            raise Unchecked(*reasons[0], *(f"also     {line}. {advice}" for line, advice in reasons[1:]))
        for which in found.missed:
            run.leave_out(f"the profile's {which}. {_more_cases(run)}")


def _search(run: CheckRun) -> list[Call]:
    setup = run.setup
    if setup.refusals and not setup.why_unusable:
        raise no_inputs(
            f"the profile's {' and '.join(setup.refusals)} cannot run",
            *(f"{which:<8} {_sizes(run, which)}   {reason}" for which, reason in setup.refusals.items()),
            *(f"usable   {dim}" for dim in setup.space.dims.values() if dim.reason),
            "The reference rejects that input. "
            f"Narrow the profile, or give `dims` or `inputs` under {run.target.where()}.",
        )
    try_last_failure(run)
    try_pinned(run)
    passed = Search(run).run(sweeps=True)
    run.result.coverage.unexercised += run.session.unexercised([call.case for call in passed])
    return passed


def _try_samples_alone(run: CheckRun) -> list[Call]:
    try_pinned(run)
    run.session.restart()
    calls = [require_taken(run.call(case)) for case in run.session.samples(run.profile.index)]
    run.require_a_check()
    run.leave_out(f"generated cases, since none is valid. {run.setup.why_unusable[-1]}")
    return [call for call in calls if call.status == "ok"]


def _sizes(run: CheckRun, which: str) -> str:
    return ", ".join(f"{name} {list(getattr(bounds, which))}" for name, bounds in run.profile.bounds.items())


def _hold_medians(run: CheckRun, passed: Sequence[Call]) -> list[tuple[str, Score]]:
    """A quantized engine's cases are noisy. So the one with the median error is held against the floor and the cap.

    Samples have a median of their own. Gives each median's output and score.
    """
    medians = []
    worst: dict[str, Score] = {}
    for category in ("sample", "ordinary"):
        for name in run.signature.outputs:
            calls = [call for call in passed if call.category == category and name in call.verdict.scores]
            if not calls:
                continue
            calls.sort(key=lambda call: call.verdict.scores[name].relative.error)
            case = replace(calls[(len(calls) - 1) // 2].case, median_of=name)
            (call,) = run.replay([case])
            if call.failed:
                remark = f"This is the median of {len(calls)} {'samples' if case.sample else 'ordinary cases'}."
                advice = "If it was calibrated on other values than these, give `samples` or the inputs' `range`."
                raise Failure([call], remarks=[remark], hints=[] if run.settings.samples else [advice])
            if call.verdict.known:
                run.count(call)
            score = call.verdict.scores.get(name, Score(0, 0, 0)).relative
            medians.append((name, score))
            worst[name] = max(worst.get(name, score), score, key=lambda score: score.error)
    run.result.worst = worst
    run.result.coverage.has_medians = True
    return medians


def _most_telling(run: CheckRun, passed: Sequence[Call]) -> list[Case]:
    """A small ordinary case is cheap and typical, and with seed 0 the same in every run. Extreme values come last."""
    odd = tuple(corners.odd_sizes(run.setup.space).items())
    samples = [call.case for call in passed if call.category == "sample"]
    ranked = sorted(
        passed, key=lambda call: (call.case.sizes != odd, call.category == "extreme", bool(call.case.values))
    )
    first = replace(ranked[0].case, seed=0, pool=None)
    return list(dict.fromkeys([first, *samples[:2], *(call.case for call in ranked)]))


def _why_unchecked(run: CheckRun, found: Sensitivity) -> Iterator[tuple[str, str]]:
    """Gives each thing that keeps the engine unchecked, with what gets it checked."""
    target = run.target
    limit = run.settings.max_tolerance
    for name, feed in run.setup.space.feeds.items():
        if feed.reason == GUESSED:
            yield f"{name!r} was only ever 0 or 1", f"Set its `range` under {target.where('inputs', name)}."
    if len(found.missed) == 2:
        yield "the profile's opt and max never ran to a verdict", _more_cases(run)
    for name, size in found.detects.items():
        accept = f"To go without it, set `ignore = true` under {target.where('outputs', name)}."
        rule = run.settings.outputs.get(name)
        is_own = rule and (rule.has_tolerance or rule.compare != "ordered")
        advice = "Tighten its `atol`, `rtol` or metric." if is_own else "Give `samples`, or the inputs' real `range`."
        if name in found.never_varied:
            yield f"the reference gave the same {name!r} for every input", f"Give `samples` that move it. {accept}"
        elif math.isinf(size):
            yield f"{name!r} could have passed with an error of any size", f"{advice} {accept}"
        elif limit is not None and size > limit:
            yield f"{name!r} could have passed with an error of {percent(size)}, over max_tolerance", advice


def _more_cases(run: CheckRun) -> str:
    if run.result.counts.get("over budget"):
        return f"Raise memory_budget_mb under {run.target.where()}."
    return f"Give a sample of that shape. Or: {run.advice}"
