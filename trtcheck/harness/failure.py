"""Ending a check on a failure: its text, its bundle, and its place in the example database."""

import contextlib
import functools
import textwrap
from collections.abc import Iterator, Sequence
from typing import NoReturn

from trtcheck.cases.values import OTHER_RANGE, extreme_inputs
from trtcheck.core import Call, Case, first_failure
from trtcheck.core.errors import TrtcheckError, indented
from trtcheck.core.text import command, counted, nearby
from trtcheck.execution.hints import hint_for
from trtcheck.harness import bundles, warmth
from trtcheck.harness.engine_worker import ReferenceCrash
from trtcheck.harness.run import VALUES, CheckRun, Failed, Unchecked
from trtcheck.harness.sequence import CallSequence
from trtcheck.harness.shrink import Failure, investigate
from trtcheck.records import bundle, examples, writes
from trtcheck.records.golden import StoredCase
from trtcheck.worker.client import Crash

_SHOWN_CALLS, _WIDTH = 8, 100
_OF_VALUES = ("value", "coarse", "nan", "infinity", "shape", "missing", "assertion")


def _test(run: CheckRun) -> str:
    return f"{run.result.check} {run.result.subject}"


def try_last_failure(run: CheckRun) -> None:
    for cases in examples.recall(run.options.folders.examples, _test(run)):
        if _still_valid(run, cases):
            try_again(run, cases)


def tries_for(cases: Sequence[Case]) -> range:
    """A failure that takes several calls may show on only some fresh contexts."""
    return range(1 if len(cases) == 1 else 6)


def try_again(run: CheckRun, cases: Sequence[Case]) -> None:
    if (sequence := until_it_fails(run, cases, len(tries_for(cases)))).failed:
        fail(run, sequence.calls)


def until_it_fails(run: CheckRun, cases: Sequence[Case], tries: int) -> CallSequence:
    """The last of the tries, each on a fresh context."""
    for _ in range(tries):
        warmth.warm_up(run, cases)
        if (sequence := CallSequence(run)).fails(cases):
            break
    return sequence


def _still_valid(run: CheckRun, cases: Sequence[Case]) -> bool:
    for case in cases:
        if case.sample or case.profile >= len(run.description.profiles):
            return False
        space = run.space(case.profile)
        offered = {(feed.name, name) for feed in space.feeds.values() for name in feed.distributions}
        if not space.admits(dict(case.sizes)) or not set(case.values) <= offered:
            return False
    return bool(cases)


def fail(run: CheckRun, calls: Sequence[Call]) -> NoReturn:
    """Shrink the history of a sequence that failed, and report it."""
    _yield_to_the_first(run, calls)
    try:
        failure = investigate(run, calls)
    except ReferenceCrash as crash:
        report(run, calls, remark=f"It was not shrunk, since {crash.summary}")
    run.writes.append(writes.example(_test(run), examples.encode([call.case for call in failure.calls])))
    calls = failure.calls
    facts = [f"Call {len(calls)} is right on a fresh context."] if failure.right_when_fresh else []
    if failure.reproduced:
        facts.append(f"Reproduced {counted(failure.reproduced, 'time')} in {failure.attempts}.")
        facts.append(warmth.remark(run, calls, functools.partial(run.check.replay, run)))
    else:
        facts.append(f"It comes and goes: seen, then not reproduced in {failure.attempts} replays.")
        if run.description.has_cache and not calls[0].case.cold:
            facts.append("It was seen on a runtime cache that earlier contexts had filled, which no replay has.")
        if len(calls) > _SHOWN_CALLS:  # The whole history could fill a disk, and has not brought it back.
            facts.append(f"These are the first and the last of {len(calls)} calls.")
            calls = (calls[0], *calls[1 - _SHOWN_CALLS :])
    if failure.cut_short:
        facts.append("Shrinking ran out of time.")
    report(run, calls, _circumstance(failure), remark=" ".join(filter(None, facts)), hints=_hints(run, failure))


def _yield_to_the_first(run: CheckRun, calls: Sequence[Call]) -> None:
    """Values that are wrong only when the engine is held against itself have a cause of their own."""
    kind = calls[first_failure(calls)].verdict.findings[0].kind
    if kind not in _OF_VALUES or run.check.plain_calls:
        run.yield_to_the_first(VALUES if kind in _OF_VALUES else kind)


def _how_to_accept(run: CheckRun, call: Call) -> list[str]:
    if not call.is_too_coarse:
        return []
    error = max(call.verdict.scores[finding.tensor].relative.error for finding in call.verdict.findings)
    enough = float(f"{1.5 * error:.1g}")
    return [
        f"Honest {run.result.precision_name.upper()} rounding explains this error. `trtcheck locate` finds the nodes.",
        f"To accept it, set max_tolerance = {enough:g} under {run.target.where()}." if enough < 1 else "",
    ]


def _hints(run: CheckRun, failure: Failure) -> list[str]:
    last, found = failure.calls[-1], []
    if len(failure.calls) > 1 or not failure.reproduced:
        return []
    if last.verdict.findings[0].kind in ("value", "nan", "infinity") and run.check.plain_calls and run.target.reference:
        with contextlib.suppress(Crash, ReferenceCrash):
            found.append(run.ask(hint_for, last.case))
    is_reading = OTHER_RANGE in dict(last.case.values).values()  # It may well be the usual one.
    if last.standing == "extreme" and not failure.cut_short and not is_reading:
        names = extreme_inputs(run.space(last.case.profile), last.case)
        where = run.target.where("inputs", *names[:1] if len(names) == 1 else ())
        are_masks = all(run.space(last.case.profile).feeds[name].kind == "mask" for name in names)
        keys = "`true_is`" if are_masks else "`range` or `distributions`"
        found.append(
            f"It was seen only with extreme values in {', '.join(map(repr, names))}; ordinary ones pass at this shape. "
            f"If they cannot occur, set {keys} under {where}."
        )
    return found


def _circumstance(failure: Failure) -> str:
    cases = [call.case for call in failure.calls]
    if len(cases) == 1 or not failure.right_when_fresh:
        return ""
    if len({case.profile for case in cases}) > 1:
        return "after a change of profile"
    shapes = {tuple(call.shapes.items()) if call.case.sample else call.case.sizes for call in failure.calls}
    return "after a change of shape" if len(shapes) > 1 else "after an earlier call"


def report(
    run: CheckRun,
    calls: Sequence[Call],
    circumstance: str = "",
    *,
    remark: str = "",
    hints: Sequence[str] = (),
    stored: StoredCase | None = None,
) -> NoReturn:
    """End the check with these calls, one of which has failed. `stored` is the golden's case that it failed against."""
    _yield_to_the_first(run, calls)
    failing = calls[first_failure(calls)]
    hints = [*_how_to_accept(run, failing), *hints]
    lines = [*describe(calls, circumstance or run.check.circumstance, remark, run.profile.index), *filter(None, hints)]
    lines += [run.compared_files] if run.target.reference and not stored else []
    name = bundle.folder_name(run.result.subject, run.result.check)
    try:
        files = bundles.files_for(run, run.options.folders.failures / name, calls, indented(*lines), stored)
    except TrtcheckError as error:
        lines.append(f"No bundle could be made: {error.summary}")
    else:
        run.writes.append(writes.bundle(name, files))
        run.result.bundle = f"failures/{name}"
        trust = bundles.replay_flags(run.target, calls, nearby)
        lines.append(f"replay:  {command('trtcheck', 'replay', run.options.folders.failures / name, *trust)}")
        if run.target.onnx and run.target.reference and run.check.plain_calls and not run.target.is_piece:
            lines.append(f"locate:  {command('trtcheck', 'locate', run.options.folders.failures / name, *trust)}")
    warmth.empty_cache(run)  # Or a wrong kernel could fail every later check too.
    raise (Unchecked if failing.verdict.findings[0].kind == "unchecked" else Failed)(*lines)


def _call_lines(title: str, inputs: str, outcome: str) -> list[str]:
    """With many inputs, the error comes first."""
    if len(inputs) <= 2 * _WIDTH:
        return [f"{title:<8} {inputs}   {outcome}"]
    indent, more = " " * 9, " ... the bundle has them all"
    wrapped = textwrap.wrap(
        inputs,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        max_lines=4,
        placeholder=more,
        break_on_hyphens=False,
    )
    return [f"{title:<8} {outcome}", *wrapped]


def describe(
    calls: Sequence[Call], circumstance: str = "", remark: str = "", profile: int | None = None
) -> Iterator[str]:
    """A headline, then the details. `profile` is the one that the title names."""
    failing = first_failure(calls)
    first, *others = calls[failing].verdict.findings
    yield f"{first.headline} {circumstance}".rstrip()
    names_profiles = len({profile, *(call.case.profile for call in calls)} - {None}) > 1
    shown = [number for number in range(len(calls)) if number < 2 or failing - _SHOWN_CALLS + 2 < number <= failing]
    for before, number in zip([-1, *shown], shown, strict=False):
        if number > before + 1:
            yield f"...      {number - before - 1} more calls"
        call = calls[number]
        where = f"profile {call.case.profile}, " if names_profiles else ""
        outcome = call.verdict.findings[0].summary if call.failed else call.status
        yield from _call_lines(f"call {number + 1}", where + call.description, outcome)
    if first.worst:
        yield f"{'worst' if first.kind != 'unwritten' else 'where':<8} {first.worst}"
    yield from (f"log      {line}" for line in first.log)
    yield from (f"also     {finding.headline}: {finding.summary}" for finding in others)
    yield from filter(None, (remark, "" if circumstance else first.hint))
