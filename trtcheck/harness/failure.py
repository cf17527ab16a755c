"""Ending a check on a failure: its text, its bundle, and its place in the example database."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NoReturn

from trtcheck.core.case import Case
from trtcheck.core.errors import TrtcheckError, indented
from trtcheck.core.text import command, counted
from trtcheck.harness import evidence
from trtcheck.harness.driver import Driver, Step
from trtcheck.harness.job import Failed, Job
from trtcheck.harness.shrink import Failure, investigate
from trtcheck.records import bundle, delivery, examples
from trtcheck.records.golden import StoredCase

_SHOWN_CALLS = 8


def _test(job: Job) -> str:
    return f"{job.result.check} {job.result.subject}"


def try_known_failures(job: Job) -> None:
    """The last failure of this test, and the pinned bundles that end on this profile."""
    known = [calls for calls in examples.recall(job.options.places.examples, _test(job)) if _still_valid(job, calls)]
    if job.result.check == ("accuracy" if job.target.onnx else "sequence"):
        known += evidence.pinned(job)
    for calls in known:
        for _ in range(1 if len(calls) == 1 else 6):
            if (driver := Driver(job)).fails(calls):
                fail(job, driver.steps)


def _still_valid(job: Job, calls: Sequence[Case]) -> bool:
    for case in calls:
        if case.sample or case.profile >= len(job.description.profiles):
            return False
        space = job.space(case.profile)
        offered = {(feed.name, name) for feed in space.feeds.values() for name in feed.distributions}
        if not space.admits(dict(case.sizes)) or not set(case.values) <= offered:
            return False
    return bool(calls)


def fail(job: Job, steps: Sequence[Step]) -> NoReturn:
    """Shrink the history of a driver that failed, and report it."""
    failure = investigate(job, steps)
    job.deliveries.append(delivery.example(_test(job), examples.encode([step.case for step in failure.steps])))
    facts = []
    if failure.right_when_fresh:
        facts.append(f"Call {len(failure.steps)} is right on a fresh context.")
    steps = failure.steps
    if failure.reproduced:
        facts.append(f"Reproduced {counted(failure.reproduced, 'time')} in {failure.attempts}.")
    else:
        facts.append(f"It comes and goes: seen, then not reproduced in {failure.attempts} replays.")
        if len(steps) > _SHOWN_CALLS:  # The whole history could fill a disk, and has not brought it back.
            facts.append(f"These are the first and the last of {len(steps)} calls.")
            steps = (steps[0], *steps[1 - _SHOWN_CALLS :])
    if failure.cut_short:
        facts.append("Shrinking ran out of time.")
    report(job, steps, _circumstance(failure), " ".join(facts))


def _circumstance(failure: Failure) -> str:
    cases = [step.case for step in failure.steps]
    if len(cases) == 1 or not failure.right_when_fresh:
        return ""
    if len({case.profile for case in cases}) > 1:
        return "after a change of profile"
    shapes = {tuple(step.verdict.shapes.items()) if step.case.sample else step.case.sizes for step in failure.steps}
    return "after a change of shape" if len(shapes) > 1 else "after an earlier call"


def report(
    job: Job, steps: Sequence[Step], circumstance: str, remark: str = "", stored: StoredCase | None = None
) -> NoReturn:
    lines = list(describe(steps, circumstance, remark))
    name = bundle.folder_name(job.result.subject, job.result.check)
    try:
        files = evidence.gather(job, steps, indented(*lines), stored)
    except TrtcheckError as error:
        lines.append(f"No bundle could be made: {error.summary}")
    else:
        job.deliveries.append(delivery.bundle(name, files))
        job.result.bundle = f"failures/{name}"
        settings = job.target.settings
        trust = [*itertools.chain(*(("--plugin", plugin) for plugin in settings.plugins))]
        trust += ["--allow-host-code"] if settings.allow_host_code else []
        lines.append(f"replay:  {command('trtcheck', 'replay', job.options.places.failures / name, *trust)}")
    raise Failed(*lines)


def describe(steps: Sequence[Step], circumstance: str = "", remark: str = "") -> Iterator[str]:
    failing = next(number for number, step in enumerate(steps) if step.verdict.findings)
    first, *others = steps[failing].verdict.findings
    yield f"{first.headline} {circumstance}".rstrip()
    several_profiles = len({step.case.profile for step in steps}) > 1
    shown = [number for number in range(len(steps)) if number < 2 or failing - _SHOWN_CALLS + 2 < number <= failing]
    for before, number in zip([-1, *shown], shown, strict=False):
        if number > before + 1:
            yield f"...      {number - before - 1} more calls"
        case, verdict = steps[number].case, steps[number].verdict
        profile = f"profile {case.profile}, " if several_profiles else ""
        outcome = first.summary if number == failing else verdict.status
        yield f"{f'call {number + 1}':<8} {profile}{verdict.call}   {outcome}"
    if first.worst:
        yield f"{'worst' if first.kind != 'unwritten' else 'where':<8} {first.worst}"
    yield from (f"log      {line}" for line in first.log)
    yield from (f"also     {finding.headline}: {finding.summary}" for finding in others)
    yield from (f"{line}" for line in (remark, first.hint if not circumstance else "") if line)
