"""Reading trtcheck.toml."""

import dataclasses
import glob
import os
import sys
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Defaults, Settings, table_name
from trtcheck.core.errors import ConfigError, suggest
from trtcheck.core.schema import SchemaError, parse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclasses.dataclass(frozen=True)
class Config:
    path: Path | None = None
    defaults: Settings = dataclasses.field(default_factory=Settings)
    engines: dict[str, Settings] = dataclasses.field(default_factory=dict)


def read_config(path: Path) -> Config:
    """Every path in the result is absolute."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: is not valid TOML: {error}. Correct that line.") from None
    try:
        for key in document:
            if key not in ("defaults", "engines"):
                raise SchemaError((), f"has no table {key!r}. {suggest(key, ['defaults', 'engines'])}")
        defaults = document.get("defaults", {})
        parse(Defaults, defaults, "defaults", strict=True)
        tables = parse(dict[str, dict[str, Any]], document.get("engines", {}), "engines", strict=True)
        engines = {name: _settings({**defaults, **table}, path, "engines", name) for name, table in tables.items()}
        return Config(path, _settings(defaults, path, "defaults"), engines)
    except SchemaError as error:
        raise ConfigError(f"{path}: {table_name(*error.keys) or 'the file'} {error.problem}") from None


def _settings(table: dict[str, Any], config: Path, *keys: str) -> Settings:
    settings = parse(Settings, table, *keys, strict=True)
    _check_values(settings, keys)

    def located(text: str) -> str:
        return os.path.normpath(config.parent / Path(text).expanduser())

    def code(text: str) -> str:
        """A file is found from the configuration; a module name or a system library is left alone."""
        is_file = text.endswith(".py") or "/" in text or (config.parent / text).is_file()
        return located(text) if is_file else text

    adjust = settings.adjust
    if adjust:
        module, _, function = adjust.rpartition(":")
        if not module or not function.isidentifier():
            raise SchemaError((*keys, "adjust"), f'must look like "cases.py:function", not {adjust!r}.')
        adjust = f"{code(module)}:{function}"
    files: dict[str, Any] = {key: located(text) for key in ("engine", "onnx", "build_from") if (text := table.get(key))}
    patterns = (Path(glob.escape(str(config.parent))) / Path(text).expanduser() for text in settings.samples)
    return dataclasses.replace(
        settings,
        **files,
        plugins=tuple(map(code, settings.plugins)),
        samples=tuple(map(os.path.normpath, patterns)),
        adjust=adjust,
    )


def _check_values(settings: Settings, keys: tuple[str, ...]) -> None:
    for name, rule in settings.inputs.items():
        if rule.range and not float("-inf") < rule.range[0] <= rule.range[1] < float("inf"):
            raise SchemaError((*keys, "inputs", name, "range"), "must be [lowest, highest], both finite.")
    for profile in settings.profiles:
        for name, bounds in profile.items():
            corners = (bounds.min, bounds.opt or bounds.max, bounds.max)
            if len(set(map(len, corners))) > 1:
                raise SchemaError((*keys, "profiles", name), "needs min, opt and max of one length.")
            if not all(low <= opt <= high for low, opt, high in zip(*corners, strict=True)):
                raise SchemaError((*keys, "profiles", name), "needs min <= opt <= max on every axis.")
