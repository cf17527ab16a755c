"""Many runs, as each profile's figures over time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from trtcheck.core import Report, milliseconds, percent, size
from trtcheck.core.times import DISTURBANCE
from trtcheck.report import steps
from trtcheck.report.overview import MARKS, mark, timing_at_opt

LEAST = {"error": 0.5, "latency": 0.015, "memory": 0.02}
"""For each figure, a step of less than this share is not named."""
SPELT: dict[str, Callable[[float], str]] = {
    "error": percent,
    "latency": lambda value: f"{milliseconds(value)} ms",
    "memory": size,
}
_CAUSES = {"plan": "the plan", "reference": "the reference", "tensorrt": "{} -> {}", "driver": "driver {} -> {}"}
_LEAST_ERROR = 1e-7  # A log scale has no zero.
_ORDER = list(MARKS.values())


@dataclass(frozen=True)
class Run:
    """Holds what one report says of one profile."""

    subject: str
    time: datetime
    gpu: str
    version: str
    mark: str
    headline: str
    figures: dict[str, float]
    facts: dict[str, str]
    """It has what a step may be put down to."""

    def __str__(self) -> str:
        return f"{self.time:%Y-%m-%d %H:%M}"


def runs_in(report: Report) -> Iterator[Run]:
    """Raises ValueError or OverflowError if the report's time is none."""
    time = datetime.fromisoformat(report.started).astimezone(timezone.utc)
    for checks in report.subjects:
        results = list(checks.values())
        worst = min(results, key=lambda result: _ORDER.index(mark(result)))
        facts = {name: value for result in results for name, value in (result.environment | result.digests).items()}
        errors = (max(error, _LEAST_ERROR) for result in results for error in result.coverage.typical_error.values())
        is_partial = report.interrupted or not any(result.is_compared or result.known for result in results)
        timing = timing_at_opt(results)
        figures = {
            "error": max(errors, default=0),
            "latency": timing.median if timing and DISTURBANCE not in facts else 0,
            "memory": max(result.speed.device_memory_bytes or 0 for result in results),
        }
        yield Run(
            worst.subject,
            time,
            facts.get("gpu", "CPU" if "candidate" in facts else ""),
            facts.get("tensorrt", facts.get("candidate", "")),
            "partial" if is_partial and worst.outcome != "failed" else mark(worst),
            worst.headline or "; ".join(worst.known),
            {name: value for name, value in figures.items() if 0 < value < 1e18},
            {name: facts[name] for name in _CAUSES if name in facts},
        )


@dataclass(frozen=True)
class Event:
    run: Run
    figure: str
    text: str

    def __str__(self) -> str:
        return f"{self.run} on {self.run.gpu}: {self.text}"


class Subject:
    """Holds one profile's runs, in the order of their time."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.name = runs[0].subject
        self.lines: dict[tuple[str, str], list[Run]] = defaultdict(list)
        """They go by GPU and version."""
        self.by_gpu: dict[str, list[Run]] = defaultdict(list)
        gpu = "unknown GPU"
        for run in runs:
            # An engine that cannot be loaded tells no GPU, and is taken to be where it was last.
            gpu = run.gpu or gpu
            self.by_gpu[gpu].append(run)
            if run.gpu:
                self.lines[gpu, run.version].append(run)
        events = (event for series in self._series() for figure in LEAST for event in _events(series, figure))
        self.events = sorted(events, key=lambda event: event.run.time)

    def state(self, gpu: str) -> list[Run]:
        """Gives the last runs that have all had one verdict."""
        return stretches(self.by_gpu[gpu])[-1] if gpu in self.by_gpu else []

    def _series(self) -> list[list[Run]]:
        """A version that follows another on a GPU goes on with its series. One that runs beside it has its own."""
        every: list[list[Run]] = []
        for runs in self.lines.values():
            ended = (series for series in every if series[-1].gpu == runs[0].gpu and series[-1].time < runs[0].time)
            if series := next(ended, None):
                series += runs
            else:
                every.append(list(runs))
        return every


def stretches(runs: Iterable[Run]) -> list[list[Run]]:
    return [list(alike) for _, alike in itertools.groupby(runs, lambda run: run.mark)]


def _events(series: Sequence[Run], figure: str) -> Iterator[Event]:
    runs = [run for run in series if figure in run.figures]
    for change in steps.changes([run.figures[figure] for run in runs], LEAST[figure]):
        way = f"from {SPELT[figure](change.old)} to {SPELT[figure](change.new)} ({change.new / change.old - 1:+.1%})"
        first = change.first
        if change.is_creep:
            yield Event(runs[first], figure, f"from here on, {figure} crept {way}")
            continue
        # Noise can move a step by a run, so one that is next to a change of the surroundings is put there.
        near = [place for place in (first, first - 1, first + 1) if 0 < place < len(runs)]
        first = next((place for place in near if _causes(runs[place - 1], runs[place])), first)
        causes = _causes(runs[first - 1], runs[first]) or "nothing that the reports record"
        yield Event(runs[first], figure, f"{figure} stepped {way}. What changed: {causes}")


def _causes(old: Run, new: Run) -> str:
    return ", ".join(
        words.format(old.facts[name], new.facts[name])
        for name, words in _CAUSES.items()
        if name in old.facts and new.facts.get(name, old.facts[name]) != old.facts[name]
    )


class History:
    def __init__(self, runs: Iterable[Run], problems: Sequence[str]) -> None:
        self.problems = problems
        # One report may have been found twice.
        distinct = {(run.subject, run.time, run.gpu, run.version): run for run in runs}
        ordered = [distinct[key] for key in sorted(distinct)]
        self.subjects = [Subject(list(own)) for _, own in itertools.groupby(ordered, lambda run: run.subject)]
        self.gpus = sorted({gpu for subject in self.subjects for gpu in subject.by_gpu})
        self.lines = sorted({line for subject in self.subjects for line in subject.lines})
        self.first = min(run.time for run in ordered)
        self.last = max(run.time for run in ordered)

    def lapse(self, run: Run) -> str:
        """Gives the words that follow a profile's last verdict, if later reports have left it out."""
        return f", last run {run.time.date()}" if (self.last - run.time).days > 1 else ""

    def place(self, run: Run) -> float:
        """Gives its share of the way from the first run to the last."""
        return (run.time - self.first) / (self.last - self.first) if self.last > self.first else 0.5
