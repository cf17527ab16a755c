"""What changed between two runs."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from trtcheck.core import Report, Result, Timing, percent
from trtcheck.core.results import CheckTraits, by_subject, has_grown
from trtcheck.core.text import milliseconds, size
from trtcheck.core.times import DISTURBANCE
from trtcheck.report import slowdown

HEAD = ("engine", "verdict", "error", "latency ms", "device memory", "engine size")
_MEMORY_GROWTH, _MEMORY_SLACK = 1.25, 1 << 20
Results = Mapping[str, Result]


@dataclass(frozen=True)
class Change:
    subject: str
    cells: tuple[str, str, str, str]
    regressions: tuple[str, ...]
    remarks: tuple[str, ...] = ()
    otherwise: str = "ok"
    """The verdict where nothing has regressed: "FAIL" if a check failed before too, "unsure" of a slowdown."""
    corner: str = ""
    """That has slowed most."""
    parts: tuple[slowdown.Part, ...] = ()

    @property
    def row(self) -> list[str]:
        return [self.subject, "REGRESSION" if self.regressions else self.otherwise, *self.cells]


def environment(report: Report) -> dict[str, str]:
    seen: dict[str, dict[str, None]] = {}
    for result in report.results:
        for name, value in {**result.environment, "reference": result.reference}.items():
            if value:
                seen.setdefault(name, {})[value] = None
    return {name: ", ".join(values) for name, values in seen.items()}


def environment_changes(old: Report, new: Report) -> list[str]:
    before, after = environment(old), environment(new)
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]


def changes(old: Report, new: Report, threshold: float, registry: Mapping[str, CheckTraits]) -> list[Change]:
    """Regressions first. A profile is followed by its bounds, so reordering changes nothing."""
    essential = {name for name, check in registry.items() if check.needs_reference}
    before, after = by_subject(old.results), by_subject(new.results)
    by_bounds = {(key[0], _any(results).bounds): key for key, results in before.items()}
    partners = {key: by_bounds.pop((key[0], _any(results).bounds), None) for key, results in after.items()}
    unpaired = set(before) - set(partners.values())
    found = []
    for key, results in after.items():
        partner = partners[key] or (key if key in unpaired else None)
        unpaired -= {partner}
        found.append(_change(before[partner] if partner else {}, results, threshold, essential))
    found += [
        Change(_any(before[key]).subject, ("-", "-", "-", "-"), ("it is not in the new run",)) for key in unpaired
    ]
    return sorted(found, key=lambda change: (not change.regressions, change.subject))


def _any(results: Results) -> Result:
    return next(iter(results.values()))


def _first(results: Results, measured: Callable[[Result], object]) -> Result:
    """The result that has measured something, or else a blank one."""
    return next(filter(measured, results.values()), Result("", 0, ""))


def _arrow(old: object, new: object) -> str:
    return f"{old or 'none'} -> {new or 'none'}" if old or new else "-"


def _latency(old: Timing, new: Timing) -> str:
    return f"{milliseconds(old.median)} -> {milliseconds(new.median)} ({new.median / old.median - 1:+.1%})"


def _change(old: Results, new: Results, threshold: float, essential: set[str]) -> Change:
    """It is a regression if an `essential` check no longer runs."""
    regressions: list[str] = []
    remarks = [] if old else ["it is new"]
    for check in {**old, **new}:
        was, now = (results[check].outcome if check in results else "not run" for results in (old, new))
        if now == "failed":
            (remarks if was == "failed" else regressions).append(
                f"{check} {'still ' if was == 'failed' else ''}fails: {new[check].headline}"
            )
        elif was == "passed" and now != "passed":
            # A recording run passes checks that a later run can only skip, such as timing on another GPU.
            (regressions if check in essential else remarks).append(f"{check} passed, and now is {now}")
    errors = [
        _first(results, lambda result: result.coverage.typical_error).coverage.typical_error for results in (old, new)
    ]
    for name in errors[0].keys() & errors[1].keys():
        if has_grown(errors[0][name], errors[1][name]):
            regressions.append(
                f"the error of {name!r} grew from {percent(errors[0][name])} to {percent(errors[1][name])}"
            )
    for text, has_fallen in _quality(old, new):
        (regressions if has_fallen else remarks).append(text)
    first, second = (_first(results, lambda result: result.speed.engine_bytes) for results in (old, new))
    # By shapes and method, so that a profile that has been widened is still compared where it overlaps.
    every = itertools.product(first.speed.timings, second.speed.timings)
    pairs = [(before, after) for before, after in every if (before.call, before.method) == (after.call, after.method)]
    slowdowns = list(_slowdowns(first, second, pairs, threshold))
    regressions += [text for text, doubt in slowdowns if not doubt]
    remarks += [f"{text}, but {doubt}" for text, doubt in slowdowns if doubt]
    if first.speed.timings and second.speed.timings and not pairs:
        remarks.append("latency was not compared, since no shape was timed by the same method in both runs")
    memory = first.speed.device_memory_bytes, second.speed.device_memory_bytes
    if memory[0] is not None and memory[1] and memory[1] > max(memory[0] * _MEMORY_GROWTH, memory[0] + _MEMORY_SLACK):
        regressions.append(f"device memory grew from {size(memory[0])} to {size(memory[1])}")
    shown = next((pair for pair in pairs if pair[0].corner == "opt"), pairs[0] if pairs else None)
    cells = (
        _arrow(*(percent(max(error.values())) if error else None for error in errors)),
        _latency(*shown) if shown and shown[0].median else "-",
        _arrow(*(None if count is None else size(count) for count in memory)),
        _arrow(*(result.speed.engine_bytes and size(result.speed.engine_bytes) for result in (first, second))),
    )
    is_failing = any(result.outcome == "failed" for result in new.values())
    otherwise = "FAIL" if is_failing else "unsure" if slowdowns else "ok"
    slower = [(before, after) for before, after in pairs if after.is_over(before, threshold)]
    corner = slowdown.worst_corner(slower) if slowdowns else ""
    parts = slowdown.parts(first.speed.layers or second.speed.baseline_layers, second.speed.layers, corner)
    return Change(_any(new).subject, cells, tuple(regressions), tuple(remarks), otherwise, corner, tuple(parts))


def _quality(old: Results, new: Results) -> Iterator[tuple[str, bool]]:
    before = {figure.metric: figure for result in old.values() for figure in result.quality}
    for figure in (figure for result in new.values() for figure in result.quality if figure.metric in before):
        was = before[figure.metric]
        has_fallen = figure.has_fallen_from(was)
        times = f"from {was.value:.5g} to {figure.value:.5g} ({figure.low:.5g} to {figure.high:.5g})"
        samples = f", over {figure.count} where it was {was.count}" if figure.count != was.count else ""
        yield f"{figure.metric} {'fell' if has_fallen else 'went'} {times}{samples}", has_fallen


def _slowdowns(
    first: Result, second: Result, pairs: list[tuple[Timing, Timing]], threshold: float
) -> Iterator[tuple[str, str | None]]:
    """Each with the reason, if there is one, that it cannot be put down to the engine."""
    is_same_gpu = first.environment.get("gpu") == second.environment.get("gpu")
    outside = second.environment.get(DISTURBANCE) if is_same_gpu else "on another GPU model"
    unsure = "the timing check was inconclusive" if second.outcome == "inconclusive" else None
    for before, after in pairs:
        if after.method != "cpu" and after.is_over(before, threshold):
            times = f"from {milliseconds(before.median)} to {milliseconds(after.median)} ms"
            yield f"{after.corner} ({after.method}) slowed {times}", outside or after.doubt(before, threshold) or unsure
