"""Chooses which TensorRT the tests meet: the double in tests/double, or with --gpu the real one."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "tests",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tests")
LIBRARIES = ("torch", "torchvision", "transformers")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the contract and GPU tests on real TensorRT")
    parser.addoption("--bindings", action="store_true", help="run the tests against NVIDIA's real bindings")
    for name in LIBRARIES:
        parser.addoption(f"--{name}", action="store_true", help=f"also run the tests that need {name}")
    parser.addoption("--modelopt", metavar="PYTHON", help="also run the tests that need Model Optimizer, which it has")
    parser.addoption("--browser", action="store_true", help="also run the tests that need Chromium")


def pytest_configure(config):
    if config.getoption("engine_dir", None):
        return
    # The tests start some hundred interpreters. None should compile trtcheck anew, or spin threads that it never uses.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    # Only the tests that ask for these plugins get them.
    os.environ["PYTEST_ADDOPTS"] = "-p no:randomly -p no:rerunfailures -p no:timeout"
    if config.getoption("gpu"):
        from trtcheck.core import LoadError
        from trtcheck.runtimes.device import open_gpu
        from trtcheck.runtimes.tensorrt.library import library

        try:
            open_gpu()
            library()
        except LoadError as error:
            raise pytest.UsageError(f"--gpu: {error}") from None
    else:
        double = str(Path(__file__).parent / "tests" / "double")
        sys.path.insert(0, double)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [double, os.environ.get("PYTHONPATH")]))
        os.environ["TRTCHECK_TENSORRT"] = "tensorrt"


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if any(name in marks and not config.getoption(name) for name in (*LIBRARIES, "modelopt")):
            return False
        if config.getoption("gpu"):
            return bool(marks & {"gpu", "contract"})
        if "browser" in marks:
            return config.getoption("browser")
        return "gpu" not in marks and ("bindings" in marks) == config.getoption("bindings")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = sorted(filter(wanted, items), key=lambda item: not item.get_closest_marker("longest"))
