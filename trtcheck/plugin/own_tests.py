"""Users' tests that take our fixtures: which engines and profiles each of them gets."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import pytest

from trtcheck.core import TrtcheckError, suggest

_ENGINE, _PROFILE = "_trt_engine_name", "_trt_profile_index"


def parametrize(
    metafunc: pytest.Metafunc, engines: Sequence[str], count_of: Callable[[str], int | TrtcheckError]
) -> None:
    def fail(problem: str) -> NoReturn:
        pytest.fail(f"{metafunc.definition.nodeid}: its trtcheck marker {problem}", pytrace=False)

    if _ENGINE not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("trtcheck")
    wanted = dict(marker.kwargs) if marker else {}
    patterns, indices = wanted.pop("engine", "*"), wanted.pop("profile", None)
    if wanted or (marker and marker.args):
        fail("takes only engine= and profile=.")
    names: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := [name for name in engines if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
            fail(f"matches nothing with {pattern!r}. {suggest(pattern, engines)}")
        names.update(found)
    chosen, rows = [indices] if isinstance(indices, int) else indices, []
    for name in (name for name in engines if name in names):
        count = count_of(name)
        every = range(count) if isinstance(count, int) else None
        rows += [(name, index) for index in every or [0] if chosen is None or every is None or index in chosen]
    if not rows:
        fail("matches nothing. No such engine has that profile.")
    if _PROFILE in metafunc.fixturenames:
        ids = [f"{name}-p{index}" for name, index in rows]
        metafunc.parametrize((_ENGINE, _PROFILE), rows, indirect=True, ids=ids, scope="module")
    else:
        metafunc.parametrize(_ENGINE, list(dict(rows)), indirect=True, scope="module")


def subject_of(item: pytest.Item, opened: Mapping[str, bool]) -> dict[str, object] | None:
    """Where it stands in the report. A test of several engines stands with the last that it has `opened`."""
    callspec = getattr(item, "callspec", None)
    if not (isinstance(item, pytest.Function) and callspec and _ENGINE in callspec.params):
        name = next(reversed(list(opened)), None)
        return {"engine": name, "profile": 0, "check": item.nodeid, "is_compared": opened[name]} if name else None
    return {
        "engine": callspec.params[_ENGINE],
        "profile": callspec.params.get(_PROFILE, 0),
        "check": item.nodeid,
        "is_compared": "trt_reference" in item.fixturenames,
    }
