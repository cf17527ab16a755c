"""From folders and their configuration to the list of engines to check."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from trtcheck.config import pairing
from trtcheck.config.settings import CONFIG_NAME, Settings, Target, table_name
from trtcheck.config.toml import Config, read_config
from trtcheck.core.errors import ConfigError, suggest
from trtcheck.core.precision import is_triton

PLAN_SUFFIXES = (".engine", ".plan", ".trt")
_CANDIDATE_HINT = f"""
To check an ONNX file as a candidate against its original, put this in {CONFIG_NAME} in that folder:
  [engines.NAME]
  engine = "converted.onnx"
  onnx = "original.onnx"
"""


@dataclass(frozen=True)
class _Found:
    path: Path
    config: Config
    folder: Path


def absolute(path: str | Path) -> Path:
    """Links stay as they are: a link's name is the engine's name."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def discover(folders: Sequence[Path], config_file: Path | None = None, deep: bool = True) -> list[Target]:
    shared = read_config(absolute(config_file)) if config_file else None
    plans: dict[Path, _Found] = {}
    models: dict[Path, None] = {}
    configs: dict[Path | None, tuple[Config, Path]] = {}
    for folder in map(absolute, folders):
        if not folder.is_dir():
            problem = (
                "is a file. Pass the folder that holds it" if folder.exists() else "does not exist. Check the path"
            )
            raise ConfigError(f"The engine folder {folder} {problem}.")
        own = folder / CONFIG_NAME
        config = shared or (read_config(own) if own.exists() else Config())
        configs.setdefault(config.path, (config, folder))
        for path in _walk(folder, deep):
            if path.suffix.lower() in PLAN_SUFFIXES:
                plans.setdefault(path, _Found(path, config, folder))
            elif path.suffix.lower() == ".onnx":
                models[path] = None
    targets = _targets(plans, list(configs.values()), list(models))
    if not targets:
        hint = _CANDIDATE_HINT if models else ""
        raise ConfigError(
            f"No engines in {', '.join(map(str, folders))}: no file ends in {', '.join(PLAN_SUFFIXES)}.{hint}"
        )
    return targets


def targets_at(path: Path, config_file: Path | None = None) -> list[Target]:
    """The engines in a folder; or one file, with its settings if a trtcheck.toml above it has any."""
    path = absolute(path)
    if path.is_dir():
        return discover([path], config_file)
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Check the path.")
    home = next((folder for folder in path.parents[:3] if (folder / CONFIG_NAME).exists()), None)
    is_plan = path.suffix.lower() in PLAN_SUFFIXES
    known = discover([home or path.parent], config_file, deep=bool(home)) if home or config_file or is_plan else []
    itself = path if path.suffix.lower() == ".onnx" else None
    return [target for target in known if target.engine == path][:1] or [
        Target(path.stem, path, itself, folder=path.parent)
    ]


def _walk(folder: Path, deep: bool) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise ConfigError(f"{error.filename}: cannot be searched ({error.strerror}). Check its permissions.")

    seen = set()
    for root, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real = Path(root).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if deep and not child.startswith("."))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith("."))


def _targets(plans: dict[Path, _Found], configs: list[tuple[Config, Path]], models: list[Path]) -> list[Target]:
    chosen: dict[str, tuple[_Found, Settings]] = {}
    for config, folder in configs:
        for name, settings in config.engines.items():
            if name in chosen:
                raise ConfigError(
                    f"{config.path}: {chosen[name][0].config.path} has an engine {name!r} too. Rename one."
                )
            if settings.engine:
                chosen[name] = (_Found(Path(settings.engine), config, folder), settings)
    claimed = {found.path for found, _ in chosen.values()}
    unclaimed = [found for found in plans.values() if found.path not in claimed]
    for found, name in zip(unclaimed, _names([found.path for found in unclaimed], set(chosen)), strict=True):
        chosen[name] = (found, found.config.engines.get(name, found.config.defaults))
    for config, _ in configs:
        for name in config.engines:
            if name not in chosen:
                raise ConfigError(
                    f"{config.path}: {table_name('engines', name)} matches no engine. {suggest(name, chosen)} "
                    "Or give the table an `engine` key."
                )
    return [_target(name, *chosen[name], models) for name in sorted(chosen)]


def _names(paths: list[Path], taken: set[str]) -> list[str]:
    """The file's stem, so that a name outlives a move; with folders or the suffix only to tell two apart."""

    namesakes = Counter(path.with_suffix("") for path in paths)

    def spellings(path: Path) -> list[str]:
        stem, folders = path.stem, path.parent.parts[1:]
        if is_triton(path):
            stem, folders = f"{path.parent.parent.name}_v{path.parent.name}", folders[:-2]
        if namesakes[path.with_suffix("")] > 1:
            stem += path.suffix
        return [".".join((*folders[depth:], stem)) for depth in range(len(folders), -1, -1)]

    options = [spellings(path) for path in paths]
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


def _target(name: str, plan: _Found, settings: Settings, models: list[Path]) -> Target:
    engine, config = plan.path, plan.config
    if settings.onnx:
        return Target(name, engine, Path(settings.onnx), settings, config.path, plan.folder)
    others = [model for model in models if model != engine]
    found = pairing.matches(engine, others)
    if len(found) == 1:
        return Target(name, engine, found[0], settings, config.path, plan.folder)
    fix = f"Set `onnx` under [{table_name('engines', name)}] in {config.path or CONFIG_NAME}."
    if found:
        problem = f"{engine} fits several ONNX files: {', '.join(map(str, found))}. {fix}"
    else:
        close = get_close_matches(engine.stem, [model.name for model in others if model.parent == engine.parent], 1)
        problem = f"{engine} has no ONNX file of its name{f' (is it {close[0]}?)' if close else ''}. {fix}"
    return Target(name, engine, None, settings, config.path, plan.folder, problem, ambiguous=bool(found))
