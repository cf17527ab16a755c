"""Users' tests that take our fixtures: which engines they get, and those engines loaded in pytest's own process."""

import fnmatch
import functools
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import pytest

from trtcheck.core import Closing, Profile, TrtcheckError, printable, suggest
from trtcheck.plugin.checker import CHECKER
from trtcheck.runtimes.protocols import Runtime
from trtcheck.session.loaded import LoadedEngine
from trtcheck.testing import EngineReference

_ENGINE, _PROFILE = "_trt_engine_name", "_trt_profile_index"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _ENGINE not in metafunc.fixturenames:
        return
    rows = list(_selected(metafunc.definition))
    if not rows:
        _refuse(metafunc.definition, "matches nothing. No such engine has that profile.")
    if _PROFILE in metafunc.fixturenames:
        ids = [f"{name}-p{index}" for name, index in rows]
        metafunc.parametrize((_ENGINE, _PROFILE), rows, indirect=True, ids=ids, scope="module")
    else:
        metafunc.parametrize(_ENGINE, list(dict(rows)), indirect=True, scope="module")


def _selected(test: pytest.Item) -> Iterator[tuple[str, int]]:
    """Gives the engines and profiles that the test's marker leaves it."""
    checker = test.config.stash[CHECKER]
    marker = test.get_closest_marker("trtcheck", pytest.mark.trtcheck.mark)
    if marker.args or marker.kwargs.keys() - {"engine", "profile"}:
        _refuse(test, "takes only engine= and profile=.")
    patterns = marker.kwargs.get("engine", "*")
    if isinstance(patterns, str):
        patterns = [patterns]
    indices = marker.kwargs.get("profile")
    if isinstance(indices, int):
        indices = [indices]
    names = []
    for pattern in patterns:
        found = [name for name in checker.targets if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            _refuse(test, f"matches nothing with {pattern!r}. {suggest(pattern, checker.targets)}")
        names += found
    for name in filter(names.__contains__, checker.targets):
        count = checker.profile_count(name)
        if isinstance(count, int):
            yield from ((name, index) for index in range(count) if indices is None or index in indices)
        else:
            yield name, 0  # Its fixture will fail with the reason.


def _refuse(test: pytest.Item, problem: str) -> NoReturn:
    pytest.fail(f"{test.nodeid}: its trtcheck marker {problem}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Says where the test stands in the report. A test of several engines stands with the last that it has opened."""
    report = yield
    opened = item.config.stash[CHECKER].opened
    if isinstance(item, pytest.Function) and hasattr(item, "callspec") and _ENGINE in item.callspec.params:
        given = item.callspec.params
        is_compared = "trt_reference" in item.fixturenames
        vars(report)["trtcheck_subject"] = given[_ENGINE], given.get(_PROFILE, 0), item.nodeid, is_compared
    elif opened:
        name = list(opened)[-1]
        vars(report)["trtcheck_subject"] = name, 0, item.nodeid, opened[name]
    if report.when == "teardown":
        opened.clear()
    return report


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except TrtcheckError as error:
        raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None


class FixtureEngine(Closing):
    def __init__(self, config: pytest.Config, name: str) -> None:
        self._checker = checker = config.stash[CHECKER]
        self._name = name
        with _without_traceback():
            # A plan that has just crashed the worker would take pytest with it.
            count = checker.profile_count(name)
            if isinstance(count, TrtcheckError):
                raise count
            self._engine = LoadedEngine(checker.targets[name], with_torch=True)
        self.runtime = self._engine.runtime

    @functools.cached_property
    def _settled(self) -> LoadedEngine:
        """Gives the engine with the reference and the precision that the checks have."""
        session = self._checker.suite(self._name).session
        self._engine.target = session.settle()
        session.release()
        return self._engine

    def profile(self, index: int) -> Profile:
        with _without_traceback():
            return replace(self.runtime.profiles[index], space=self._settled.valid_inputs(index).space)

    def reference(self, index: int) -> EngineReference:
        with _without_traceback():
            engine = self._settled
            if engine.reference:
                return EngineReference(engine.reference, engine.judge(index))
            target = engine.target
            is_unusable = target.ambiguous or target.is_broken or target.graph or self._checker.options.strict
            if is_unusable and target.settings.reference is not False:
                raise TrtcheckError(target.no_reference)
            pytest.skip(printable(target.no_reference))

    def close(self) -> None:
        self._engine.close()


class FixtureEngines(Mapping[str, Runtime], Closing):
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._targets = config.stash[CHECKER].targets
        self._loaded: dict[str, FixtureEngine] = {}

    def __getitem__(self, name: str) -> Runtime:
        return self._load(name).runtime

    def __contains__(self, name: object) -> bool:
        return name in self._targets

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __len__(self) -> int:
        return len(self._targets)

    def reference(self, name: str, profile: int = 0) -> EngineReference:
        return self._load(name, is_compared=True).reference(profile)

    def profile(self, name: str, profile: int = 0) -> Profile:
        return self._load(name).profile(profile)

    def close(self) -> None:
        for engine in self._loaded.values():
            engine.close()

    def _load(self, name: str, is_compared: bool = False) -> FixtureEngine:
        if name not in self:
            pytest.fail(printable(f"There is no engine {name!r}. {suggest(name, self)}"), pytrace=False)
        opened = self._config.stash[CHECKER].opened
        opened[name] = opened.get(name) or is_compared
        if name not in self._loaded:
            self._loaded[name] = FixtureEngine(self._config, name)
        return self._loaded[name]
