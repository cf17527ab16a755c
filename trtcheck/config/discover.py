"""From folders and their configuration to the list of engines to check."""

import mimetypes
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from trtcheck.config import matching
from trtcheck.config.reading import Config, read_config
from trtcheck.config.settings import CONFIG_NAME, PLAN_SUFFIXES, Settings, Target, table_name
from trtcheck.core import ConfigError, absolute, files, suggest
from trtcheck.core.precision import is_triton

_OTHER_SUFFIXES = {".onnx", ".data", ".onnx_data", ".npz", ".npy", ".safetensors", ".so", ".pt", ".md", ".pbtxt"}
_CANDIDATE_HINT = f"""
To check an ONNX file as a candidate against its original, put this in {CONFIG_NAME} in that folder:
  [engines.NAME]
  engine = "converted.onnx"
  onnx = "original.onnx"
"""


@dataclass(frozen=True)
class _Scope:
    """Holds a configuration, the folder `home` that it is for, and the engine folder in which that lies."""

    config: Config
    home: Path
    folder: Path

    def target(self, engine: Path, settings: Settings, table: str = "") -> Target:
        return Target(table, engine, settings=settings, config=self.config.path, folder=self.folder, table=table)


def discover(
    folders: Sequence[Path], config_file: Path | None = None, *, deep: bool = True, untrusted: bool = False
) -> list[Target]:
    shared = read_config(absolute(config_file)) if config_file else None
    found: dict[Path, _Scope] = {}
    empty = []
    for folder in map(absolute, folders):
        contents = _search(folder, shared, deep=deep)
        if not contents:
            empty.append(folder)
        for path, scope in contents.items():
            found.setdefault(path, scope)
    named = _by_name(found)
    models = matching.Models(filter(_is_model, found))
    if empty or not named:
        raise ConfigError(
            f"No engines in {', '.join(map(str, empty if named else folders))}: no file ends in "
            f"{', '.join(PLAN_SUFFIXES)}.{_CANDIDATE_HINT if models.paths and not named else ''}"
        )
    targets = (
        replace(target, name=name, table=target.table or name, is_untrusted=untrusted)
        for name, target in sorted(named.items())
    )
    return [_as_told(_with_onnx(target, models)) for target in targets]


def targets_at(path: Path, config_file: Path | None = None, *, untrusted: bool = False) -> list[Target]:
    """Gives the engines in a folder, or else the one file, with its settings if a trtcheck.toml above it has any."""
    path = absolute(path)
    if os.path.isdir(path):  # noqa: PTH112
        return discover([path], config_file, untrusted=untrusted)
    if not os.path.exists(path):  # noqa: PTH110
        raise ConfigError(f"{path} {files.missing(path)}")
    home = next((folder for folder in path.parents[:3] if (folder / CONFIG_NAME).exists()), None)
    if home or config_file or _is_plan(path):
        for target in discover([home or path.parent], config_file, deep=bool(home), untrusted=untrusted):
            if target.engine == path:
                return [target]
    return [Target(path.stem, path, path if _is_model(path) else None, folder=path.parent)]


def _search(folder: Path, shared: Config | None, *, deep: bool) -> dict[Path, _Scope]:
    """Gives the plans, the ONNX files and the configurations that have tables, each with the scope that it is in."""
    if not os.path.isdir(folder):  # noqa: PTH112
        is_file = os.path.exists(folder)  # noqa: PTH110
        problem = "is a file. Pass the folder that holds it." if is_file else files.missing(folder)
        raise ConfigError(f"The engine folder {folder} {problem}")
    scopes = {folder: _Scope(shared or Config(), folder, folder)}
    found = {shared.path: scopes[folder]} if shared and shared.path and shared.engines else {}
    # The configurations go first, and those of a folder before those of its subfolders.
    for path in sorted(files.walk(folder, deep=deep), key=lambda path: path.name != CONFIG_NAME):
        scope = next(scopes[parent] for parent in path.parents if parent in scopes)
        if path.name == CONFIG_NAME and not shared:
            scope = scopes[path.parent] = _Scope(read_config(path, scope.config.inherited), path.parent, folder)
            if scope.config.engines:
                found[path] = scope
        elif _is_plan(path) or _is_model(path):
            found[path] = scope
    return found


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _is_plan(path: Path) -> bool:
    """A link that leads nowhere may be to a folder of plans, unless its name is a file's. It fails as a plan would."""
    if path.suffix.lower() in PLAN_SUFFIXES:
        return True
    if not files.is_dangling(path):
        return False
    return {*_OTHER_SUFFIXES, *mimetypes.MimeTypes().types_map[True]}.isdisjoint(map(str.lower, path.suffixes))


def _by_name(found: dict[Path, _Scope]) -> dict[str, Target]:
    """The tables at the top of an engine folder keep their names. All others give way where two would clash."""
    scopes = [scope for path, scope in found.items() if path == scope.config.path]
    named: dict[str, Target] = {}
    others = []
    spellings = []
    for scope in scopes:
        for table, settings in scope.config.engines.items():
            if not settings.engine:
                continue
            target = scope.target(Path(settings.engine), settings, table)
            if scope.home != scope.folder:
                others.append(target)
                spellings.append(in_folder(table, scope.home))
            elif named.setdefault(table, target) is not target:
                raise ConfigError(f"{target.config}: {named[table].config} has an engine {table!r} too. Rename one.")
    claimed = {target.engine for target in (*named.values(), *others)}
    plans = [path for path in found if _is_plan(path) and path not in claimed]
    others += [found[path].target(path, found[path].config.defaults) for path in plans]
    named |= zip(_distinct(spellings + _of_files(plans), named), others, strict=True)
    for scope in scopes:
        _apply_tables(scope, named)
    return named


def _apply_tables(scope: _Scope, named: dict[str, Target]) -> None:
    """Gives each table that has no `engine` key to the engine of its name."""
    config = scope.config
    tables = {table: settings for table, settings in config.engines.items() if not settings.engine}
    if not tables:
        return
    inside = {
        name: target.engine
        for name, target in named.items()
        if target.engine.is_relative_to(scope.home) and not (target.settings.engine and target.config == config.path)
    }
    # A table may go by the name that a run on its own folder would give the engine.
    local = dict(zip(_distinct(_of_files(inside.values()), config.engines.keys() - tables), inside, strict=True))
    is_top = scope.home == scope.folder
    for table, settings in tables.items():
        name = local.get(table, table)
        where = f"{config.path}: {table_name('engines', table)}"
        if name not in (named if is_top else inside):
            hint = suggest(table, named if is_top else local)
            raise ConfigError(f"{where} matches no engine. {hint} Or give the table an `engine` key.")
        owner = named[name]
        if owner.table:
            raise ConfigError(f"{where} is for {owner.engine}, as a table in {owner.config} is. Keep one.")
        named[name] = scope.target(owner.engine, settings, table)


def _as_told(target: Target) -> Target:
    """Beside another reference, the engine's ONNX file still tells its inputs, unless that pairing is in doubt."""
    told = target.settings.reference
    if told is None:
        return target
    is_kept = bool(target.settings.onnx or (told and not target.is_guess))
    bare = target.without_reference(f"`reference` is false under {target.where()}.", keep_graph=is_kept)
    return replace(bare, reference=Path(told) if isinstance(told, str) else None, ambiguous=False)


def _with_onnx(target: Target, models: matching.Models) -> Target:
    if target.settings.onnx:
        return replace(target, reference=Path(target.settings.onnx))
    engine = target.engine
    found, is_guess = models.matches(engine)
    if len(found) == 1:
        return replace(target, reference=found[0], is_guess=is_guess)
    if found:
        problem = f"fits several ONNX files: {', '.join(map(str, found))}"
    else:
        problem = "has no ONNX file of its name"
        beside = [model.name for model in models.paths if model.parent == engine.parent and model != engine]
        if close := get_close_matches(engine.stem, beside):
            problem += f" (is it {close[0]}?)"
    fix = f"Set `onnx` under [{table_name('engines', target.table)}] in {target.config or CONFIG_NAME}."
    return replace(target, no_reference=f"{engine} {problem}. {fix}", ambiguous=bool(found))


Spellings = list[str]
"""It has a name, and then the same with ever more folders before it."""


def in_folder(name: str, folder: Path) -> Spellings:
    folders = folder.parts[1:]
    return [".".join((*folders[depth:], name)) for depth in range(len(folders), -1, -1)]


def _of_files(paths: Collection[Path]) -> list[Spellings]:
    """A name is the file's stem, so that it outlives a move. The suffix is there only to tell two apart."""
    namesakes = Counter(path.with_suffix("") for path in paths)
    found = []
    for path in paths:
        suffix = path.suffix if namesakes[path.with_suffix("")] > 1 else ""
        if is_triton(path):
            model = path.parent.parent
            found.append(in_folder(f"{model.name}_v{path.parent.name}{suffix}", model.parent))
        else:
            found.append(in_folder(path.stem + suffix, path.parent))
    return found


def _distinct(options: list[Spellings], taken: Collection[str]) -> list[str]:
    """Gives the shortest spelling of each that no other has. It uses up the shorter ones."""
    while True:
        shortest = [names[0] for names in options]
        uses = Counter(map(str.casefold, [*taken, *shortest]))
        clashing = [names for names in options if uses[names[0].casefold()] > 1]
        if not clashing:
            return shortest
        if not (extensible := [names for names in clashing if len(names) > 1]):
            raise ConfigError(f"Two engines would be named {clashing[0][0]!r}. Name one in {CONFIG_NAME}.")
        for names in extensible:
            del names[0]
