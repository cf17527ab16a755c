"""Finding TensorRT, hearing its logger and loading its plugins."""

import ctypes
import functools
import importlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtcheck.core import LoadError, TrtcheckError
from trtcheck.core.extensions import import_code

MODULES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
RTX = "tensorrt_rtx"
CHOICE = "TRTCHECK_TENSORRT"
LOG = logging.getLogger("trtcheck.tensorrt")
LOG.addHandler(logging.NullHandler())


class Library:
    """Holds one TensorRT module with its logger. TensorRT keeps the first logger it is given for good."""

    def __init__(self, name: str) -> None:
        self.trt: Any = importlib.import_module(name)
        if not getattr(self.trt, "__file__", None):  # A folder of that name, not the package.
            raise ModuleNotFoundError(name=name)
        self.name = name
        self.is_rtx = name == RTX
        self.version = f"{MODULES[name]} {self.trt.__version__}"
        if not self.is_rtx and int(self.trt.__version__.split(".")[0]) < 10:
            raise LoadError(f"{self.version} is too old. Install TensorRT 10 or later.")
        self._numbers = itertools.count()
        self._lines: deque[tuple[int, str]] = deque(maxlen=200)
        self.logger = self.implement("ILogger", log=self._log)
        if not self.trt.init_libnvinfer_plugins(self.logger, ""):
            raise LoadError(f"{self.version} could not register its standard plugins. Reinstall it.")

    def implement(self, interface: str, **methods: Callable[..., object]) -> Any:
        """Gives an object that TensorRT can call back. The bindings only print an exception in one of its methods."""
        members = {name: staticmethod(method) for name, method in methods.items()}
        return type(interface, (getattr(self.trt, interface),), members)()

    def _log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(self.trt.ILogger.Severity.WARNING):
            self._lines.append((next(self._numbers), message.strip()))
            LOG.warning("%s", message.strip())

    def log_position(self) -> int:
        return next(self._numbers)

    def logged_since(self, position: int) -> list[str]:
        """Gives the first few warnings and errors, as the details of an error."""
        lines = dict.fromkeys(f"TensorRT: {line}" for number, line in list(self._lines) if number > position)
        return list(lines)[:8]

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Adds to an error what TensorRT logged meanwhile, since its calls only return False or None."""
        start = self.log_position()
        try:
            yield
        except TrtcheckError as error:
            error.args = (*error.args, *self.logged_since(start))[:9]
            raise


@functools.cache
def load_plugin(plugin: str) -> None:
    """Loads a shared library, a Python file or an importable module, once for the process."""
    try:
        if not is_shared_library(plugin):
            import_code(plugin)
            return
        handle = ctypes.CDLL(plugin, mode=ctypes.RTLD_GLOBAL)
        # Older libraries register as they load; newer ones wait for the registry to ask them.
        if hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators"):
            registry = library().trt.get_plugin_registry()
            if registry.load_library(plugin) is None:
                # Also the answer for a library that does both. A real lack shows when the plan loads.
                LOG.warning("The plugin registry took nothing new from %s", plugin)
    except Exception as error:
        raise LoadError(
            f"The plugin {plugin} cannot be loaded: {type(error).__name__}: {error}. "
            "Check its path, and that it was built for this TensorRT."
        ) from error


def is_shared_library(plugin: str) -> bool:
    return bool({".so", ".dll"} & set(Path(plugin.lower()).suffixes))


@functools.cache
def library() -> Library:
    """Gives the installed TensorRT: mainline before RTX, unless the environment chooses."""
    chosen = os.environ.get(CHOICE)
    if chosen and chosen not in MODULES:
        raise LoadError(f"{CHOICE} is {chosen!r}. Set it to {' or '.join(MODULES)}, or unset it.")
    problems = []
    for name in [chosen] if chosen else MODULES:
        try:
            return Library(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                problems.append(f"`import {name}` fails: {error}")
    if problems:
        raise LoadError(f"TensorRT is installed but unusable: {'; '.join(problems)}. Reinstall it.")
    raise LoadError(
        "TensorRT is not installed. Install the version that built the engines: tensorrt-cu12, tensorrt-cu13 or "
        "tensorrt-rtx. If the system has it, as on Jetson, make the virtual environment with --system-site-packages."
    )
