"""The pytest entry point. Until --engine-dir is given, it imports nothing but pytest."""

import atexit
import contextlib
import gc
from typing import TYPE_CHECKING

import pytest

from trtcheck.plugin import options

if TYPE_CHECKING:
    from trtcheck.session.worker import Worker

pytest_plugins = "trtcheck.plugin.fixtures"
pytest_addoption = options.add_options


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
        from trtcheck.plugin.trust import ClosedFolders

        early_config.pluginmanager.register(ClosedFolders(early_config), "trtcheck-closed")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "trtcheck(engine=PATTERN, profile=INDEX): a check of a TensorRT engine. "
        "On your own test, it narrows the engines and profiles that the trt_ fixtures give.",
    )
    wanted = options.take_check_ids(config)
    if config.getoption("help"):
        return
    if not options.get(config, "engine_dir"):
        options.refuse_without_engines(config, wanted)
        return
    worker = _start_worker(config)
    atexit.register(gc.freeze)  # Python's exit would walk all that the run has imported, for a third of a second.
    from trtcheck.core import TrtcheckError, printable
    from trtcheck.plugin.starting import register

    try:
        register(config, worker, wanted)
    except TrtcheckError as error:
        raise pytest.UsageError(printable(str(error))) from None


def _start_worker(config: pytest.Config) -> "Worker":
    """The first worker imports its libraries while pytest's process imports its own."""
    from trtcheck.core import TrtcheckError
    from trtcheck.session.worker import DEFAULT_TIMEOUT, Process, Worker

    early = None
    # Under xdist the controller needs none, and the others have yet to choose their GPUs.
    if not (config.getoption("tx", None) or hasattr(config, "workerinput")):
        with contextlib.suppress(TrtcheckError):  # The first request will say why.
            early = Process(["trtcheck.session.session", "trtcheck.runtimes.tensorrt.engine"])
            config.add_cleanup(early.close)
    worker = Worker(options.get(config, "trt_timeout") or DEFAULT_TIMEOUT, early)
    config.add_cleanup(worker.close)
    return worker
