"""An engine loaded in pytest's own process, for the fixtures."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import pytest

from trtcheck.core import Closing, Profile, TrtcheckError, printable, suggest
from trtcheck.plugin.checker import CHECKER
from trtcheck.runtimes.protocols import Runtime
from trtcheck.session.loaded import LoadedEngine
from trtcheck.testing import EngineReference


@contextmanager
def _plainly() -> Iterator[None]:
    try:
        yield
    except TrtcheckError as error:
        raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None


class FixtureEngine(Closing):
    def __init__(self, config: pytest.Config, name: str) -> None:
        with _plainly():
            # A plan that has just crashed the worker would take pytest with it.
            checker = config.stash[CHECKER]
            if isinstance(problem := checker.profile_count(name), TrtcheckError):
                raise problem
            self._engine, self._strict = LoadedEngine(checker.targets[name], with_torch=True), checker.options.strict
        self.runtime, self._settled = self._engine.runtime, functools.cache(functools.partial(checker.settled, name))

    def profile(self, index: int) -> Profile:
        with _plainly():
            self._engine.target = self._settled()
            return replace(self.runtime.profiles[index], space=self._engine.valid_inputs(index).space)

    def reference(self, index: int) -> EngineReference:
        with _plainly():
            target = self._engine.target = self._settled()
            if not self._engine.reference:
                is_unusable = target.ambiguous or target.is_broken or target.graph or self._strict
                if is_unusable and target.settings.reference is not False:
                    raise TrtcheckError(target.no_reference)
                pytest.skip(printable(target.no_reference))
            return EngineReference(self._engine.reference, self._engine.judge(index))

    def close(self) -> None:
        self._engine.close()


class FixtureEngines(Mapping[str, Runtime], Closing):
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._checker = config, config.stash[CHECKER]
        self._loaded: dict[str, FixtureEngine] = {}

    def __getitem__(self, name: str) -> Runtime:
        return self._load(name, is_compared=False).runtime

    def __contains__(self, name: object) -> bool:
        return name in self._checker.targets

    def __iter__(self) -> Iterator[str]:
        return iter(self._checker.targets)

    def __len__(self) -> int:
        return len(self._checker.targets)

    def reference(self, name: str, profile: int = 0) -> EngineReference:
        return self._load(name, is_compared=True).reference(profile)

    def profile(self, name: str, profile: int = 0) -> Profile:
        return self._load(name, is_compared=False).profile(profile)

    def close(self) -> None:
        for engine in self._loaded.values():
            engine.close()

    def _load(self, name: str, *, is_compared: bool) -> FixtureEngine:
        if name not in self:
            pytest.fail(printable(f"There is no engine {name!r}. {suggest(name, self)}"), pytrace=False)
        opened = self._checker.opened
        opened[name] = opened.get(name, False) or is_compared
        if name not in self._loaded:
            self._loaded[name] = FixtureEngine(self._config, name)
        return self._loaded[name]
