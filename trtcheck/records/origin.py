"""`<golden folder>/<engine>/origin.json`: which engine of that name the golden and the baselines were recorded from."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core.errors import RecordError
from trtcheck.records import golden, storage
from trtcheck.records.folder import Folder
from trtcheck.records.formats import Format


@dataclass(frozen=True)
class Origin:
    path: str
    """Of the engine, from the golden folder."""
    engine_sha256: str
    onnx_sha256: str | None
    precision: str


FORMAT = Format("origin", Origin, {Origin: "path engine_sha256 onnx_sha256 precision"})


def _path_of(root: Path, engine: str) -> Path:
    return golden.folder_of(root, engine) / "origin.json"


def read(root: Path, engine: str) -> Origin | None:
    return FORMAT.read_unless_damaged(_path_of(root, engine))


def place_of(root: Path, engine: str, home: Path | None = None) -> Path | None:
    """Where the engine lay, if that is known. `home` is the golden folder, of which `root` may be a copy."""
    with contextlib.suppress(RecordError, OSError):
        if origin := read(root, engine):
            return Path(os.path.abspath((home or root) / origin.path))  # noqa: PTH100
    return None


def under_recorded_names(targets: Sequence[Target], root: Path, home: Path | None = None) -> list[Target]:
    """An engine keeps the name of its golden, although a namesake has come or a wider folder is searched."""
    taken = {storage.safe_name(target.name).casefold() for target in targets}
    spare = (
        path.parent.name for path in sorted(root.glob("*/origin.json")) if path.parent.name.casefold() not in taken
    )
    recorded = {place_of(root, name, home): name for name in spare}

    def named(target: Target) -> Target:
        is_settled = target.settings.engine or golden.folder_of(root, target.name).exists()
        return target if is_settled else replace(target, name=recorded.get(target.engine, target.name))

    return list(map(named, targets))


def write(root: Path, engine: str, origin: Origin) -> None:
    Folder(root, FORMAT.wrote).write({str(_path_of(Path(), engine)): FORMAT.encode(origin)})
