from tests.plugin.conftest import run_inline  # noqa: F401
