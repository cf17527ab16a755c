"""An engine loaded in pytest's own process, for the fixtures."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from trtcheck.core.errors import TrtcheckError
from trtcheck.core.protocols import Closing
from trtcheck.core.specs import Description, Profile
from trtcheck.core.text import printable
from trtcheck.execution.station import Station
from trtcheck.plugin.checks import CHECKER
from trtcheck.references.onnx import Reference


@contextmanager
def _plainly() -> Iterator[None]:
    try:
        yield
    except TrtcheckError as error:
        raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None


class Loaded(Closing):
    def __init__(self, config: pytest.Config, name: str) -> None:
        self._checker = config.stash[CHECKER]
        self._target = self._checker.targets[name]
        with _plainly():
            # A plan that has just crashed the worker would take pytest with it.
            if not isinstance(described := self._checker.describe(self._target), Description):
                raise described
            self._station = Station(self._target, lambda stage: None)
        self.runtime = self._station.runtime

    def profile(self, index: int) -> Profile:
        with _plainly():
            return dataclasses.replace(self.runtime.profiles[index], space=self._station.survey(index).space)

    def reference_for(self, index: int) -> Reference:
        with _plainly():
            if not (reference := self._station.reference):
                if self._target.ambiguous or self._checker.options.strict:
                    raise TrtcheckError(self._target.no_reference)
                pytest.skip(printable(self._target.no_reference))
            reference._judge.pooled = self._station.survey(index).pooled
        return reference

    def close(self) -> None:
        self._station.close()
