"""Settings as TOML text. One key goes on one line, so that a line can be commented out."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Settings, quoted, table_name
from trtcheck.core import ConfigError


def relative(path: str | Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # It is on another drive.
        return Path(path).as_posix()


def _changed(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default and value != {}}


def _inline(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        value = _changed(value)
    if isinstance(value, dict):
        return f"{{ {', '.join(line(item, key) for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return quoted(value) if isinstance(value, str) else str(value).lower()


def line(value: Any, *keys: str) -> str:
    return f"{table_name(*keys)} = {_inline(value)}"


def encoded(lines: Iterable[str]) -> bytes:
    """TOML is UTF-8, and has no way to spell a file's name that is not."""
    text = "".join(f"{entry}\n" for entry in lines)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        entry = text[text.rfind("\n", 0, error.start) + 1 :].partition("\n")[0]
        raise ConfigError(f"TOML cannot hold {entry}, since that name is not UTF-8. Rename the file.") from None


def table(name: str, settings: Settings) -> Iterator[str]:
    yield f"[{table_name('engines', name)}]"
    for key, value in sorted(_changed(settings).items(), key=lambda item: item[0] not in ("engine", "onnx")):
        if isinstance(value, dict):
            yield from (line(rule, key, tensor) for tensor, rule in value.items())
        elif key != "build":
            yield line(value, key)
    if build := _changed(settings.build):
        yield from ("", f"[{table_name('engines', name, 'build')}]", *(line(build[key], key) for key in build))
