"""The user's own inputs, from files."""

import contextlib
import glob
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from trtcheck.cases.polygraphy import read_inputs
from trtcheck.config.settings import Settings, Target
from trtcheck.core import (
    DTYPES,
    Array,
    ConfigError,
    InputError,
    LoadError,
    Profile,
    RecordError,
    Shape,
    Signature,
    dtypes,
    extensions,
    files,
    show_shape,
    size,
    tensors,
    tightest,
)
from trtcheck.core.errors import UnfitError

SUFFIXES = (".npz", ".npy", ".safetensors", ".json")
_NOTES = (".md", ".txt")
_NPY = b"\x93NUMPY"
# NumPy and zipfile raise these for a damaged file. A header is Python source to NumPy.
_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    KeyError,
    TypeError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Sample(Mapping[str, Any]):
    """This is what a user's metric gets: the inputs and whatever else came with them, such as a label."""

    path: Path
    inputs: dict[str, Array]
    entries: dict[str, Any]
    """It has the inputs too."""

    def __getitem__(self, key: str) -> Any:
        return self.inputs[key].copy() if key in self.inputs else self.entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def find_samples(target: Target) -> tuple[list[Path], list[Path]]:
    """Gives the samples, and the files in their folders that are none. `preprocess` takes files of any kind."""
    where = target.where("samples")

    def is_taken(file: Path) -> bool:
        return bool(target.settings.preprocess) or file.suffix.lower() in SUFFIXES

    found, others = [], []
    for pattern in target.settings.samples:
        paths = [Path(name) for name in sorted(glob.glob(pattern, recursive=True))] or [Path(pattern)]  # noqa: PTH207
        inside = [file for path in paths if path.is_dir() for file in files.walk(path)]
        for path in (*paths, *inside):
            if any(map(files.is_dangling, (path, path.parent))):
                raise ConfigError(f"{where}: {path} {files.missing(path)}")
        matched = [path for path in paths if path.is_file()] + list(filter(is_taken, inside))
        if not matched:
            raise ConfigError(f"{where}: no file matches {pattern}. Paths are relative to this file.")
        for path in matched:
            if path.stat().st_size > files.SAMPLE_BYTES:
                raise ConfigError(
                    f"{path}: is over the limit of {size(files.SAMPLE_BYTES)}. Split it into several files."
                )
        found += matched
        others += [file for file in inside if not is_taken(file) and file.suffix.lower() not in _NOTES]
    return list(dict.fromkeys(found)), others


@dataclass(frozen=True)
class SampleReader:
    signature: Signature
    profiles: Sequence[Profile]
    graph: Callable[[], Signature | None] = lambda: None
    """It gives the signature that has the axes' names."""
    takes_extras: bool = False
    is_preprocessed: bool = False
    """One row is then repeated to fill a batch, which is the first axis unless the graph names another."""

    def read_stored(self, path: Path) -> list[dict[str, Array]]:
        """Reads the calls of a golden or a bundle, in the engine's dtypes. One that names a sample is empty."""
        with _naming(path):
            calls = tensors.split(tensors.decode(path.read_bytes(), path))
            return [call and self.sample(path, call).inputs for call in calls]

    def read_own(self, path: Path, settings: Settings) -> list[Sample]:
        """Reads one of the user's files. Arrays that are no input can only be meant for a metric of theirs."""
        if not settings.preprocess:
            return replace(self, takes_extras=any(map(extensions.is_function, settings.metrics))).samples(path)
        reader = replace(self, takes_extras=True, is_preprocessed=True)
        with _naming(path):
            function = extensions.named(settings.preprocess)
            with extensions.blaming(f"{path}: preprocess", ConfigError):
                given = function(path)
            cases = given if isinstance(given, list) else [given]
            return [reader.sample(path, case) for case in cases if case is not None]

    def samples(self, path: Path) -> list[Sample]:
        """Reads a file's cases, in the engine's dtypes. Polygraphy's JSON and trtcheck's own files hold several."""
        with _naming(path):
            files.require_content(path)
            suffix = path.suffix.lower()
            if suffix in (".npz", ".npy"):
                cases = [self._arrays(path)]
            elif suffix == ".safetensors":
                stored = tensors.decode(path.read_bytes(), path)
                is_joined = tensors.is_joined(stored) and set(stored) != set(self.signature.inputs)
                cases = list(filter(None, tensors.split(stored))) if is_joined else [stored]
            elif suffix == ".json":
                files.require_size(path, files.JSON_BYTES)
                cases = read_inputs(path)
            else:
                raise InputError(f"samples end in {', '.join(SUFFIXES)}. Convert the file, or narrow the pattern.")
            if not cases:
                raise InputError("it holds no case. Save it again, or delete it.")
            return [self.sample(path, case) for case in cases]

    def _check_names(self, names: Collection[str]) -> None:
        if not (self.takes_extras and set(self.signature.inputs) <= set(names)):
            self.signature.check_names(map(str, names))

    def _arrays(self, path: Path) -> dict[str, Array]:
        """Goes by the content, as `np.load` does. Headers come first: a small archive can unpack to gigabytes."""
        with path.open("rb") as file:
            if file.peek(len(_NPY)).startswith(_NPY):
                if len(self.signature.inputs) != 1:
                    raise InputError(
                        f"it holds one array, and there are {len(self.signature.inputs)} inputs. Use .npz."
                    )
                (name,) = self.signature.inputs
                self._admit({name: _header(file)})
                return {name: np.load(path, allow_pickle=False)}
            with zipfile.ZipFile(file) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                self._check_names(members)
                self._admit({name: _header(archive.open(member)) for name, member in members.items()})
                return {name: np.lib.format.read_array(archive.open(member)) for name, member in members.items()}

    def _admit(self, headers: dict[str, tuple[Shape, int]]) -> None:
        inputs = self.signature.inputs
        shapes = {name: self._batched(name, headers[name][0]) for name in inputs if not inputs[name].is_shape}
        tightest(self.profiles, shapes)
        if any(name in inputs and count > 16 * math.prod(shape) for name, (shape, count) in headers.items()):
            raise InputError("it holds text or records, and no numbers. Save it as plain arrays.")
        total = sum(count for _, count in headers.values())
        if total > files.SAMPLE_BYTES:
            raise files.OverLimit(f"it unpacks to {size(total)}, and the limit is {size(files.SAMPLE_BYTES)}")

    def sample(self, path: Path, case: Any) -> Sample:
        if not isinstance(case, Mapping):
            if len(self.signature.inputs) > 1:
                raise InputError(f"preprocess gave a {type(case).__name__}. Return a dict of all inputs by name.")
            case = dict.fromkeys(self.signature.inputs, case)
        self._check_names(case)
        inputs = {}
        for name, spec in self.signature.inputs.items():
            array = _converted(dtypes.as_array(case[name]), name, spec.dtype)
            array = array.reshape(self._batched(name, array.shape))
            if self.is_preprocessed and spec.shape and not spec.is_shape and array.shape[:1] == (1,):
                least = min(profile.bounds[name].min[0] for profile in self.profiles)
                array = array.repeat(least or 1, 0)
            inputs[name] = array
        return Sample(path, inputs, {**case, **inputs})

    def _batched(self, name: str, shape: Shape) -> Shape:
        """Adds an axis of 1, if one is missing and there is no doubt that it is the batch."""
        bounds = [profile.bounds[name] for profile in self.profiles]
        if self.signature.inputs[name].is_shape or len(shape) != len(bounds[0].min) - 1:
            return shape
        if self.is_preprocessed:
            bounds = [replace(limit, min=(min(limit.min[0], 1), *limit.min[1:])) for limit in bounds]
        options = [(*shape[:axis], 1, *shape[axis:]) for axis in range(len(shape) + 1)]
        fitting = {option for option in options if any(limit.admits(option) for limit in bounds)}
        if fitting <= {options[0]}:
            return options[0] if fitting else shape
        graph = self.graph()
        spec = graph and graph.inputs.get(name)
        named = {option for axis, option in enumerate(options) if spec and "batch" in spec.dim_name(axis).lower()}
        if not named and self.is_preprocessed and options[0] in fitting:
            return options[0]
        if len(named) != 1:
            raise InputError(
                f"{name!r} has shape {show_shape(shape)}, and it is not clear which axis it lacks. "
                f"Save it with all of them, as {' or '.join(map(show_shape, sorted(fitting)))}."
            )
        return named.pop()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (LoadError, RecordError) as error:
        raise ConfigError(*error.args) from None
    except InputError as error:
        raise (UnfitError if isinstance(error, UnfitError) else ConfigError)(f"{path}: {error}") from None
    except files.OverLimit as error:
        raise ConfigError(f"{path}: is not read, since {error}. Split it into several files.") from None
    except _DAMAGE as error:
        raise ConfigError(f"{path}: this sample cannot be read ({error}). Save it again as plain arrays.") from None


def _header(file: IO[bytes]) -> tuple[Shape, int]:
    """Reads an array's shape and its size in bytes."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, math.prod(shape) * dtype.itemsize


def _converted(array: Array, name: str, dtype: str) -> Array:
    """Floats may be rounded to the engine's dtype; nothing else may change a value."""
    wanted = DTYPES[dtype]
    if array.dtype == wanted.numpy:
        return dtypes.dense(array)
    if array.dtype.kind in "biuf" or dtypes.is_float(array):
        with np.errstate(all="ignore"):
            result = array.astype(wanted.numpy, order="C")
            same = np.isfinite(result) == np.isfinite(array) if wanted.is_float else result == array
        if same.all():
            return result
    raise InputError(f"{name!r} is {array.dtype}, with values that {dtype} cannot hold. Save it as {dtype}.")
