"""Engines that have a golden and are no longer there."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core.errors import RecordError, TrtcheckError
from trtcheck.records import golden as goldens
from trtcheck.records.golden import Golden
from trtcheck.records.storage import safe_name


def vanished(root: Path, targets: Mapping[str, Target], folders: Sequence[Path]) -> dict[str, TrtcheckError]:
    """Goldens that were recorded from other engine folders, or from one above these, are not missed."""
    recorded = goldens.recorded(root)
    present = set(targets) | set(map(safe_name, targets))
    ours = {golden.folder for name, golden in recorded.items() if name in present and isinstance(golden, Golden)}
    ours -= {parent.name for folder in folders for parent in folder.parents}
    ours |= {folder.name for folder in folders}
    gone: dict[str, TrtcheckError] = {}
    for name, golden in recorded.items():
        if name not in present and isinstance(golden, RecordError):
            gone[name] = golden
        elif name not in present and isinstance(golden, Golden) and golden.folder in ours:
            gone[name] = RecordError(
                f"It has a golden, but has vanished from {', '.join(map(str, folders))}. "
                f"Restore or rebuild it; if it is gone for good, delete {goldens.folder_of(root, name)}."
            )
    return gone
