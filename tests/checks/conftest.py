import functools
from importlib import metadata

import pytest

from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.store.writes import Folders

ENTRY_POINTS = functools.cache(metadata.entry_points)


@pytest.fixture(autouse=True)
def entry_points_are_read_once(monkeypatch):
    """No test here installs a package, and each check would read the metadata of every one."""
    monkeypatch.setattr(metadata, "entry_points", ENTRY_POINTS)


@pytest.fixture
def in_order(engines, worker, tmp_path):
    """Runs the named checks, or all that apply, on every profile. They share a suite, as they do under pytest."""

    def run(*names, deadline=None, **options):
        (target,) = discover([engines])
        checks = registry()
        folders = Folders(tmp_path / "golden", tmp_path / "examples", tmp_path / "failures")
        worker.release(target.engine)
        suite = Suite(Session(target, worker), Options(**options, folders=folders, checks=checks))
        names = names or [name for name, check in checks.items() if check.applies_to(target)]
        profiles = range(len(suite.session.description.profiles))
        return {
            (name, index): suite.run(checks[name], index, deadline=deadline) for name in names for index in profiles
        }

    return run
