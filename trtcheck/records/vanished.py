"""Engines that have a golden and are no longer there."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core.errors import RecordError, TrtcheckError
from trtcheck.records import golden as goldens
from trtcheck.records import origin
from trtcheck.records.golden import Golden
from trtcheck.records.storage import safe_name


def vanished(
    root: Path, targets: Mapping[str, Target], folders: Sequence[Path], home: Path | None = None
) -> dict[str, TrtcheckError]:
    """Goldens that were recorded from other engine folders, or from one above these, are not missed."""
    recorded = goldens.recorded(root)
    present = set(targets) | set(map(safe_name, targets))
    ours = {golden.folder for name, golden in recorded.items() if name in present and isinstance(golden, Golden)}
    ours -= {parent.name for folder in folders for parent in folder.parents}
    ours |= {folder.name for folder in folders}

    def has_left(name: str) -> bool:
        place = origin.place_of(root, name, home)
        return bool(place and any(map(place.is_relative_to, folders)) and not os.path.lexists(place))

    gone: dict[str, TrtcheckError] = {}
    for name, golden in recorded.items():
        if name in present:
            continue
        if isinstance(golden, RecordError):
            gone[name] = golden
        elif golden.folder in ours or has_left(name):
            gone[name] = RecordError(
                f"It has a golden, but has vanished from {', '.join(map(str, folders))}. "
                f"Restore or rebuild it; if it is gone for good, delete {goldens.folder_of(root, name)}."
            )
    return gone
