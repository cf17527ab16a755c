"""The folder that `trtcheck build` writes: the new plans, all that they are checked with, and a configuration."""

import fnmatch
import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.cases.samples import find_samples
from trtcheck.config import emit
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import CONFIG_NAME, PLAN_SUFFIXES, Target
from trtcheck.core import Closing, ConfigError, absolute, files, nearby, relative
from trtcheck.core.precision import DEFAULT
from trtcheck.graph import model as models
from trtcheck.store import storage
from trtcheck.store.folder import ListedFolder

MARK = "# Written by `trtcheck build`, which replaces it when it builds into this folder again."
# pytest would take these for the new folder's engines, settings or tests.
_LEFT_BEHIND = (
    CONFIG_NAME,
    "conftest.py",
    "test*.py",
    "*_test.py",
    "*.pyc",
    *(f"*{suffix}" for suffix in PLAN_SUFFIXES),
)


def check_destination(old: Path, new: Path, targets: Sequence[Target]) -> None:
    real = Path(os.path.realpath(new))
    named = [Path(text) for target in targets for text in (*target.paths, *target.settings.samples)]
    for path in (old, *filter(Path.is_absolute, named)):
        if Path(os.path.realpath(path)).is_relative_to(real) or real.is_relative_to(old.resolve()):
            raise ConfigError(
                f"{nearby(new)} and {nearby(path)} overlap, and the old engines' files are to stay as they are. "
                "Pass another folder as --out."
            )
    if storage.is_occupied(new) and not (new / ListedFolder.LIST).exists():
        raise ConfigError(f"{new} holds files that `trtcheck build` did not write, or did not list. Pass a new folder.")


def _is_our_config(path: Path) -> bool:
    return path.name == CONFIG_NAME and path.read_bytes().startswith(MARK.encode())


class NewFolder(Closing):
    def __init__(self, old: Path, new: Path, targets: Sequence[Target]) -> None:
        """Nothing of an earlier build stays. Every engine is listed at once, so one that is never built fails a run."""
        self._old = old
        self._new = new
        self._folder = ListedFolder(new, _is_our_config)
        self._listed = {target.name: target for target in targets}
        self._taken = {self._plan_path(target) for target in targets if not target.is_candidate}
        """No copy may take these places, or take them again."""
        self._code_folders: set[Path] = set()
        self._patterns = {Path(text) for target in targets for text in target.settings.samples}
        self._folder.clear()
        self._write_config()
        if targets[0].pinned.is_dir():
            for path in files.walk(targets[0].pinned):
                if path.suffix != ".py":
                    self._copy(path)

    def close(self) -> None:
        self._write_config()

    def carry_over(self, target: Target) -> None:
        self._listed[target.name] = target
        for graph in target.sources:
            self._copy_graph(graph)
        if target.is_candidate:
            self._copy_graph(target.engine)
        home = target.config.parent if target.config else self._old
        scripts = (absolute(home / word) for word in target.settings.build.command)
        named = [*map(Path, target.paths), *scripts, target.engine.parent.parent / "config.pbtxt"]
        paths = [path for path in named if path.is_relative_to(self._old) and os.path.isfile(path)]  # noqa: PTH113
        for folder in {path.parent for path in paths if path.suffix == ".py"} - self._code_folders:
            paths += _files_for_code(folder, self._patterns)
            self._code_folders.add(folder)
        for path in (*paths, *find_samples(target)[0]):
            self._copy(path)

    def build(self, recipe: Recipe) -> None:
        target = recipe.target
        if cache := recipe.calibration_cache:  # The trtexec command is going to look for it there.
            self._write(self._plan_path(target).with_name(cache.name), cache)
        with files.temporary_folder() as scratch:
            typed = making.typed(recipe, scratch, storage.safe_name(target.name))
            if typed.parent == scratch:
                for path in models.model_files(typed):
                    self._write(self._new / path.name, path)
                typed = self._new / typed.name
        target = target.with_settings(profiles=ranges(recipe.profiles))
        # What the user's command makes of a precision that nobody has named is not known.
        if recipe.precision.name != DEFAULT and not (recipe.precision.is_guess and recipe.build.command):
            target = target.with_settings(precision=recipe.precision.name)
        if target.is_candidate:
            self._listed[target.name] = replace(target, engine=typed)
            return
        self._write(self._plan_path(target), _prefix(target) + making.plan(recipe, typed))
        self._copy_graph(typed)  # A trtexec command may have named it.
        self._listed[target.name] = target.with_settings(build_from=None if typed == target.onnx else str(typed))

    def _place(self, path: str | Path) -> Path:
        """Files in the old folder come along. Those outside it stay where they are."""
        path = absolute(path)
        return self._new / path.relative_to(self._old) if path.is_relative_to(self._old) else path

    def _plan_path(self, target: Target) -> Path:
        if target.engine.is_relative_to(self._old) or target.is_candidate:
            return self._place(target.engine)
        return self._new / f"{storage.safe_name(target.name)}{target.engine.suffix}"

    def _write(self, place: Path, content: bytes | Path) -> None:
        self._folder.write({str(place.relative_to(self._new)): content})
        self._taken.add(place)

    def _copy(self, path: Path, content: Path | None = None) -> None:
        if absolute(path).is_relative_to(self._old) and self._place(path) not in self._taken:
            self._write(self._place(path), content or path)

    def _copy_graph(self, graph: Path) -> None:
        """Weights lie beside their ONNX file in the copy, although they may have been beside a link's target."""
        place, *weights = models.model_files(graph)
        self._copy(graph)
        for file in weights:
            self._copy(graph.parent / file.relative_to(place.parent), file)

    def _write_config(self) -> None:
        def moved(text: str | Path) -> str:
            if not Path(text).is_absolute():
                return str(text)  # It is a module, or a library on the system's path.
            return relative(self._place(text), self._new)

        inside = Path(glob.escape(str(self._old)))
        lines = [MARK]
        for name, target in self._listed.items():
            patterns = target.settings.samples
            settings = replace(
                target.settings.with_paths(moved),
                engine=relative(self._plan_path(target), self._new),
                onnx=moved(target.onnx) if target.onnx else None,
                samples=tuple(
                    relative(text, inside) if Path(text).is_relative_to(inside) else text for text in patterns
                ),
            )
            lines += ["", *emit.table(name, settings)]
        self._write(self._new / CONFIG_NAME, emit.encoded(lines))


def _prefix(target: Target) -> bytes:
    """Gives what Ultralytics has put before the old plan, which it needs. The user's command writes its own."""
    if target.settings.build.command or not target.engine.is_file():
        return b""
    with target.engine.open("rb") as file:
        return file.read(files.plan_prefix(target.engine)[0])


def _files_for_code(folder: Path, patterns: Collection[Path]) -> Iterator[Path]:
    """Gives all that code in this folder may import or read. Of a subfolder with samples, only those come along."""
    for path in files.walk(folder):
        top = Path(glob.escape(str(folder / path.relative_to(folder).parts[0])))
        is_data = path.suffix != ".py" and any(pattern.is_relative_to(top) for pattern in patterns)
        if not (is_data or any(fnmatch.fnmatch(path.name.lower(), name) for name in _LEFT_BEHIND)) and path.is_file():
            yield path
