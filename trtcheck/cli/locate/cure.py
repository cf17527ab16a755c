"""Trying changes until one makes the engine pass, and saying how to apply it."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.building.wanted import CONVERTED
from trtcheck.cases import corners
from trtcheck.cli.common import say
from trtcheck.cli.locate.changes import Change
from trtcheck.config import emit, trtexec
from trtcheck.config.settings import CONFIG_NAME, Build, Target, table_name
from trtcheck.core import Call, Case, TrtcheckError, counted, nearby, one_line, sizes_of
from trtcheck.core.text import command, milliseconds
from trtcheck.failures.tries import TRIES_WITH_HISTORY, try_again
from trtcheck.session.measuring import Effort, Measurement
from trtcheck.session.session import Session


def other_cases(session: Session, profile: int) -> list[Case]:
    generated = [] if session.setup(profile).why_unusable else corners.corners(session.space(profile), 0)
    return [*session.samples(profile), *generated]


class Cure:
    def __init__(
        self, whole: Session, recipe: Recipe, owner: Target, cases_of: Callable[[Session], list[Case]], scratch: Path
    ) -> None:
        """`owner` is the engine as its folder's configuration has it. `cases_of` gives the bundle's calls."""
        self._whole = whole
        self._recipe = recipe
        self._owner = owner
        self._cases_of = cases_of
        self._scratch = scratch
        self.untried: list[Change] = []
        """These could not be built or run."""

    def search(self, changes: Sequence[Change]) -> bool:
        """Prints the first change that passes, or else that none does."""
        say("")
        for number, change in enumerate(changes, 1):
            self._whole.progress(f"try {number} of up to {len(changes)}")
            # A new folder each time, since the worker goes by the path to tell whether it has an engine loaded.
            (folder := self._scratch / f"try-{number}").mkdir()
            try:
                session = self._changed(change, folder)
                failure, others = self._failure(session)
            except TrtcheckError as error:
                failure = f"could not be tried: {error}"
                self.untried.append(change)
            say(f"try {number}: {one_line(change.words)}: {failure or 'passes'}")
            if not failure:
                passes = f"the bundle's calls pass, and so do {counted(others, 'other case')}"
                say("", one_line(f"With {change.words}, {passes}."), *self._cost(session, change))
                say(*self.how_to_apply(change))
                return True
            shutil.rmtree(folder)
        say("", "None of these makes it pass.")
        return False

    def _changed(self, change: Change, folder: Path) -> Session:
        """Builds it as `trtcheck build` would with that setting."""
        old = self._recipe
        target = replace(old.target, settings=change.applied_to(old.target.settings))
        if "kernel_specialization" in change.settings:
            return Session(target, self._whole.worker)
        flags = trtexec.command_of(target) if "trtexec" in change.settings else None
        recipe = Recipe(target, flags or old.command, old.old, old.modelopt_python)
        engine = typed = making.typed(recipe, folder / f"source{CONVERTED}")
        if not target.is_candidate:
            (engine := folder / "cure.engine").write_bytes(making.plan(recipe, typed))
        return Session(replace(target.with_settings(build_from=str(typed)), engine=engine), self._whole.worker)

    def _failure(self, session: Session) -> tuple[str, int]:
        """Says what still fails, if anything, and counts the other cases."""
        cases = self._cases_of(session)
        calls = try_again(session, session.replay, cases, TRIES_WITH_HISTORY if cases[1:] else 1)
        if calls[-1].status != "ok":
            return one_line(f"the bundle still fails: {_why(calls[-1])}"), 0
        count = 0
        for profile in session.description.profiles:
            others = other_cases(session, profile.index)
            # A fault that has only moved to the next size may need a first call to show.
            for calls in map(
                session.replay, [*([case] for case in _beside(session, cases[-1], profile.index)), others]
            ):
                count += len(calls)
                if calls and calls[-1].failed:
                    return one_line(f"the bundle passes, but {calls[-1].description} fails: {_why(calls[-1])}"), count
        return "", count

    def _cost(self, session: Session, change: Change) -> list[str]:
        """Times both at opt, which for a new profile is the failing call."""
        timings = []
        for engine in (session, self._whole):
            case = self._cases_of(engine)[-1]
            if "profiles" not in change.settings and not engine.setup(case.profile).why_unusable:
                space = engine.space(case.profile)
                case = space.case(space.corner("opt"))
            found = engine.measure(case, Effort(methods=("queued",)))
            if not isinstance(found, Measurement):
                return []
            timings.append(found.timings[0])
        new, old = (timing.median for timing in timings)
        growth = f" ({new / old - 1:+.0%})" if old else ""
        return [f"A call with {timings[0].call} takes {milliseconds(new)} ms, and took {milliseconds(old)}{growth}."]

    def how_to_apply(self, change: Change) -> Iterator[str]:
        owner = self._owner
        keys = ("engines", owner.table or owner.name, *["build"] * change.of_the_build)
        header = f"[{table_name(*keys)}]"
        lines = [emit.line(value, key) for key, value in change.settings.items()]
        config = nearby(owner.config or owner.folder / CONFIG_NAME)
        is_new = owner.settings.build == Build() if change.of_the_build else not owner.table
        if is_new:
            yield from (f"Add this to {config}:", "", header, *lines, "")
        else:
            yield from (f"In {config}, set this under {header}:", "", *lines, "")
        if "kernel_specialization" in change.settings:
            yield "It needs no new build, but whatever runs the engine has to turn specialization off too."
            return
        folders = (owner.folder.with_name(f"{owner.folder.name}-{number}") for number in itertools.count(2))
        words: list[str | Path] = ["--out", next(folder for folder in folders if not folder.exists())]
        if self._recipe.modelopt_python:
            words += ["--modelopt-python", self._recipe.modelopt_python]
        yield f"Then: {command('trtcheck', 'build', owner.folder, *words)}"


def _why(call: Call) -> str:
    return call.verdict.findings[0].summary if call.failed else call.verdict.reason


def _beside(session: Session, case: Case, profile: int) -> list[Case]:
    """Gives the profile's valid sizes on either side of the case's, in each dimension."""
    if session.setup(profile).why_unusable:
        return []
    space = session.space(profile)
    sizes = space.sizes_in(sizes_of(session.description.signature, session.inputs(case)))
    moved = (sizes | {dim.name: dim.snap(sizes[dim.name], step)} for dim in space.varying for step in (-1, 1))
    return list(dict.fromkeys(space.case(other) for other in moved if other != sizes and space.admits(other)))
