"""Reading trtcheck.toml."""

import dataclasses
import glob
import json
import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Defaults, Settings, quoted, table_name
from trtcheck.core import ConfigError, files, suggest
from trtcheck.core.extensions import is_function
from trtcheck.core.schema import SchemaError, parse

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


# The parser's time and memory grow with the square of a key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{files.DEPTH}}}""")
_LONGEST_PATH = 4096
_ESCAPED = re.compile(r"[\b\t\n\f\r]")


@dataclasses.dataclass(frozen=True)
class Config:
    path: Path | None = None
    defaults: Settings = dataclasses.field(default_factory=Settings)
    engines: dict[str, Settings] = dataclasses.field(default_factory=dict)
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What `[defaults]` sets here and in the folders above, for the files below."""


def _document(path: Path) -> dict[str, Any]:
    text = ""
    try:
        files.require_size(path, files.TOML_BYTES)
        text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
        if _LONG_KEY.search(text):
            raise files.OverLimit(files.TOO_DEEP)
        files.require_shallow(document := tomllib.loads(text))
    except FileNotFoundError:
        raise ConfigError(f"{path}: {files.missing(path)}") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except (files.OverLimit, RecursionError) as error:
        why = files.TOO_DEEP if isinstance(error, RecursionError) else error
        raise ConfigError(f"{path}: is not read, since {why}. Check that it is the right file.") from None
    except ValueError as error:
        is_escape = "\\" in text and re.search("escape|hex value|Unicode", str(error))
        advice = files.BACKSLASH if is_escape else "Correct that line."
        raise ConfigError(f"{path}: is not valid TOML: {error}. {advice}") from None
    return document


def read_config(path: Path, above: Config | None = None) -> Config:
    """Every path in the result is absolute."""
    document = _document(path)
    try:
        for key in document:
            if key not in ("defaults", "engines"):
                raise SchemaError((), f"has no table {key!r}. {suggest(key, ['defaults', 'engines'])}")
        own = document.get("defaults", {})
        parse(Defaults, own, "defaults", strict=True)
        defaults = {**(above.inherited if above else {}), **own}
        tables = parse(dict[str, dict[str, Any]], document.get("engines", {}), "engines", strict=True)
        engines = {name: _settings({**defaults, **table}, path, "engines", name) for name, table in tables.items()}
        settings = _settings(defaults, path, "defaults")
        return Config(path, settings, engines, {**defaults, "plugins": settings.plugins})
    except SchemaError as error:
        raise ConfigError(f"{path}: {table_name(*error.keys) or 'the file'} {error.problem}") from None


def _settings(table: dict[str, Any], config: Path, *keys: str) -> Settings:
    settings = parse(Settings, table, *keys, strict=True)
    _check_values(settings, keys)
    _check_sources(settings, keys)
    _check_paths(settings, config.parent, keys)

    models = (settings.engine, settings.onnx, settings.build_from, settings.build.trtexec, *settings.companions)

    def place(text: str) -> str:
        """A file is found from the configuration; a module name or a system library is left alone."""
        is_file = text in models or text.endswith(".py") or "/" in text or os.path.isfile(config.parent / text)  # noqa: PTH113
        return os.path.normpath(config.parent / files.from_home(text)) if is_file else text

    patterns = (Path(glob.escape(str(config.parent))) / files.from_home(text) for text in settings.samples)
    return replace(settings.with_paths(place), samples=tuple(map(os.path.normpath, patterns)))


def _check_paths(settings: Settings, folder: Path, keys: tuple[str, ...]) -> None:
    """In a Windows path between double quotes, TOML reads `\\n` or `\\t` as one character."""
    for key in ("engine", "onnx", "reference", "operators", "build_from", "adjust", "preprocess", "samples", "plugins"):
        value = getattr(settings, key) or ()
        for text in [value] if isinstance(value, str) else value.values() if isinstance(value, dict) else value:
            if "\0" in text or len(text) > _LONGEST_PATH:
                raise SchemaError((*keys, key), "is no path. Correct it.")
            if (_ESCAPED.search(text) or "\\" in Path(text).as_posix()) and not os.path.lexists(folder / text):
                raise SchemaError((*keys, key), f"is {text!r}, which is not there. {files.BACKSLASH}")


def _check_sources(settings: Settings, keys: tuple[str, ...]) -> None:
    if settings.reference in (True, ""):
        raise SchemaError((*keys, "reference"), 'must be a file, a function as "truth.py:run", or false.')
    for key in ("adjust", "preprocess", "reference"):
        text = getattr(settings, key)
        if text and not is_function(text) and (key != "reference" or text.endswith(".py")):
            example = f"{text}:function" if text.endswith(".py") else "cases.py:function"
            raise SchemaError((*keys, key), f"must look like {quoted(example)}, not {text!r}.")
    for key in ("metrics", "preprocess"):
        if getattr(settings, key) and not settings.samples:
            raise SchemaError((*keys, key), "needs `samples`. Name their folder.")
    if settings.build.command and not any("{engine}" in word for word in settings.build.command):
        raise SchemaError((*keys, "build", "command"), 'needs "{engine}" among its words, for where to write the plan.')
    for name, least in settings.metrics.items():
        if not math.isfinite(least):
            raise SchemaError((*keys, "metrics", name), "must be a finite number: the least that passes.")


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
