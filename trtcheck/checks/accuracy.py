"""accuracy: corners, samples and generated cases against the reference, on one context."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trtcheck.cases import corners
from trtcheck.cases.samples import find_samples
from trtcheck.cases.strategies import derive_seed, draw_cases
from trtcheck.core.case import Case
from trtcheck.core.errors import ConfigError, InputError
from trtcheck.core.specs import sizes_of, tightest
from trtcheck.core.verdict import Finding, Verdict
from trtcheck.execution.station import Station
from trtcheck.harness.driver import Driver, Step
from trtcheck.harness.failure import fail, report, try_known_failures
from trtcheck.harness.job import Failed, Job

_BISECTIONS = 16
_LONGEST_HISTORY = 2000


def run(job: Job) -> None:
    job.need_reference()
    setup, result = job.setup(), job.result
    result.notes += setup.notes
    result.not_checked += setup.not_checked
    if setup.usable < 1:
        rules = "; ".join(str(dim) for dim in setup.space.dims.values() if dim.reason)
        share = f"{1 - setup.usable:.1%}".replace("100.0%", "over 99.9%" if setup.usable else "all")
        result.not_checked.append(
            f"{share} of the profile's shapes, which the reference rejects{': ' if rules else ''}{rules}"
        )
    if setup.refusals:
        raise Failed(
            f"the profile's {' and '.join(setup.refusals)} cannot run",
            *(f"{which:<8} {_sizes(job, which)}   {reason}" for which, reason in setup.refusals.items()),
            *(f"usable   {dim}" for dim in setup.space.dims.values() if dim.reason),
            f"The reference rejects that input. Narrow the profile, or state valid inputs under {job.target.where()}.",
        )
    try_known_failures(job)
    search = _Search(job)
    search.run()
    for name, sizes in search.reached.items():
        small = [
            f"{word} {'reached' if size in sizes else 'not reached'}" for size, word in ((0, "empty"), (1, "single"))
        ]
        result.notes.append(f"{name!r} had {len(sizes)} lengths from {min(sizes)} to {max(sizes)}: {', '.join(small)}.")
    first = next((step for step in search.driver.steps if step.verdict.unchecked), None)
    if first and not job.checked_enough:
        verdict = dataclasses.replace(first.verdict, findings=[Finding("unchecked", "", first.verdict.reason)])
        report(job, [Step(first.case, verdict)], "", job.advice)
    job.require_a_check()


def _sizes(job: Job, which: str) -> str:
    return ", ".join(f"{name} {list(getattr(bounds, which))}" for name, bounds in job.profile.bounds.items())


def sample_cases(station: Station, profile: int) -> list[Case]:
    """The user's samples that fit the profile. One that fits no profile is an error."""
    cases, runtime = [], station.runtime
    for path in find_samples(station.target.settings.samples, station.target.where("samples")):
        stored = station.samples(str(path))
        for index, inputs in enumerate(stored):
            sizes = sizes_of(runtime.signature, inputs)
            try:
                tightest(runtime.profiles, sizes)
            except InputError as error:
                raise ConfigError(f"{path}: {error}") from None
            if not runtime.profiles[profile].refusal(sizes):
                label = path.name if len(stored) == 1 else f"{path.name}, case {index + 1}"
                cases.append(Case(profile, sample=str(path), sample_index=index, label=label))
    return cases


class _Search:
    def __init__(self, job: Job) -> None:
        self._job, self._space, self.driver = job, job.space(), Driver(job)
        self._growing = job.setup().data_dependent
        self.reached: dict[str, set[int]] = {}

    def run(self) -> None:
        job = self._job
        # The bounds get the same values in every run, so that two runs' errors can be compared.
        first = corners.bounds(self._space, 0)
        with ThreadPoolExecutor(1) as helper:  # Hypothesis draws while the worker creates its context.
            drawing = helper.submit(draw_cases, self._space, job.examples + 2, derive_seed(job.seed, 0))
            verdicts = list(map(self._try, first))
        for verdict in verdicts:
            for name, score in verdict.scores.items():
                job.result.typical_error[name] = max(job.result.typical_error.get(name, 0.0), score.error)
        rest = corners.corners(self._space, job.seed)[len(first) :]
        samples = job.call(sample_cases, job.result.profile) if job.target.settings.samples else []
        for done, (case, upcoming) in enumerate(itertools.pairwise([*rest, *samples, None])):
            assert case
            if job.is_overdue:
                job.result.not_checked.append(
                    f"{len(rest) + len(samples) - done} corners and samples, and all generated cases: "
                    "the time budget is spent"
                )
                return
            verdict = self._try(case, upcoming)
            if case.sample and verdict.status == "rejected":
                raise ConfigError(
                    f"{Path(case.sample)}: the reference rejects this sample: {verdict.reason} Correct or remove it."
                )
        self._steer()
        generated = 0
        for case, upcoming in itertools.pairwise(itertools.chain(self._generated(drawing.result()), [None])):
            assert case
            if job.is_overdue or (generated == job.examples and not job.is_open_ended):
                break
            generated += self._try(case, upcoming).status not in ("rejected", "over budget")
        if job.deadline is not None:
            job.result.notes.append(f"In its share of the time budget: every corner and {generated} generated cases.")

    def _generated(self, first: list[Case]) -> Iterator[Case]:
        """More than were asked for, so that a rejected case can be drawn again."""
        job = self._job
        yield from first
        for batch in itertools.count(1) if job.is_open_ended else range(1, 3):
            yield from draw_cases(self._space, max(job.examples, 10), derive_seed(job.seed, batch))

    def _try(self, case: Case, upcoming: Case | None = None) -> Verdict:
        if len(self.driver.steps) >= _LONGEST_HISTORY:  # Any longer, and a failure could not be replayed in time.
            self.driver = Driver(self._job)
        verdict = self.driver.run(case, upcoming)
        if self.driver.failed:
            fail(self._job, self.driver.steps)
        for name in self._growing if verdict.status == "ok" else ():
            if name in verdict.shapes:
                self.reached.setdefault(name, set()).add(self._length(name, verdict))
        return verdict

    def _length(self, name: str, verdict: Verdict) -> int:
        """The size of the output along the axes that the data decides."""
        spec, shape = self._job.description.signature.outputs[name], verdict.shapes[name]
        known = {size for feed in self._space.feeds.values() for size in feed.sizes}
        open_axes = [axis for axis, size in enumerate(spec.shape or [-1] * len(shape)) if size < 0]
        unnamed = [axis for axis in open_axes if spec.dim_name(axis) not in known] or open_axes
        return 0 if 0 in shape else math.prod(shape[axis] for axis in unnamed[-1:])

    def _steer(self) -> None:
        """Shift the float inputs until each data-dependent output has been empty, single and at its largest."""
        for name in self._growing:

            def length(case: Case, offset: float, name: str = name) -> int | None:
                verdict = self._try(dataclasses.replace(case, offset=offset))
                return self._length(name, verdict) if name in verdict.shapes else None

            for which in ("max", "opt"):
                case = self._space.case(self._space.corner(which), self._job.seed)
                ends = {offset: length(case, offset) for offset in (0.0, -8.0, 8.0)}
            empty = next((offset for offset, size in ends.items() if size == 0), None)
            full = next((offset for offset, size in ends.items() if size), None)
            for _ in range(_BISECTIONS):
                if empty is None or full is None or 1 in self.reached.get(name, ()):
                    break
                middle = (empty + full) / 2
                empty, full = (empty, middle) if length(case, middle) else (middle, full)
