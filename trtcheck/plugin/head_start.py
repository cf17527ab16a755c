"""The first worker imports its libraries while pytest's process imports its own."""

import contextlib

import pytest

from trtcheck.core import TrtcheckError
from trtcheck.session.worker import Process

PROCESS = pytest.StashKey[Process]()


def begin(config: pytest.Config) -> None:
    """Under xdist the controller needs none, and the others have yet to choose their GPUs."""
    if not (config.getoption("tx", None) or hasattr(config, "workerinput")):
        with contextlib.suppress(TrtcheckError):  # The first request will say why.
            config.stash[PROCESS] = Process(["trtcheck.session.session", "trtcheck.runtimes.tensorrt.engine"])
            config.add_cleanup(config.stash[PROCESS].close)
