"""Which engine a folder of goldens was recorded from, in its origin.json, and which engines have vanished since."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core import RecordError, TrtcheckError
from trtcheck.store import goldens
from trtcheck.store.folder import Folder
from trtcheck.store.goldens import Golden
from trtcheck.store.storage import Format, safe_name


@dataclass(frozen=True)
class Origin:
    path: str
    """It leads from the golden folder to the engine."""
    engine_sha256: str
    onnx_sha256: str | None
    precision: str


FORMAT = Format("origin", Origin, {Origin: "path engine_sha256 onnx_sha256 precision"})


def _path_of(root: Path, engine: str) -> Path:
    return goldens.folder_of(root, engine) / "origin.json"


def read(root: Path, engine: str) -> Origin | None:
    return FORMAT.read_unless_damaged(_path_of(root, engine))


def _place_of(root: Path, engine: str, home: Path | None) -> Path | None:
    """Gives where the engine lay, if that is known. `home` is the golden folder, of which `root` may be a copy."""
    with contextlib.suppress(RecordError, OSError):
        if origin := read(root, engine):
            return Path(os.path.abspath((home or root) / origin.path))  # noqa: PTH100
    return None


def under_recorded_names(targets: Sequence[Target], root: Path, home: Path | None = None) -> list[Target]:
    """An engine keeps the name of its golden, although a namesake has come or a wider folder is searched."""
    taken = {safe_name(target.name).casefold() for target in targets}
    names = [path.parent.name for path in sorted(root.glob("*/origin.json"))]
    spare = {_place_of(root, name, home): name for name in names if name.casefold() not in taken}
    named = []
    for target in targets:
        if target.engine in spare and not target.settings.engine and not goldens.folder_of(root, target.name).exists():
            target = replace(target, name=spare[target.engine])
        named.append(target)
    return named


def write(root: Path, engine: str, origin: bytes) -> None:
    Folder(root, FORMAT.wrote).write({str(_path_of(Path(), engine)): origin})


def vanished(
    root: Path, targets: Mapping[str, Target], folders: Sequence[Path], home: Path | None = None
) -> dict[str, TrtcheckError]:
    """Gives an error for each golden whose engine is gone, unless it is from another engine folder or one above."""
    recorded = goldens.recorded(root)
    present = set(targets) | set(map(safe_name, targets))
    ours = {golden.folder for name, golden in recorded.items() if name in present and isinstance(golden, Golden)}
    ours -= {parent.name for folder in folders for parent in folder.parents}
    ours |= {folder.name for folder in folders}
    gone: dict[str, TrtcheckError] = {}
    for name, golden in recorded.items():
        if name in present:
            continue
        place = _place_of(root, name, home)
        has_left = place and any(map(place.is_relative_to, folders)) and not os.path.lexists(place)
        if isinstance(golden, RecordError):
            gone[name] = golden
        elif golden.folder in ours or has_left:
            gone[name] = RecordError(
                f"It has a golden, but has vanished from {', '.join(map(str, folders))}. "
                f"Restore or rebuild it; if it is gone for good, delete {goldens.folder_of(root, name)}."
            )
    return gone
