"""The cheap changes that may make an engine pass, trying them in turn, and saying how to apply one."""

import itertools
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.cases.corners import corners
from trtcheck.cases.space import Sizes, spell
from trtcheck.cli.common import say
from trtcheck.config import emit, trtexec
from trtcheck.config.settings import CONFIG_NAME, Build, ShapeRange, Target, table_name
from trtcheck.core import (
    Call,
    Case,
    Shape,
    TrtcheckError,
    command,
    counted,
    milliseconds,
    nearby,
    show_shape,
    sizes_of,
)
from trtcheck.failures.tries import TRIES_WITH_HISTORY, try_again
from trtcheck.graph import cut, definitions
from trtcheck.graph.flow import PLUMBING
from trtcheck.graph.values import name_of, names_of, outputs_of
from trtcheck.session.measuring import Effort
from trtcheck.session.session import Session

_LEVEL = "--builderOptimizationLevel"
_NEAREST = (2, 8, 32)
_NO_ARITHMETIC = {*PLUMBING, "Constant", "Shape"}


class Change(NamedTuple):
    words: str
    settings: dict[str, Any]
    of_the_build: bool = True
    """Its settings are those of the `build` table."""


class Place:
    """Holds some nodes of the file that the engine was built from, and the tensor that they end in."""

    def __init__(self, recipe: Recipe, tensor: str, nodes: Collection[str] = ()) -> None:
        self._recipe = recipe
        flow = definitions.load(recipe.source.path, recipe.settings.operators)
        graph = cut.Cutter(flow.model)

        def leading_to(tensors: Collection[str]) -> list[str]:
            return [
                name_of(node)
                for node in graph.needed(graph.values.keys() & tensors)[0]
                if node.op_type not in _NO_ARITHMETIC and flow.floats.keys() & {*node.inputs, *node.outputs}
            ]

        self._every = leading_to(graph.outputs)
        self._before = leading_to([tensor])
        self._nodes = [name for name in self._every if name in nodes]
        own = [node for node in flow.model.graph if name_of(node) in self._nodes]
        around = (*(value for node in own for value in node.inputs), *outputs_of(own))
        inner = flow.data.intersection(flow.floats).difference(flow.inputs, flow.outputs)
        self._tensors = names_of(value for value in around if value in inner)

    def in_float32(self, *, widening: bool) -> list[Change]:
        """Gives its own nodes first. With `widening`, ever more of those before it follow, and at last all."""
        source = self._recipe.source
        build = self._recipe.build
        groups = [self._nodes]
        if widening:
            groups += [*(self._nodes + self._before[-count:] for count in _NEAREST), self._every]
        changes = []
        for group in dict.fromkeys(map(frozenset, filter(None, groups))):
            names = [name for name in self._every if name in group]
            settings: dict[str, Any] = {"keep_float32": tuple(dict.fromkeys((*build.keep_float32, *names)))}
            if len(names) == len(self._every) > _NEAREST[-1]:
                settings["keep_float32"] = ("*",)
            if not (source.half or build.convert or source.quantized):
                settings["convert"] = "autocast"
            changes.append(Change(f"{counted(len(names), 'node')} in float32", settings))
        return changes

    def of_the_builder(self, *, specializes: bool) -> Iterator[Change]:
        recipe = self._recipe
        if self._tensors:
            unfuse = tuple(dict.fromkeys((*recipe.build.unfuse, *self._tensors)))
            yield Change(f"no fusion across {counted(len(set(self._tensors)), 'tensor')}", {"unfuse": unfuse})
        if specializes and recipe.settings.kernel_specialization != "none":
            yield Change("kernel specialization off", {"kernel_specialization": "none"}, of_the_build=False)
        words = [word for word in recipe.command.words if not word.startswith(f"{_LEVEL}=")]
        for level in ("5", "1"):
            if level not in recipe.command.values(_LEVEL):
                line = trtexec.Command((*words, f"{_LEVEL}={level}")).line
                yield Change(f"optimization level {level}", {"trtexec": line})


def of_the_profile(recipe: Recipe, session: Session, case: Case) -> Iterator[Change]:
    """Gives the profile split at the failing size of its widest dimension, and then that shape alone in its place."""
    space = session.space(case.profile)
    if not space.varying:
        return
    failing = _shapes_of(session, case)
    opt = space.sizes_in(failing)
    widest = max(space.varying, key=lambda dim: dim.count).name
    middle = {widest: opt[widest]}

    def profile(low: Sizes, high: Sizes) -> dict[str, ShapeRange]:
        return {
            name: ShapeRange(*(spell(feed.sizes, space.resolve(corner)) for corner in (low, high, opt)))
            for name, feed in space.feeds.items()
        }

    def change(words: str, *profiles: dict[str, ShapeRange]) -> Change:
        every = list(recipe.settings.profiles)
        every[case.profile : case.profile + 1] = profiles
        return Change(words, {"profiles": tuple(every)}, of_the_build=False)

    lower = profile(space.corner("min"), space.corner("max", **middle))
    upper = profile(space.corner("min", **middle), space.corner("max"))
    yield change(f"the profile split at {widest} = {opt[widest]}", lower, upper)
    shapes = ", ".join(f"{name} {show_shape(shape)}" for name, shape in failing.items())
    yield change(f"a static profile, which takes only {shapes}", profile(opt, opt))


@dataclass
class Cure:
    whole: Session
    owner: Target
    """This is the engine as its folder's configuration has it."""
    cases_of: Callable[[Session], list[Case]]
    """It gives the bundle's calls."""
    scratch: Path
    untried: int = 0
    """So many changes could not be built or run."""

    def search(self, recipe: Recipe, changes: Sequence[Change]) -> bool:
        """Prints the first change that passes, or else that none does."""
        say("")
        for number, change in enumerate(changes, 1):
            self.whole.progress(f"try {number} of up to {len(changes)}")
            # A new folder each time, since the worker goes by the path to tell whether it has an engine loaded.
            (folder := self.scratch / f"try-{number}").mkdir()
            try:
                session = Session(_changed(recipe, change, folder), self.whole.worker)
                failure, others = _failure(session, self.cases_of(session))
            except TrtcheckError as error:
                failure = f"could not be tried: {' '.join(map(str, error.args))}"
                self.untried += 1
            say(f"try {number}: {change.words}: {failure or 'passes'}")
            if not failure:
                passes = f"the bundle's calls pass, and so do {counted(others, 'other case')}"
                say("", f"With {change.words}, {passes}.")
                self._say_cost(session, change)
                self.say_how_to_apply(recipe, change)
                return True
            shutil.rmtree(folder)
        say("", "None of these makes it pass.")
        return False

    def _say_cost(self, session: Session, change: Change) -> None:
        """Times both at opt, which for a new profile is the failing call."""
        timings = []
        for engine in (session, self.whole):
            case = self.cases_of(engine)[-1]
            setup = engine.setup(case.profile)
            if "profiles" not in change.settings and not setup.why_unusable:
                case = setup.space.case(setup.space.corner("opt"))
            found = engine.measure(case, Effort(methods=("queued",)))
            if isinstance(found, Call):
                return
            timings.append(found.timings[0])
        new, old = (timing.median for timing in timings)
        growth = f" ({new / old - 1:+.0%})" if old else ""
        say(f"A call with {timings[0].call} takes {milliseconds(new)} ms, and took {milliseconds(old)}{growth}.")

    def say_how_to_apply(self, recipe: Recipe, change: Change) -> None:
        owner = self.owner
        header = table_name("engines", owner.table or owner.name)
        is_new = not owner.table
        if change.of_the_build:
            header += ".build"
            is_new = owner.settings.build == Build()
        config = nearby(owner.config or owner.folder / CONFIG_NAME)
        if is_new:
            say(f"Add this to {config}:", "", f"[{header}]")
        else:
            say(f"In {config}, set this under [{header}]:", "")
        say(*(emit.line(value, key) for key, value in change.settings.items()), "")
        if "kernel_specialization" in change.settings:
            say("It needs no new build, but whatever runs the engine has to turn specialization off too.")
            return
        folders = (owner.folder.with_name(f"{owner.folder.name}-{number}") for number in itertools.count(2))
        words: list[str | Path] = ["--out", next(itertools.filterfalse(Path.exists, folders))]
        if recipe.modelopt_python:
            words += ["--modelopt-python", recipe.modelopt_python]
        say(f"Then: {command('trtcheck', 'build', owner.folder, *words)}")


def _changed(old: Recipe, change: Change, folder: Path) -> Target:
    """Builds it as `trtcheck build` would with that setting."""
    settings = {"build": replace(old.build, **change.settings)} if change.of_the_build else change.settings
    target = old.target.with_settings(**settings)
    if "kernel_specialization" in settings:
        return target
    flags = trtexec.command_of(target) if "trtexec" in change.settings else None
    recipe = Recipe(target, flags or old.command, old.old, old.modelopt_python)
    engine = typed = making.typed(recipe, folder, "source")
    if not target.is_candidate:
        (engine := folder / "cure.engine").write_bytes(making.plan(recipe, typed))
    return replace(target.with_settings(build_from=str(typed)), engine=engine)


def _failure(session: Session, cases: Sequence[Case]) -> tuple[str, int]:
    """Says what still fails, if anything, and counts the other cases."""
    last = try_again(session, session.replay, cases, TRIES_WITH_HISTORY if cases[1:] else 1)[-1]
    if last.status != "ok":
        return f"the bundle still fails: {_why(last)}", 0
    count = 0
    for profile in session.description.profiles:
        # A fault that has only moved to the next size may need a first call to show.
        firsts = ([case] for case in _beside(session, cases[-1], profile.index))
        for history in (*firsts, other_cases(session, profile.index)):
            for call in session.replay(history):
                count += 1
                if call.failed:
                    return f"the bundle passes, but {call.description} fails: {_why(call)}", count
    return "", count


def _why(call: Call) -> str:
    return call.verdict.findings[0].summary if call.failed else call.verdict.reason


def _shapes_of(session: Session, case: Case) -> dict[str, Shape]:
    return sizes_of(session.description.signature, session.inputs(case))


def other_cases(session: Session, profile: int) -> list[Case]:
    generated = [] if session.setup(profile).why_unusable else corners(session.space(profile), 0)
    return [*session.samples(profile), *generated]


def _beside(session: Session, case: Case, profile: int) -> list[Case]:
    """Gives the profile's valid sizes on either side of the case's, in each dimension."""
    if session.setup(profile).why_unusable:
        return []
    space = session.space(profile)
    sizes = space.sizes_in(_shapes_of(session, case))
    moved = (sizes | {dim.name: dim.snap(sizes[dim.name], step)} for dim in space.varying for step in (-1, 1))
    return [space.case(other) for other in moved if other != sizes and space.admits(other)]
