"""Settings as TOML text. One key goes on one line, so that a line can be commented out."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Item

from trtcheck.config.settings import Settings, table_name


def relative(path: str | Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # It is on another drive.
        return Path(path).as_posix()


def _changed(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default and value != {}}


def _inline(value: Any) -> Item:
    """Left to itself, tomlkit would give each table a heading."""
    if dataclasses.is_dataclass(value):
        value = _changed(value)
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    scalar: Item = tomlkit.item(value)
    return scalar


def line(value: Any, *keys: str) -> str:
    return f"{table_name(*keys)} = {_inline(value).as_string()}"


def table(name: str, settings: Settings) -> Iterator[str]:
    yield f"[{table_name('engines', name)}]"
    for key, value in sorted(_changed(settings).items(), key=lambda item: item[0] not in ("engine", "onnx")):
        if isinstance(value, dict):
            yield from (line(rule, key, tensor) for tensor, rule in value.items())
        else:
            yield line(value, key)
