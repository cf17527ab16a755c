"""Code from an engine folder: naming it, and keeping pytest from it in an untrusted run."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from trtcheck.core import TrtcheckError, files, nearby, one_line
from trtcheck.plugin import options


class Announcer:
    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Not as a header, which -q hides."""
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            for line in self._lines:
                terminal.write_line(one_line(f"trtcheck: {line}"))


def close_folders(config: pytest.Config) -> None:
    """pytest has several ways to a conftest.py, and no hook that keeps it from one."""
    folders = options.get(config, "engine_dir", config.known_args_namespace)
    try:
        paths = [path for folder in folders if folder.is_dir() for path in files.walk(folder)]
    except (TrtcheckError, OSError) as error:
        raise pytest.UsageError(one_line(str(error))) from None
    for path in paths:
        if path.name.lower() == "conftest.py":
            advice = "Delete it, or read it and run without --trt-untrusted."
            raise pytest.UsageError(one_line(f"{nearby(path)} is code that pytest could run. {advice}"))
    config.pluginmanager.register(_Closed(paths), "trtcheck-closed")


class _Closed:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = set(map(os.path.realpath, paths))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """By whichever link pytest comes to it."""
        return os.path.realpath(collection_path) in self._paths or None
