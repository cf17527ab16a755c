"""The folder that `trtcheck build` writes: the new plans, all that they are checked with, and a configuration."""

import dataclasses
import glob
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from trtcheck.cases.samples import find_samples
from trtcheck.commands.build.making import Maker
from trtcheck.commands.build.source import CONVERTED
from trtcheck.config import emit
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import CONFIG_NAME, Precision, Settings, Target, file_of
from trtcheck.core import files
from trtcheck.core.errors import ConfigError
from trtcheck.core.precision import DEFAULT
from trtcheck.graph import model as models
from trtcheck.records import storage

MARK = "# Written by `trtcheck build`, which replaces it when it builds into this folder again."


def check_destination(old: Path, new: Path) -> None:
    if new.resolve().is_relative_to(old.resolve()) or old.resolve().is_relative_to(new.resolve()):
        raise ConfigError(
            f"{new} and {old} overlap, and the old engines are to stay as they are. Pass a folder beside it."
        )
    config = new / CONFIG_NAME
    is_ours = config.is_file() and config.read_text(encoding="utf-8", errors="replace").startswith(MARK)
    if not is_ours and storage.is_occupied(new):
        raise ConfigError(f"{new} holds files that `trtcheck build` did not write. Pass a new folder.")


class NewFolder:
    def __init__(self, old: Path, new: Path, targets: Sequence[Target]) -> None:
        """Every engine is listed from the start, so that one that is never built fails the next run."""
        self._old, self._new = old, new
        self._tables = {target.name: self._moved(target, target.settings) for target in targets}
        self._copied: set[Path] = set()
        self._write_config()
        if targets[0].pinned.is_dir():
            shutil.copytree(targets[0].pinned, new / targets[0].pinned.name, dirs_exist_ok=True)

    def remove_plan(self, target: Target) -> None:
        """That of an earlier build must not pass for this one's."""
        if not target.is_candidate:
            self._plan_path(target).unlink(missing_ok=True)

    def carry_over(self, target: Target) -> None:
        self._list(target, target.settings)
        self._copy_companions(target)

    def build(self, maker: Maker) -> None:
        target, recipe = maker.target, maker.recipe
        converted = self._new / f"{storage.safe_name(target.name)}{CONVERTED}"
        if cache := recipe.calibration_cache:  # Under the name that the trtexec command looks for.
            storage.write_file(self._new / cache.name, cache.read_bytes())
        typed = maker.typed(converted)
        # What the user's command makes of a precision that nobody has named is not known.
        is_unknown = recipe.precision.name == DEFAULT or (recipe.precision.is_guess and target.settings.build.command)
        settings = dataclasses.replace(
            target.settings,
            profiles=ranges([profile.bounds for profile in recipe.profiles]),
            precision=target.settings.precision if is_unknown else cast(Precision, recipe.precision.name),
        )
        if target.is_candidate:
            self._list(dataclasses.replace(target, engine=typed), settings)
            return
        storage.write_file(self._plan_path(target), self._with_prefix(target, maker.plan(typed)))
        target = dataclasses.replace(target, settings=settings)
        if typed not in (converted, target.onnx):  # A trtexec command may have named it.
            self._copy_companions(dataclasses.replace(target, graph=typed, reference=None))
        self._list(target, dataclasses.replace(settings, build_from=None if typed == target.onnx else str(typed)))

    def _with_prefix(self, target: Target, plan: bytes) -> bytes:
        """Ultralytics needs what it has put before the old plan. The user's command writes its own."""
        if target.settings.build.command or not target.engine.is_file():
            return plan
        with target.engine.open("rb") as file:
            return file.read(files.plan_prefix(target.engine)[0]) + plan

    def _list(self, target: Target, settings: Settings) -> None:
        self._tables[target.name] = self._moved(target, settings)
        self._write_config()

    def _place(self, path: Path) -> Path:
        """Files in the old folder come along. Those outside it stay where they are."""
        return self._new / path.relative_to(self._old) if path.is_relative_to(self._old) else path

    def _plan_path(self, target: Target) -> Path:
        if target.engine.is_relative_to(self._old) or target.is_candidate:
            return self._place(target.engine)
        return self._new / f"{storage.safe_name(target.name)}{target.engine.suffix}"

    def _copy_companions(self, target: Target) -> None:
        settings = target.settings
        graphs = [
            target.onnx,
            settings.build_from and Path(settings.build_from),
            target.is_candidate and target.engine,
        ]
        paths = [graph for graph in graphs if isinstance(graph, Path)]
        # Weights lie beside their ONNX file in the copy, although they may have been beside a link's target.
        sources = {
            graph.parent / file.relative_to(place.parent): file
            for graph in paths
            for place, *data in [models.model_files(graph)]
            for file in data
        }
        paths += [*sources, *find_samples(target)[0]]
        home = target.config.parent if target.config else self._old
        named = (*settings.plugins, *map(file_of, settings.companions))
        scripts = [home / word for word in settings.build.command if os.path.isfile(home / word)]  # noqa: PTH113
        code = [*map(Path, named), *scripts]
        paths += [
            path
            for path in (*code, target.engine.parent.parent / "config.pbtxt")
            if path.is_absolute() and path.is_file()
        ]
        for path in set(paths) - self._copied:
            if (copy := self._place(path)) != path:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy(sources.get(path, path), copy)
            self._copied.add(path)

    def _moved(self, target: Target, settings: Settings) -> Settings:
        def moved(text: str | Path) -> str:
            if not Path(text).is_absolute():
                return str(text)  # A module, or a library on the system's path.
            return emit.relative(self._place(Path(text)), self._new)

        inside = Path(glob.escape(str(self._old)))
        return dataclasses.replace(
            settings.with_paths(moved),
            engine=emit.relative(self._plan_path(target), self._new),
            onnx=moved(target.onnx) if target.onnx else None,
            samples=tuple(
                emit.relative(text, inside) if Path(text).is_relative_to(inside) else text for text in settings.samples
            ),
        )

    def _write_config(self) -> None:
        tables = ("\n".join(emit.table(name, settings)) for name, settings in self._tables.items())
        storage.write_file(self._new / CONFIG_NAME, emit.encoded([MARK, *(f"\n{table}" for table in tables)]))
