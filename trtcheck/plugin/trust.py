"""Keeping pytest from the code in the engine folders, in an untrusted run."""

import os
from pathlib import Path

import pytest

from trtcheck.core import TrtcheckError, files, nearby, one_line
from trtcheck.plugin import options


class ClosedFolders:
    def __init__(self, config: pytest.Config) -> None:
        folders = options.get(config, "engine_dir", config.known_args_namespace)
        try:
            paths = [path for folder in folders if folder.is_dir() for path in files.walk(folder)]
        except (TrtcheckError, OSError) as error:
            raise pytest.UsageError(one_line(str(error))) from None
        # pytest has several ways to a conftest.py, and no hook that keeps it from one.
        for path in paths:
            if path.name.lower() == "conftest.py":
                advice = "Delete it, or read it and run without --trt-untrusted."
                raise pytest.UsageError(one_line(f"{nearby(path)} is code that pytest could run. {advice}"))
        self._paths = set(map(os.path.realpath, paths))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Hides their files, by whichever link pytest comes to them."""
        return os.path.realpath(collection_path) in self._paths or None
