"""The pytest entry point. Until --engine-dir is given, it imports nothing but pytest."""

import atexit
import gc

import pytest

from trtcheck.plugin import ids, options
from trtcheck.plugin.fixtures import (  # noqa: F401
    _trt_engine_name,
    _trt_profile_index,
    trt_engine,
    trt_engines,
    trt_profile,
    trt_reference,
    trt_runner,
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This comes before any conftest.py is run, and before most usage errors, which must leave no old report."""
    if folder := options.report_folder(early_config):
        from trtcheck.core import RecordError
        from trtcheck.report.written import clear

        try:
            clear(folder)
        except (RecordError, OSError) as error:
            raise pytest.UsageError(f"--trt-report: {error}") from None
    if options.get(early_config, "trt_untrusted", early_config.known_args_namespace):
        from trtcheck.plugin import trust

        trust.close_folders(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "trtcheck(engine=PATTERN, profile=INDEX): a check of a TensorRT engine. "
        "On your own test, it narrows the engines and profiles that the trt_ fixtures give.",
    )
    wanted = ids.take_from_arguments(config)
    if options.wants_a_run(config):
        from trtcheck.plugin import head_start

        head_start.begin(config)
        atexit.register(gc.freeze)  # Python's exit would walk all that the run has imported, for a third of a second.
        from trtcheck.plugin.starting import register

        register(config, wanted)
    elif wanted and not config.getoption("help"):
        raise pytest.UsageError(f"{wanted[0]} is a check of an engine. Add --engine-dir=DIR.")
