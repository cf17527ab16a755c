"""The pytest entry point. Until --engine-dir is given, it imports nothing but pytest."""

import pytest

from trtcheck.plugin import options
from trtcheck.plugin.fixtures import (  # noqa: F401
    _trt_engine_name,
    _trt_profile_index,
    trt_engine,
    trt_profile,
    trt_reference,
    trt_runner,
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "trtcheck(engine=PATTERN, profile=INDEX): a check of a TensorRT engine. "
        "On your own test, it narrows the engines and profiles that the trt_ fixtures give.",
    )
    if options.wants_a_run(config):
        from trtcheck.plugin.session import register

        register(config)
