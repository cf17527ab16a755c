"""Parsed TOML or JSON into dataclasses, with an error that names the key that is wrong."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from trtcheck.core.errors import suggest

T = TypeVar("T")
_NOUNS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


class SchemaError(Exception):
    def __init__(self, keys: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(keys) or 'the top level'} {problem}")
        self.keys, self.problem = keys, problem


def parse(kind: type[T], value: Any, *keys: str) -> T:
    return cast(T, _parse(kind, value, keys))


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _parse(kind: Any, value: Any, keys: tuple[str, ...]) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        options = [option for option in arguments if option is not type(None)]
        tables = [option for option in options if dataclasses.is_dataclass(option)]
        return _parse(tables[0] if tables and isinstance(value, dict) else options[0], value, keys)
    if origin is Literal:
        if value not in arguments:
            raise SchemaError(keys, f"cannot be {value!r}. {suggest(str(value), arguments)}")
        return value
    if origin in (tuple, list):
        return origin(_parse_list(arguments if origin is tuple else (*arguments, ...), value, keys))
    if origin in (dict, Mapping) or dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise SchemaError(keys, f"must be a table, not {value!r}.")
        if origin:
            return {key: _parse(arguments[1], item, (*keys, key)) for key, item in value.items()}
        return _parse_table(kind, value, keys)
    # An int stands for a float unconverted: a range of int64 values would not survive conversion.
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise SchemaError(keys, f"must be {_NOUNS[kind]}, not {value!r}.")
    return value


def _parse_list(kinds: tuple[Any, ...], value: Any, keys: tuple[str, ...]) -> list[Any]:
    if kinds == (str, ...) and isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        raise SchemaError(keys, f"must be a list, not {value!r}.")
    if kinds[-1] is ...:
        kinds = kinds[:1] * len(value)
    if len(value) != len(kinds):
        raise SchemaError(keys, f"must have {len(kinds)} entries, not {len(value)}.")
    return [_parse(kind, item, keys) for kind, item in zip(kinds, value, strict=True)]


def _parse_table(kind: Any, table: dict[str, Any], keys: tuple[str, ...]) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values = {}
    for key, item in table.items():
        if key not in fields:
            raise SchemaError(keys, f"has no key {key!r}. {suggest(key, fields)}")
        value = values[key] = _parse(_hints(kind)[key], item, (*keys, key))
        lowest = fields[key].metadata.get("lowest")
        if lowest is not None and value is not None and not lowest <= value < math.inf:
            raise SchemaError((*keys, key), f"must be {lowest} or more, not {value}.")
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory:  # Both are MISSING.
            raise SchemaError(keys, f"needs the key {name!r}.")
    return kind(**values)
