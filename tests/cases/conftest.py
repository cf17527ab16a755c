import pytest

from trtcheck.config.discover import discover
from trtcheck.session.loaded import LoadedEngine


@pytest.fixture
def load(plan, engines, configure):
    def make(model, profile, settings="", **options):
        plan("m", model, profile, **options)
        configure(settings)
        return LoadedEngine(discover([engines])[0])

    return make
