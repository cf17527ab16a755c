"""Users' own code: modules that a configuration names, and checks and metrics that a package names as entry points."""

import functools
import importlib
import importlib.util
import pkgutil
import re
import site
import sys
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from trtcheck.core import files
from trtcheck.core.calls import Finding, Verdict
from trtcheck.core.errors import ConfigError, Fatal, LoadError, TrtcheckError, suggest

T = TypeVar("T")
_LIBRARY = re.compile(rf"^<|^{re.escape(str(Path(__file__).parents[1]))}\W|\Wtorch\W|contextlib.py$")


FILES_USED: set[str] = set()
"""A user's code has opened or run these in this process."""
_RUNNING: list[str] = []


class _Siblings:
    """This import hook gives a user's file the modules beside it, although another folder has their namesakes."""

    def __init__(self) -> None:
        self._specs: Mapping[str, ModuleSpec] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return self._specs.get(name)

    def use(self, folder: str) -> None:
        if self._specs is _modules_in(folder):
            return
        self._specs = _modules_in(folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        loaded = {name: getattr(sys.modules.get(name), "__file__", None) for name in self._specs}
        namesakes = {name for name, spec in self._specs.items() if loaded[name] != spec.origin}
        for name in [name for name in sys.modules if name.partition(".")[0] in namesakes]:
            del sys.modules[name]


_SIBLINGS = _Siblings()


@functools.cache
def _modules_in(folder: str) -> dict[str, ModuleSpec]:
    """Leaves out those that would hide a library."""
    sys.path.append(folder)  # For packages with no __init__.py, and for the processes that the code starts.
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    names = {module.name for module in pkgutil.iter_modules([folder])} - {*sys.stdlib_module_names, "__main__"}
    specs = (PathFinder.find_spec(name, [folder]) for name in names if not PathFinder.find_spec(name, libraries))
    return {spec.name: spec for spec in specs if spec}


def import_code(name: str) -> ModuleType:
    """Imports a module by its name or its path. Call it before each use, since a function may import too."""
    _watch_files()
    if not name.endswith(".py"):
        return importlib.import_module(name)
    _SIBLINGS.use(str(Path(name).parent))
    return _import_file(name)


@functools.cache
def _watch_files() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _RUNNING and event in ("open", "exec"):
            name = getattr(arguments[0], "co_filename", arguments[0])
            if isinstance(name, str | Path) and not str(name).startswith("<"):
                FILES_USED.add(str(Path(name).absolute()))

    sys.addaudithook(note)


@functools.cache
def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_trtcheck_{uuid.uuid4().hex}_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_function(text: str | Path) -> bool:
    """Tells whether it has the form `file.py:name` or `package.module:name`."""
    return bool(re.fullmatch(r"(.*\.py|[\w.]+):\w+", str(text), re.DOTALL))


def named(text: str) -> Any:
    """Gives what `file.py:name` or `module:name` stands for."""
    module, _, name = text.rpartition(":")
    if module.endswith(".py") and not Path(module).is_file():
        raise LoadError(f"{module}: {files.missing(Path(module))}")
    with blaming(f"Importing {module}", LoadError):
        code = import_code(module)
    if not hasattr(code, name):
        raise LoadError(f"{module} has no {name!r}. {suggest(name, (key for key in vars(code) if key[0] != '_'))}")
    return getattr(code, name)


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Makes importing a module fail, unless it is imported already."""
    is_new = module not in sys.modules
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_new:
            del sys.modules[module]


def installed(group: str, built_in: Collection[str]) -> dict[str, metadata.EntryPoint]:
    found: dict[str, metadata.EntryPoint] = {}
    for entry in sorted(metadata.entry_points(group=group), key=lambda entry: entry.name):
        if not entry.name.isidentifier():
            raise _unusable(entry, "its name may have only letters, digits and underscores")
        if entry.name in built_in:
            raise _unusable(entry, "trtcheck has that name")
        if entry.name in found:
            raise _unusable(entry, f"{_package(found[entry.name])} has that name")
        found[entry.name] = entry
    return found


def create(entry: metadata.EntryPoint, base: type[T]) -> T:
    try:
        kind = entry.load()
        made = kind() if isinstance(kind, type) else None
    except Exception as error:
        raise _unusable(entry, f"{type(error).__name__}: {error}") from None
    if not isinstance(made, base):
        raise _unusable(entry, f"it is no subclass of trtcheck.{base.__name__}")
    return made


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def _unusable(entry: metadata.EntryPoint, cause: str) -> ConfigError:
    return ConfigError(
        f"The {entry.group} entry point `{entry.name} = {entry.value}` cannot be used: {cause}. "
        f"Correct or uninstall {_package(entry)}."
    )


@contextmanager
def blaming(extension: str, kind: type[TrtcheckError] = TrtcheckError) -> Iterator[None]:
    """Puts an exception down to the user's code, and not to the engine or to trtcheck."""
    _RUNNING.append(extension)
    try:
        yield
    except (TrtcheckError, Fatal, KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # pytest.fail and sys.exit raise no Exception.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _LIBRARY.search(frame.filename)]
        places = (f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-4:])
        raise kind(f"{extension} raised {type(error).__name__}: {error}", *places) from None
    finally:
        _RUNNING.pop()


def verdict_of(extension: str, function: Callable[..., object], *arguments: object) -> Verdict:
    """A user's function passes by returning nothing, and fails by a Verdict or an assertion."""
    with blaming(extension):
        try:
            answer = function(*arguments)
        except AssertionError as error:
            source = traceback.extract_tb(error.__traceback__)[-1].line or "assert"
            summary, *rest = [line.strip() for line in str(error).splitlines() if line.strip()] or [source]
            return Verdict([Finding("assertion", "", summary, log=tuple(rest[:8]))])
    if answer is not None and not (isinstance(answer, Verdict) and isinstance(answer.findings, list)):
        what = f"Verdict({answer.findings!r})" if isinstance(answer, Verdict) else type(answer).__name__
        raise TrtcheckError(f"{extension} returned {what}. Return None or Verdict.wrong(output, why), or assert.")
    return answer or Verdict()
