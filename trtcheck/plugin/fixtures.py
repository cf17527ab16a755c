"""The fixtures for users' own tests. They run in pytest's process, not in the worker.

They last for a module, since Hypothesis objects to fixtures that last for one test.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trtcheck.core import Profile
    from trtcheck.plugin.engines import FixtureEngine, FixtureEngines
    from trtcheck.runtimes.protocols import Context, Runtime


@pytest.fixture(scope="module")
def _trt_engine_name(request: pytest.FixtureRequest) -> Iterator[FixtureEngine]:
    if not hasattr(request, "param"):
        pytest.skip("needs --engine-dir")
    from trtcheck.plugin.engines import FixtureEngine

    with FixtureEngine(request.config, request.param) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def _trt_profile_index(request: pytest.FixtureRequest) -> int:
    return int(getattr(request, "param", 0))


@pytest.fixture(scope="module")
def trt_engine(_trt_engine_name: FixtureEngine) -> Runtime:
    """Each engine in turn, loaded."""
    return _trt_engine_name.runtime


@pytest.fixture(scope="module")
def trt_engines(pytestconfig: pytest.Config) -> Iterator[FixtureEngines]:
    """Every engine by its name, for a test of several together. Each is loaded when it is first asked for."""
    if not pytestconfig.pluginmanager.has_plugin("trtcheck-checker"):
        pytest.skip("needs --engine-dir")
    from trtcheck.plugin.engines import FixtureEngines

    with FixtureEngines(pytestconfig) as engines:
        yield engines


@pytest.fixture(scope="module")
def trt_profile(_trt_engine_name: FixtureEngine, _trt_profile_index: int) -> Profile:
    """Each profile of each engine in turn. Pass it to `trtcheck.inputs`."""
    return _trt_engine_name.profile(_trt_profile_index)


@pytest.fixture(scope="module")
def trt_runner(trt_engine: Runtime, _trt_profile_index: int) -> Iterator[Context]:
    """A context of the engine, set to the profile."""
    with closing(trt_engine.context(_trt_profile_index)) as context:
        yield context


@pytest.fixture(scope="module")
def trt_reference(_trt_engine_name: FixtureEngine, _trt_profile_index: int) -> Any:
    """The engine's reference. Pass it to `trtcheck.assert_matches`."""
    return _trt_engine_name.reference(_trt_profile_index)
