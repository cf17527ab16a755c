import pytest

from benchmarks.running import first_failure
from trtcheck.config.discover import discover
from trtcheck.session.runner import Runner


@pytest.fixture
def first_finding(engines):
    """Makes the calls of `accuracy` in this process, up to one that fails. Nothing is shrunk, explained or bundled."""

    def run():
        with Runner(discover([engines])[0]) as runner:
            call = first_failure(runner, examples=4)
        assert call, "every case has passed"
        return call.verdict.findings[0]

    return run
