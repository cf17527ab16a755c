"""From folders and their configuration to the list of engines to check."""

import itertools
import mimetypes
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from trtcheck.config import matching
from trtcheck.config.reading import Config, read_config
from trtcheck.config.settings import CONFIG_NAME, PLAN_SUFFIXES, Settings, Target, table_name
from trtcheck.core import ConfigError, files, suggest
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
    """A configuration, and the folder that it is for."""

    config: Config
    home: Path
    folder: Path
    """The engine folder in which that lies."""

    @property
    def is_top(self) -> bool:
        return self.home == self.folder


@dataclass(frozen=True)
class _Entry:
    path: Path
    scope: _Scope
    settings: Settings
    table: str | None = None


@dataclass
class _Contents:
    scopes: dict[Path, _Scope] = field(default_factory=dict)
    """By the file of their configuration."""
    plans: dict[Path, _Scope] = field(default_factory=dict)
    models: dict[Path, None] = field(default_factory=dict)


def absolute(path: str | Path) -> Path:
    """Links stay as they are: a link's name is the engine's name."""
    return Path(os.path.normpath(files.from_home(path).absolute()))


def discover(
    folders: Sequence[Path], config_file: Path | None = None, *, deep: bool = True, untrusted: bool = False
) -> list[Target]:
    shared, contents = read_config(absolute(config_file)) if config_file else None, _Contents()
    empty = [folder for folder in map(absolute, folders) if not _search(folder, shared, contents, deep=deep)]
    entries = _entries(contents)
    if empty or not entries:
        raise ConfigError(
            f"No engines in {', '.join(map(str, empty if entries else folders))}: no file ends in "
            f"{', '.join(PLAN_SUFFIXES)}.{_CANDIDATE_HINT if contents.models and not entries else ''}"
        )
    models = matching.Models(contents.models)
    targets = (_as_told(_target(name, entries[name], models)) for name in sorted(entries))
    return [replace(target, is_untrusted=untrusted) for target in targets]


def targets_at(path: Path, config_file: Path | None = None, *, untrusted: bool = False) -> list[Target]:
    """The engines in a folder; or one file, with its settings if a trtcheck.toml above it has any."""
    path = absolute(path)
    if os.path.isdir(path):  # noqa: PTH112
        return discover([path], config_file, untrusted=untrusted)
    if not os.path.exists(path):  # noqa: PTH110
        raise ConfigError(f"{path} {files.missing(path)}")
    home = next((folder for folder in path.parents[:3] if (folder / CONFIG_NAME).exists()), None)
    known: list[Target] = []
    if home or config_file or path.suffix.lower() in PLAN_SUFFIXES:
        known = discover([home or path.parent], config_file, deep=bool(home), untrusted=untrusted)
    itself = path if path.suffix.lower() == ".onnx" else None
    return [target for target in known if target.engine == path][:1] or [
        Target(path.stem, path, itself, folder=path.parent)
    ]


def _search(folder: Path, shared: Config | None, contents: _Contents, *, deep: bool) -> bool:
    """Adds what the folder holds, and says whether that is anything."""
    if not os.path.isdir(folder):  # noqa: PTH112
        is_file = os.path.exists(folder)  # noqa: PTH110
        problem = "is a file. Pass the folder that holds it." if is_file else files.missing(folder)
        raise ConfigError(f"The engine folder {folder} {problem}")
    paths, scopes = list(files.walk(folder, deep=deep)), {folder: _Scope(shared or Config(), folder, folder)}

    def nearest(path: Path) -> _Scope:
        return next(scopes[parent] for parent in path.parents if parent in scopes)

    if shared and shared.path:
        contents.scopes.setdefault(shared.path, scopes[folder])
    # A folder's files come before those of its subfolders.
    for path in (path for path in paths if path.name == CONFIG_NAME and not shared):
        scope = contents.scopes.get(path) or _Scope(read_config(path, nearest(path).config), path.parent, folder)
        scopes[path.parent] = contents.scopes[path] = scope
    plans = [path for path in paths if path.suffix.lower() in PLAN_SUFFIXES or _may_hide_engines(path)]
    models = [path for path in paths if path.suffix.lower() == ".onnx"]
    contents.plans = {path: nearest(path) for path in plans} | contents.plans
    contents.models |= dict.fromkeys(models)
    return bool(plans or models or any(scope.config.engines for scope in scopes.values()))


def _may_hide_engines(path: Path) -> bool:
    """A link that leads nowhere may be to a folder, unless its name is a file's. It fails as an engine would."""
    if not files.is_dangling(path):
        return False
    return not ({*_OTHER_SUFFIXES, *mimetypes.MimeTypes().types_map[True]} & set(map(str.lower, path.suffixes)))


def _entries(contents: _Contents) -> dict[str, _Entry]:
    """The tables at the top of an engine folder keep their names. All others give way where two would clash."""
    tables = [
        _Entry(Path(settings.engine or ""), scope, settings, name)
        for scope in contents.scopes.values()
        for name, settings in scope.config.engines.items()
    ]
    chosen: dict[str, _Entry] = {}
    for entry in (entry for entry in tables if entry.scope.is_top and entry.settings.engine):
        if (first := chosen.setdefault(str(entry.table), entry)) is not entry:
            raise ConfigError(
                f"{entry.scope.config.path}: {first.scope.config.path} has an engine {entry.table!r} too. Rename one."
            )
    below = [entry for entry in tables if entry.settings.engine and not entry.scope.is_top]
    claimed = {entry.path for entry in tables}
    found = [
        _Entry(path, scope, scope.config.defaults) for path, scope in contents.plans.items() if path not in claimed
    ]
    spellings = [in_folder(str(entry.table), entry.scope.home) for entry in below]
    spellings += of_files([entry.path for entry in found])
    chosen |= zip(distinct(spellings, chosen), [*below, *found], strict=True)
    unplaced = (entry for entry in tables if not entry.settings.engine)
    for scope, entries in itertools.groupby(unplaced, lambda entry: entry.scope):
        local = _local_names(scope, chosen)
        for entry in entries:
            name = _owner(entry, chosen, local)
            chosen[name] = replace(entry, path=chosen[name].path)
    return chosen


def _local_names(scope: _Scope, chosen: dict[str, _Entry]) -> dict[str, str]:
    """The engines below a configuration, by the names that a run on its own folder would give them."""
    taken = [name for name, settings in scope.config.engines.items() if settings.engine]
    inside = [
        name
        for name, entry in chosen.items()
        if entry.path.is_relative_to(scope.home) and not (entry.settings.engine and entry.scope is scope)
    ]
    spellings = of_files([chosen[name].path for name in inside])
    return dict(zip(distinct(spellings, taken), inside, strict=True))


def _owner(table: _Entry, chosen: dict[str, _Entry], local: dict[str, str]) -> str:
    """The engine that a table with no `engine` key is for."""
    wanted = str(table.table)
    name = local.get(wanted) or (wanted if wanted in (chosen if table.scope.is_top else local.values()) else None)
    where = f"{table.scope.config.path}: {table_name('engines', wanted)}"
    if not name:
        known = chosen if table.scope.is_top else local
        raise ConfigError(f"{where} matches no engine. {suggest(wanted, known)} Or give the table an `engine` key.")
    if chosen[name].table is not None:
        raise ConfigError(
            f"{where} is for {chosen[name].path}, as a table in {chosen[name].scope.config.path} is. Keep one."
        )
    return name


def _as_told(target: Target) -> Target:
    """Beside another reference, the engine's ONNX file still tells its inputs, unless that pairing is in doubt."""
    told = target.settings.reference
    if told is None:
        return target
    is_kept = bool(target.settings.onnx or (told and not target.is_guess))
    bare = target.without_reference(f"`reference` is false under {target.where()}.", keep_graph=is_kept)
    return replace(bare, reference=Path(told) if isinstance(told, str) else None, ambiguous=False)


def _target(name: str, entry: _Entry, models: matching.Models) -> Target:
    engine, config = entry.path, entry.scope.config
    table = entry.table or name
    target = Target(name, engine, settings=entry.settings, config=config.path, folder=entry.scope.folder, table=table)
    if entry.settings.onnx:
        return replace(target, reference=Path(entry.settings.onnx))
    found, is_guess = models.matches(engine)
    if len(found) == 1:
        return replace(target, reference=found[0], is_guess=is_guess)
    fix = f"Set `onnx` under [{table_name('engines', table)}] in {config.path or CONFIG_NAME}."
    if found:
        problem = f"{engine} fits several ONNX files: {', '.join(map(str, found))}. {fix}"
    else:
        beside = [model.name for model in models.paths if model.parent == engine.parent and model != engine]
        close = get_close_matches(engine.stem, beside, 1)
        problem = f"{engine} has no ONNX file of its name{f' (is it {close[0]}?)' if close else ''}. {fix}"
    return replace(target, no_reference=problem, ambiguous=bool(found))


Spellings = list[str]
"""A name, then the same with ever more folders before it."""


def in_folder(name: str, folder: Path) -> Spellings:
    folders = folder.parts[1:]
    return [".".join((*folders[depth:], name)) for depth in range(len(folders), -1, -1)]


def of_files(paths: Sequence[Path]) -> list[Spellings]:
    """The file's stem, so that a name outlives a move. The suffix is there only to tell two apart."""
    namesakes, found = Counter(path.with_suffix("") for path in paths), []
    for path in paths:
        stem, folder = path.stem, path.parent
        if is_triton(path):
            stem, folder = f"{folder.parent.name}_v{folder.name}", folder.parent.parent
        found.append(in_folder(stem + path.suffix * (namesakes[path.with_suffix("")] > 1), folder))
    return found


def distinct(spellings: Sequence[Spellings], taken: Collection[str]) -> list[str]:
    """The shortest of each that no other has."""
    options = [list(names) for names in spellings]
    while True:
        uses = Counter(name.casefold() for name in [*taken, *(names[0] for names in options)])
        clashing = [names for names in options if uses[names[0].casefold()] > 1]
        if not clashing:
            return [names[0] for names in options]
        if all(len(names) == 1 for names in clashing):
            raise ConfigError(f"Two engines would be named {clashing[0][0]!r}. Name one in {CONFIG_NAME}.")
        for names in clashing:
            if len(names) > 1:
                names.pop(0)
