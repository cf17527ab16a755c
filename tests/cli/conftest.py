import pytest

from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.store.writes import Folders, perform


@pytest.fixture
def outcomes(worker, tmp_path):
    """Runs the named checks, or else all, on the one engine of a folder that `build` has written."""

    def run(folder, *names, examples=4, **options):
        (target,) = discover([tmp_path / folder])
        folders = Folders(tmp_path / "golden", tmp_path / ".trtcheck/examples", tmp_path / "failures")
        worker.release(target.engine)
        checks = registry()
        options = Options(seed=1, examples=examples, folders=folders, checks=checks, **options)
        suite = Suite(Session(target, worker), options)
        found = {}
        for name in names or [name for name in checks if checks[name].applies_to(target)]:
            done = suite.run(checks[name], 0)
            for write in done.writes:
                perform(write, folders)
            found[name] = done.result.outcome
        return found

    return run
