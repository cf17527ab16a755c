"""The fixtures for users' own tests. They run in pytest's process, not in the worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trtcheck.core import Profile
    from trtcheck.plugin.own_tests import FixtureEngine, FixtureEngines
    from trtcheck.runtimes.protocols import Context, Runtime

# Hypothesis objects to fixtures that last for one test.
_module_fixture = pytest.fixture(scope="module")


@_module_fixture
def _trt_engine_name(request: pytest.FixtureRequest) -> Iterator[FixtureEngine]:
    if not hasattr(request, "param"):
        pytest.skip("needs --engine-dir")
    from trtcheck.plugin.own_tests import FixtureEngine

    with FixtureEngine(request.config, request.param) as loaded:
        yield loaded


@_module_fixture
def _trt_profile_index(request: pytest.FixtureRequest) -> int:
    return getattr(request, "param", 0)


@_module_fixture
def trt_engine(_trt_engine_name: FixtureEngine) -> Runtime:
    """Gives each engine in turn, loaded."""
    return _trt_engine_name.runtime


@_module_fixture
def trt_engines(pytestconfig: pytest.Config) -> Iterator[FixtureEngines]:
    """Gives every engine by its name, for a test of several together. Each is loaded when it is first asked for."""
    if not pytestconfig.pluginmanager.has_plugin("trtcheck-checker"):
        pytest.skip("needs --engine-dir")
    from trtcheck.plugin.own_tests import FixtureEngines

    with FixtureEngines(pytestconfig) as engines:
        yield engines


@_module_fixture
def trt_profile(_trt_engine_name: FixtureEngine, _trt_profile_index: int) -> Profile:
    """Gives each profile of each engine in turn. Pass it to `trtcheck.inputs`."""
    return _trt_engine_name.profile(_trt_profile_index)


@_module_fixture
def trt_runner(trt_engine: Runtime, _trt_profile_index: int) -> Iterator[Context]:
    """Gives a context of the engine, set to the profile."""
    with closing(trt_engine.context(_trt_profile_index)) as context:
        yield context


@_module_fixture
def trt_reference(_trt_engine_name: FixtureEngine, _trt_profile_index: int) -> Any:
    """Gives the engine's reference. Pass it to `trtcheck.assert_matches`."""
    return _trt_engine_name.reference(_trt_profile_index)
