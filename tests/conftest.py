import onnx
import pytest

from tests.plans import double_plan, real_plan


@pytest.fixture
def engines(tmp_path):
    folder = tmp_path / "engines"
    folder.mkdir()
    return folder


@pytest.fixture
def plan(engines, pytestconfig):
    """Writes NAME.engine and, unless `reference` is None, NAME.onnx. The plan is real under --gpu."""

    def write(name, model, *profiles, reference=True, **options):
        path = engines / f"{name}.engine"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            (real_plan if pytestconfig.getoption("gpu") else double_plan)(model, profiles, **options)
        )
        if reference is not None:
            onnx.save(model if reference is True else reference, path.with_suffix(".onnx"))
        return path

    return write
