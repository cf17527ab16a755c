"""trtcheck doctor"""

import argparse
import contextlib
import platform
from importlib import metadata

from trtcheck.cli.common import say, show
from trtcheck.core import LoadError, __version__
from trtcheck.runtimes.device import monitor, open_gpu
from trtcheck.runtimes.tensorrt.library import library

# The packages of each pair install the same module.
_RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("tensorrt-cu12", "tensorrt-cu13"))


def arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _installed(*packages: str) -> list[str]:
    found = []
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def _tensorrt() -> str:
    return library().version


def _gpu() -> str:
    name = open_gpu().name
    from trtcheck.runtimes.device.driver import mismatch

    found = ", ".join([name, *map(" ".join, monitor.versions().items())])
    if problem := mismatch():
        raise LoadError(f"{found}: {problem}")
    return found


def _reference() -> str:
    from trtcheck.runtimes import ort
    from trtcheck.runtimes.cuda_provider import problem

    return f"{ort.label(ort.CPU)}. No CUDA provider: {problem()}" if problem() else ort.label(ort.CUDA)


def run(args: argparse.Namespace) -> int:
    libraries = _installed(
        "pytest", "hypothesis", "pytest-xdist", "numpy", "onnx", "polygraphy", "cuda-bindings", "torch"
    )
    say(f"trtcheck   {__version__}, on Python {platform.python_version()}", f"libraries  {', '.join(libraries)}")
    unusable = set()
    for name, probe in (("TensorRT", _tensorrt), ("GPU", _gpu), ("reference", _reference)):
        try:
            say(f"{name:<10} {probe()}")
        except LoadError as error:
            unusable.add(name)
            show(f"{name:<10} not usable: {error}")
    for rivals in _RIVALS:
        if len(_installed(*rivals)) > 1:
            say(
                f"{' and '.join(rivals)} overwrite each other's files. Uninstall both, then install one. "
                "If one is the system's, outside this virtual environment, uninstall only the other."
            )
    if "reference" in unusable:
        say("Nothing can be checked against an ONNX file here.")
        return 1
    say("Only ONNX candidates can be checked here." if unusable else "Plans and ONNX candidates can be checked here.")
    return 0
