"""What changed between two runs."""

import itertools
from collections.abc import Mapping

from trtcheck.core import Report, Result, milliseconds, percent, size
from trtcheck.core.results import CheckTraits, Speed, by_subject, has_grown, no_longer_shows
from trtcheck.core.times import DISTURBANCE
from trtcheck.report import slowdown
from trtcheck.report.overview import grouped

HEAD = ("engine", "verdict", "error", "latency ms", "device memory", "engine size")
_MEMORY_GROWTH, _MEMORY_SLACK = 1.25, 1 << 20
Results = Mapping[str, Result]
"""These are one profile's results, by check."""


def environment(report: Report) -> dict[str, str]:
    seen = grouped(
        (name, value)
        for result in report.results
        for name, value in {**result.environment, "reference": result.reference}.items()
        if value
    )
    return {name: ", ".join(values) for name, values in seen.items()}


def environment_changes(old: Report, new: Report) -> list[str]:
    before, after = environment(old), environment(new)
    return [
        f"{name}: {_arrow(before.get(name), after.get(name))}"
        for name in before | after
        if after and before.get(name) != after.get(name)
    ]


class Change:
    """It tells how one profile of an engine has changed. A comparison that has cells in `row` gives them."""

    def __init__(self, old: Results, new: Results, threshold: float, registry: Mapping[str, CheckTraits]) -> None:
        self.subject = _any(new or old).subject
        self.regressions: list[str] = []
        self.remarks = [] if old else ["it is new"]
        self.corner = ""
        """This one has slowed most."""
        self.parts: list[slowdown.Part] = []
        cells = ["-"] * 4
        if new:
            self._compare_outcomes(old, new, registry)
            error = self._compare_errors(_typical_errors(old), _typical_errors(new))
            self._compare_quality(old, new)
            was, now = (results.get("timing", Result("", 0, "")) for results in (old, new))
            cells = [error, self._compare_times(was, now, threshold), *self._compare_sizes(was.speed, now.speed)]
        else:
            self.regressions.append("it is not in the new run")
        if self.regressions:
            verdict = "REGRESSION"
        elif any(result.outcome == "failed" for result in new.values()):
            verdict = "FAIL"
        else:
            outcomes = {result.outcome for result in new.values()}
            verdict = "unsure" if self.corner else min(outcomes & {"known", "unchanged"}, default="ok")
        self.row = [self.subject, verdict, *cells]

    def _note(self, text: str, is_regression: bool) -> None:
        (self.regressions if is_regression else self.remarks).append(text)

    def _compare_outcomes(self, old: Results, new: Results, registry: Mapping[str, CheckTraits]) -> None:
        for check in {**old, **new}:
            was, now = (results[check].outcome if check in results else "not run" for results in (old, new))
            fixed = [no_longer_shows(reason) for reason in old[check].known] if check in old else []
            if now == "failed" and new[check].headline not in fixed:
                self._note(f"{check} {'still fails' if was == now else 'fails'}: {new[check].headline}", was != now)
            elif fixed and now in ("passed", "known", "failed"):
                still = map(no_longer_shows, new[check].known)
                self.remarks += [f"{check}: {text}" for text in sorted(set(fixed).difference(still))]
            elif now == "known":
                self._note(f"{check} has a known failure: {new[check].message}", was == "passed")
            elif was == "passed" and now not in ("passed", "unchanged"):
                # A recording run passes checks that a later run can only skip, such as timing on another GPU.
                self._note(f"{check} passed, and now is {now}", check in registry and registry[check].needs_reference)

    def _compare_errors(self, old: dict[str, float], new: dict[str, float]) -> str:
        for name in old:
            if name in new and has_grown(old[name], new[name]):
                self.regressions.append(f"the error of {name!r} grew from {percent(old[name])} to {percent(new[name])}")
        return _arrow(*(errors and percent(max(errors.values())) for errors in (old, new)))

    def _compare_quality(self, old: Results, new: Results) -> None:
        before = {figure.metric: figure for result in old.values() for figure in result.quality}
        for result in new.values():
            for figure in result.quality:
                if was := before.get(figure.metric):
                    has_fallen = figure.has_fallen_from(was)
                    values = f"from {was.value:.5g} to {figure.value:.5g} ({figure.low:.5g} to {figure.high:.5g})"
                    samples = f", over {figure.count} where it was {was.count}" if figure.count != was.count else ""
                    self._note(f"{figure.metric} {'fell' if has_fallen else 'went'} {values}{samples}", has_fallen)

    def _compare_times(self, old: Result, new: Result, threshold: float) -> str:
        # They go by shapes and method, so that a profile that has been widened is still compared where it overlaps.
        every = itertools.product(old.speed.timings, new.speed.timings)
        pairs = [(was, now) for was, now in every if was.call == now.call and was.method == now.method]
        if not pairs:
            if old.speed.timings and new.speed.timings:
                self.remarks.append(
                    "latency was not compared, since no shape was timed by the same method in both runs"
                )
            return "-"
        slower = [(was, now) for was, now in pairs if now.method != "cpu" and now.is_over(was, threshold)]
        is_same_gpu = old.environment.get("gpu") == new.environment.get("gpu")
        outside = new.environment.get(DISTURBANCE) if is_same_gpu else "on another GPU model"
        unsure = new.outcome == "inconclusive" and "the timing check was inconclusive"
        for was, now in slower:
            text = (
                f"{now.corner} ({now.method}) slowed from {milliseconds(was.median)} to {milliseconds(now.median)} ms"
            )
            if doubt := outside or now.doubt(was, threshold) or unsure:
                self.remarks.append(f"{text}, but {doubt}")
            else:
                self.regressions.append(text)
        if slower:
            self.corner = slowdown.worst_corner(slower)
            self.parts = slowdown.parts(old.speed.layers or new.speed.baseline_layers, new.speed.layers, self.corner)
        was, now = min(pairs, key=lambda pair: pair[0].corner != "opt")
        if not was.median:
            return "-"
        return f"{milliseconds(was.median)} -> {milliseconds(now.median)} ({now.median / was.median - 1:+.1%})"

    def _compare_sizes(self, old: Speed, new: Speed) -> tuple[str, str]:
        was, now = old.device_memory_bytes, new.device_memory_bytes
        if was is not None and now and now > max(was * _MEMORY_GROWTH, was + _MEMORY_SLACK):
            self.regressions.append(f"device memory grew from {size(was)} to {size(now)}")
        return _size_arrow(was, now), _size_arrow(old.engine_bytes, new.engine_bytes)


def changes(old: Report, new: Report, threshold: float, registry: Mapping[str, CheckTraits]) -> list[Change]:
    """Gives those with regressions first. A profile is followed by its bounds, so reordering changes nothing."""
    before, after = by_subject(old.results), by_subject(new.results)
    by_bounds = {(key[0], _any(results).bounds): key for key, results in before.items()}
    partners = {}
    for key, results in after.items():
        if partner := by_bounds.pop((key[0], _any(results).bounds), None):
            partners[key] = before.pop(partner)
    # A profile whose bounds have changed is paired by its index.
    pairs = [(partners.get(key) or before.pop(key, {}), results) for key, results in after.items()]
    pairs += [(results, {}) for results in before.values()]
    found = [Change(*pair, threshold, registry) for pair in pairs]
    return sorted(found, key=lambda change: (not change.regressions, change.subject))


def _any(results: Results) -> Result:
    return next(iter(results.values()))


def _typical_errors(results: Results) -> dict[str, float]:
    return next(filter(None, (result.coverage.typical_error for result in results.values())), {})


def _arrow(old: object, new: object) -> str:
    return f"{old or 'none'} -> {new or 'none'}" if old or new else "-"


def _size_arrow(*counts: int | None) -> str:
    return _arrow(*(None if count is None else size(count) for count in counts))
