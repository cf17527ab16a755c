"""Writing settings as TOML."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from trtcheck.config.reading import encoding_of, tomllib
from trtcheck.config.settings import Known, Settings, table_name
from trtcheck.core import ConfigError


def _item(value: Any, levels: int = 0) -> Any:
    """Gives the value for tomlkit, without fields that have their defaults. Tables below `levels` go inline."""
    if dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        value = {key: entry for key, entry in vars(value).items() if entry not in (defaults[key], {})}
    if isinstance(value, dict):
        entries = {key: _item(entry, levels - 1) for key, entry in value.items()}
        if levels > 0:
            return entries
        item: Any = tomlkit.inline_table()
        item.update(entries)
    elif isinstance(value, list | tuple):
        item = tomlkit.array()
        item.extend(map(_item, value))
    else:
        item = tomlkit.item(value)
    return item


def line(value: Any, *keys: str) -> str:
    """Gives one setting on one line, so that it can be commented out."""
    return f"{table_name(*keys)} = {_item(value).as_string()}"


def table(name: str, settings: Settings) -> list[str]:
    """Gives the lines of an engine's table, with `engine` first."""
    entries = {"engine": settings.engine, **_item(settings, levels=2)}
    return tomlkit.dumps({"engines": {name: entries}}).rstrip().split("\n")


def known(name: str, entries: Sequence[Known]) -> str:
    return tomlkit.dumps({"engines": {name: {"known": [_item(entry, levels=1) for entry in entries]}}})


def with_known(path: Path, name: str, entries: Sequence[Known]) -> bytes:
    """Gives the file with the entries at its end, or else in the inline table or list that has no room after it."""
    encoding = encoding_of(path) if path.exists() else "utf-8"
    old = path.read_bytes().decode(encoding) if path.exists() else ""
    newline = next((end for end in ("\r\n", "\r") if end in old), "\n")
    gap = "" if not old else newline * (1 if old.endswith(("\n", "\r")) else 2)
    text = old + gap + known(name, entries).replace("\n", newline)
    try:
        tomllib.loads(text.replace(newline, "\n"))
    except ValueError:
        document: Any = tomlkit.parse(old.replace(newline, "\n"))
        table = document["engines"].setdefault(name, tomlkit.inline_table())
        table.setdefault("known", tomlkit.array()).extend(map(_item, entries))
        text = document.as_string().replace("\n", newline)
    return text.encode(encoding)


def encoded(lines: Iterable[str]) -> bytes:
    """Gives the file's bytes. TOML is UTF-8, and has no way to spell a file's name that is not."""
    try:
        return b"".join(f"{entry}\n".encode() for entry in lines)
    except UnicodeEncodeError as error:
        entry = error.object.rstrip()
        raise ConfigError(f"TOML cannot hold {entry}, since that name is not UTF-8. Rename the file.") from None
