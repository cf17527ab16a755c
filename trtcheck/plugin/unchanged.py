"""--trt-changed: what an engine's last full pass has depended on, and whether all of that is still the same."""

import contextlib
import functools
import os
import site
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from trtcheck import references
from trtcheck.cases.samples import find_samples
from trtcheck.checks.run import Options
from trtcheck.config.settings import CONFIG_NAME, Target, file_of
from trtcheck.core import TrtcheckError, files, nearby
from trtcheck.core.extensions import FILES_USED, is_function
from trtcheck.runtimes.device import monitor, open_gpu
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.session.runner import Runner
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import examples, goldens, writes
from trtcheck.store.storage import sha256

_VARIABLES = ("TRTCHECK_", "TRT_", "NVIDIA_TF32", "CUDA_MODULE", "CUBLAS", "ORT_", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class LastPass:
    profiles: int
    settings: str
    """This is the hash of the settings, the options, the installed packages and the names of the engine's files."""
    device: str
    files: dict[str, tuple[str, str]]
    """Each has its status and its hash. While the status is the same, the file is not read again."""
    folders: dict[str, str]
    """A user's code has looked into these, and might take up a file that is added. Each has the hash of its names."""


class Passes:
    def __init__(self, options: Options, worker: Worker, timeout: float | None, targets: Iterable[Target]) -> None:
        self._options, self._worker, self._timeout = options, worker, timeout
        self._models = {path for target in targets for path in (target.engine, *target.sources)}
        self._start = time.time_ns()
        self._device: str | None = None

    @functools.cached_property
    def _packages(self) -> str:
        """A package's list of files tells even two commits of one version apart."""
        folders = dict.fromkeys(Path(folder).absolute() for folder in sys.path)
        lists = ("*.dist-info/RECORD", "*.egg-info/PKG-INFO")
        return files.digest(sorted(path for folder in folders for pattern in lists for path in folder.glob(pattern)))

    def last(self, target: Target) -> LastPass | None:
        """Gives it if nothing but the device can have changed since. Every host agrees on that."""
        last = examples.recall(LastPass, self._options.folders.examples, _key(target.name))
        with contextlib.suppress(TrtcheckError, OSError):
            if last and last.settings == self._settings(target) and last.folders == _listings(last.folders):
                paths = ((Path(name), *then) for name, then in last.files.items())
                if all(_status(path) == status or files.digest([path]) == digest for path, status, digest in paths):
                    return last
        return None

    def device(self, target: Target) -> str:
        if target.is_candidate:
            return ""
        self._device = self._device or self._worker.request(target.engine, _device)
        return self._device

    def note(self, session: Session) -> writes.Write | None:
        """Gives what to store if the engine passes. There is nothing in any doubt, as if a file has been written to."""
        target = session.target
        # A function may read its weights from anywhere.
        if is_function(target.reference or ""):
            return None
        with contextlib.suppress(TrtcheckError, OSError):
            used, folders = session.perform(_files_in_use)
            paths = {*self._files(session.given), *filter(Path.is_file, _own(_modules())), *used}
            stamps = {nearby(path): (_status(path), files.digest([path])) for path in paths - {target.engine}}
            stamps[nearby(target.engine)] = _status(target.engine), session.engine_digest
            if all(path.stat().st_mtime_ns < self._start for path in paths):
                profiles = len(session.description.profiles)
                last = LastPass(
                    profiles, self._settings(session.given), self.device(target), stamps, _listings(folders)
                )
                return writes.example(_key(target.name), asdict(last))
        return None

    def _files(self, target: Target) -> list[Path]:
        """A module or a library that goes by its name is no file here, which raises OSError later."""
        settings = target.settings
        folders = [goldens.folder_of(self._options.folders.golden, target.name), target.pinned]
        found = [path for folder in folders if folder.is_dir() for path in files.walk(folder)]
        # Code may read the files that lie beside it, also in ways that Python does not see.
        for folder in {Path(file_of(text)).parent for text in settings.companions if is_function(text)}:
            beside = (path for path in folder.iterdir() if path.is_file() and path.name != CONFIG_NAME)
            found += (path for path in beside if path not in self._models)
        if settings.build.trtexec and Path(settings.build.trtexec).is_absolute():
            found.append(Path(settings.build.trtexec))
        return sorted({*map(Path, target.paths), *find_samples(target)[0], *found})

    def _settings(self, target: Target) -> str:
        options = self._options
        variables = sorted(entry for entry in os.environ.items() if entry[0].startswith(_VARIABLES))
        own = target, self._files(target), options.examples, options.strict, self._timeout, list(options.checks)
        text = ascii((own, self._packages, variables, sys.version))
        return sha256(text.replace(str(Path.cwd()), ".").encode())  # Another runner has another folder.


def forget(engine: str) -> writes.Write:
    return writes.example(_key(engine), None)


def _key(engine: str) -> str:
    return f"last pass {engine}"


def _status(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _listings(folders: Iterable[str]) -> dict[str, str]:
    names = {folder: sorted(path.name for path in Path(folder).glob("*") if path.is_file()) for folder in folders}
    return {folder: sha256(ascii(own).encode()) for folder, own in names.items()}


def _device() -> str:
    return f"{open_gpu().name} {library().version} {monitor.versions()}"


def _modules() -> list[str | None]:
    return [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]


def _own(names: Iterable[str | None]) -> list[Path]:
    """Leaves out the files of Python, of installed packages and of the system."""
    installed = (os.path.dirname(os.__file__), site.getusersitepackages(), *site.getsitepackages())  # noqa: PTH120
    paths = (Path(name) for name in names if name and not name.startswith((*installed, "/proc/", "/sys/")))
    return [path for path in paths if path.parent.name != "__pycache__"]


def _files_in_use(runner: Runner) -> tuple[list[Path], set[str]]:
    """An ONNX file may keep its weights in other files, and a user's function or metric may import or read others.

    Also gives the folders in which such a function has opened a file, or has tried to.
    """
    target = runner.target
    models = (Path(path) for path in target.paths if path.lower().endswith(".onnx"))
    paths = [part for path in models for part in references.files_of(path)]
    if not (target.code or target.settings.outputs):
        return paths, set()
    paths += filter(Path.is_file, _own([*_modules(), *FILES_USED]))
    folders = {path.parent for path in _own(FILES_USED)} - {Path(tempfile.gettempdir())}
    return paths, set(map(nearby, folders))
