"""Turns parsed TOML or JSON into dataclasses, with an error that names the key that is wrong.

pydantic does the work. It is imported on first use, since a worker never parses anything.
"""

import dataclasses
import functools
import json
import reprlib
import types
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from trtcheck.core.errors import suggest

T = TypeVar("T")
# By the first word of pydantic's name for the error.
_NOUNS = {
    **dict.fromkeys(("tuple", "list"), "a list"),
    **dict.fromkeys(("dict", "dataclass"), "a table"),
    "int": "a whole number",
    "float": "a number",
    "string": "a string",
    "bool": "true or false",
}


class SchemaError(Exception):
    def __init__(self, keys: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(keys) or 'the top level'} {problem}")
        self.keys = keys
        self.problem = problem


class _OneOrMany:
    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def as_tuple(value: object) -> object:
            if isinstance(value, str):
                return (value,)
            return tuple(value) if isinstance(value, list) else value

        return core_schema.no_info_before_validator_function(as_tuple, handler(kind))


@dataclasses.dataclass(frozen=True)
class AtLeast:
    """Annotates a number that must be finite, and no less than this."""

    lowest: int

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        return handler(kind) | {"ge": self.lowest, "allow_inf_nan": False}


Count = Annotated[int, AtLeast(0)]
Amount = Annotated[float, AtLeast(0)]
Strings = Annotated[tuple[str, ...], _OneOrMany()]
"""A file may give a list of strings, or one string by itself."""


def parse(kind: type[T], value: Any, *keys: str, strict: bool = False) -> T:
    """`keys` lead to `value` in its file. `strict` is for what people write: it takes no "1" or true for a number."""
    from pydantic import ValidationError

    adapter = _adapter(cast(Any, kind))
    try:
        if strict:  # Only in JSON does strict pydantic take a list for a tuple, and a table for a dataclass.
            return cast(T, adapter.validate_json(json.dumps([value], default=str), strict=True)[0])
        return cast(T, adapter.validate_python([value])[0])
    except ValidationError as invalid:
        # A misspelt key is also a missing one, and of a union's members the one that got furthest was meant.
        error = max(invalid.errors(), key=lambda error: (error["type"].startswith("unexpected"), len(error["loc"])))
        inner, problem = _explain(kind, error)
        raise SchemaError((*keys, *inner), problem) from None
    except ValueError:  # Python refuses to spell it.
        raise SchemaError(keys, "has a number with thousands of digits.") from None


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # A plain dataclass takes its configuration from what holds it.
    return TypeAdapter(list[kind], config=ConfigDict(extra="forbid"))


def _explain(root: Any, error: Mapping[str, Any]) -> tuple[list[str], str]:
    code = error["type"]
    value = error["input"]
    place = error["loc"][1:]
    is_about_a_key = code in ("missing", "unexpected_keyword_argument")
    keys, kind = _follow(root, place[:-1] if is_about_a_key else place)
    if code in ("missing", "too_long") and get_origin(kind) is tuple:
        return keys, f"must have {len(get_args(kind))} entries, not {len(value)}."
    if code == "missing":
        return keys, f"needs the key {place[-1]!r}."
    if is_about_a_key:
        return keys, f"has no key {place[-1]!r}. {suggest(place[-1], get_type_hints(kind))}"
    if code == "literal_error":
        return keys, f"cannot be {value!r}. {suggest(str(value), get_args(kind))}"
    if code == "greater_than_equal":
        return keys, f"must be {error['ctx']['ge']:g} or more, not {value}."
    return keys, f"must be {_NOUNS.get(code.partition('_')[0], 'a finite number')}, not {reprlib.repr(value)}."


def _follow(kind: Any, place: Sequence[Any]) -> tuple[list[str], Any]:
    """Gives the keys in pydantic's place of an error, without its indices and union members, and the type there."""
    keys = []
    for step in place:
        arguments = get_args(kind)
        if dataclasses.is_dataclass(kind) or get_origin(kind) is dict:
            keys.append(step)
            kind = arguments[1] if arguments else get_type_hints(kind)[step]
        else:
            kind = next((member for member in arguments if getattr(member, "__name__", "") == step), arguments[0])
        if get_origin(kind) in (Union, types.UnionType) and get_args(kind)[1:] == (type(None),):
            kind = get_args(kind)[0]
    return keys, kind
