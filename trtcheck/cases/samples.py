"""The user's own inputs, from files."""

import glob
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtcheck.core import DTYPES, Array, Signature, dtypes, files, tensors
from trtcheck.core.errors import ConfigError, InputError, LoadError, RecordError

SUFFIXES = (".npz", ".npy", ".safetensors", ".json")


def find_samples(patterns: Sequence[str], where: str) -> list[Path]:
    found: dict[Path, None] = {}
    for pattern in patterns:
        paths = [Path(name) for name in sorted(glob.glob(pattern, recursive=True))] or [Path(pattern)]  # noqa: PTH207
        children = (file for path in paths if path.is_dir() for file in sorted(path.iterdir()))
        inside = [file for file in children if file.suffix.lower() in SUFFIXES]
        if not (matched := [path for path in (*paths, *inside) if path.is_file()]):
            raise ConfigError(f"{where}: no file matches {pattern}. Paths are relative to this file.")
        found.update(dict.fromkeys(matched))
    return list(found)


def read_samples(path: Path, signature: Signature) -> list[dict[str, Array]]:
    """The cases in the file, in the engine's dtypes. Polygraphy's JSON and trtcheck's own files hold several."""
    try:
        files.require_content(path)
        cases = _read(path, signature)
        for case in cases:
            signature.check_names(case)
        return [
            {name: _converted(case[name], name, spec.dtype) for name, spec in signature.inputs.items()}
            for case in cases
        ]
    except (LoadError, RecordError) as error:
        raise ConfigError(str(error)) from None
    except InputError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (ValueError, OSError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path}: this sample cannot be read ({error}). Save it again as plain arrays.") from None


def _read(path: Path, signature: Signature) -> list[dict[str, Array]]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return [dict(archive)]
    if suffix == ".npy":
        if len(signature.inputs) != 1:
            raise InputError(f"a .npy file holds one array, and there are {len(signature.inputs)} inputs. Use .npz.")
        return [{next(iter(signature.inputs)): np.load(path, allow_pickle=False)}]
    if suffix == ".safetensors":
        stored = tensors.decode(path.read_bytes(), path)
        return tensors.split(stored) if tensors.is_joined(stored) and set(stored) != set(signature.inputs) else [stored]
    if suffix == ".json":
        from trtcheck.cases.polygraphy import read_inputs

        return read_inputs(path)
    raise InputError(f"samples end in {', '.join(SUFFIXES)}. Convert the file, or narrow the pattern.")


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
