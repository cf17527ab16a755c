"""Reading trtcheck.toml."""

import glob
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from trtcheck.config.settings import Defaults, Settings, table_name
from trtcheck.core import ConfigError, files, from_home
from trtcheck.core.extensions import is_function
from trtcheck.core.schema import SchemaError, parse

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib


# The parser's time and memory grow with the square of a key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{files.DEPTH}}}""")
_LONGEST_PATH = 4096
# In a Windows path between double quotes, TOML reads `\n` or `\t` as one character.
_ESCAPED = re.compile(r"[\b\t\n\f\r]")


Table = dict[str, Any]


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    defaults: Settings = field(default_factory=Settings)
    engines: dict[str, Settings] = field(default_factory=dict)
    inherited: Table = field(default_factory=dict)
    """The files below inherit what `[defaults]` sets here and in the folders above."""


@dataclass
class _Document:
    defaults: Defaults | None = None
    engines: dict[str, Table] = field(default_factory=dict)


def encoding_of(path: Path) -> str:
    return json.detect_encoding(path.read_bytes())


def _load(path: Path) -> Table:
    text = ""
    try:
        files.require_size(path, files.TOML_BYTES)
        text = path.read_text(encoding=encoding_of(path))
        if _LONG_KEY.search(text):
            raise files.OverLimit(files.TOO_DEEP)
        document = tomllib.loads(text)
        files.require_shallow(document)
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


def read_config(path: Path, inherited: Table | None = None) -> Config:
    """Every path in the result is absolute."""
    document = _load(path)
    try:
        tables = parse(_Document, document, strict=True).engines
        defaults = (inherited or {}) | document.get("defaults", {})
        engines = {name: _settings(defaults | table, path.parent, "engines", name) for name, table in tables.items()}
        settings = _settings(defaults, path.parent, "defaults")
    except SchemaError as error:
        raise ConfigError(f"{path}: {table_name(*error.keys) or 'the file'} {error.problem}") from None
    return Config(path, settings, engines, {**defaults, "plugins": settings.plugins})


def _settings(table: Table, folder: Path, *keys: str) -> Settings:
    settings = parse(Settings, table, *keys, strict=True)
    for *inner, problem in (*_wrong_numbers(settings), *_wrong_entries(settings), *_wrong_sources(settings, folder)):
        raise SchemaError((*keys, *inner), problem)
    named = (settings.engine, settings.onnx, settings.build_from, settings.build.trtexec, *settings.companions)

    def place(text: str) -> str:
        """A file is found from the configuration. A module or a system library is left alone."""
        is_file = text in named or text.endswith(".py") or "/" in text or os.path.isfile(folder / text)  # noqa: PTH113
        return os.path.normpath(folder / from_home(text)) if is_file else text

    patterns = (os.path.normpath(glob.escape(str(folder)) / from_home(text)) for text in settings.samples)
    return replace(settings.with_paths(place), samples=tuple(patterns))


def _wrong_numbers(settings: Settings) -> Iterator[tuple[str, ...]]:
    """Gives the keys of each wrong setting, followed by what is wrong with it."""
    for name, rule in settings.inputs.items():
        if rule.range and not -math.inf < rule.range[0] <= rule.range[1] < math.inf:
            yield "inputs", name, "range", "must be [lowest, highest], both finite."
    for profile in settings.profiles:
        for name, bounds in profile.items():
            corners = (bounds.min, bounds.opt or bounds.max, bounds.max)
            if len(set(map(len, corners))) > 1:
                yield "profiles", name, "needs min, opt and max of one length."
            elif not all(low <= opt <= high for low, opt, high in zip(*corners, strict=True)):
                yield "profiles", name, "needs min <= opt <= max on every axis."
    for name, least in settings.metrics.items():
        if not math.isfinite(least):
            yield "metrics", name, "must be a finite number: the least that passes."


def _wrong_entries(settings: Settings) -> Iterator[tuple[str, ...]]:
    for entry in settings.known:
        if not entry.reason.strip():
            yield "known", "reason", "is empty. Say why the failure is accepted."
        if any(low > high for low, high in entry.sizes.values()):
            yield "known", "sizes", "must give each dimension as [from, to]."
        try:
            SpecifierSet(entry.tensorrt or "")
        except InvalidSpecifier:
            yield "known", "tensorrt", f'must look like "<10.14" or "==1.6.*", not {entry.tensorrt!r}.'


def _wrong_sources(settings: Settings, folder: Path) -> Iterator[tuple[str, ...]]:
    """Does as `_wrong_numbers`, for the settings that name files and functions."""
    if settings.reference in (True, ""):
        yield "reference", 'must be a file, a function as "truth.py:run", or false.'
    for key in ("metrics", "preprocess"):
        if getattr(settings, key) and not settings.samples:
            yield key, "needs `samples`. Name their folder."
    if settings.build.command and not any("{engine}" in word for word in settings.build.command):
        yield "build", "command", 'needs "{engine}" among its words, for where to write the plan.'
    for key, text in _texts(settings):
        is_for_function = key in ("adjust", "preprocess") or (key == "reference" and text.endswith(".py"))
        if is_for_function and not is_function(text):
            example = text if text.endswith(".py") else "cases.py"
            yield key, f'must look like "{example}:function", not {text!r}.'
        elif "\0" in text or len(text) > _LONGEST_PATH:
            yield key, "is no path. Correct it."
        elif (_ESCAPED.search(text) or "\\" in Path(text).as_posix()) and not os.path.lexists(folder / text):
            yield key, f"is {text!r}, which is not there. {files.BACKSLASH}"


def _texts(settings: Settings) -> Iterator[tuple[str, str]]:
    """Gives each key that names a file or a function, with that name."""
    for key in ("engine", "onnx", "reference", "operators", "build_from", "adjust", "preprocess", "samples", "plugins"):
        value = getattr(settings, key)
        if isinstance(value, dict):
            value = tuple(value.values())
        texts = value if isinstance(value, tuple) else [value]
        yield from ((key, text) for text in texts if text and isinstance(text, str))
