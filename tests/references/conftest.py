import pytest

from trtcheck.session.worker import Worker


class LastingWorker(Worker):
    def admit(self, code):
        """It stays for another test's code, which spares a start and with torch several seconds of imports."""


@pytest.fixture(scope="module")
def lasting_worker():
    with LastingWorker() as worker:
        yield worker
