"""Two engines of one name share a folder of goldens, so a recording first asks whose that is."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from trtcheck.checks.run import CheckRun
from trtcheck.config.discover import absolute
from trtcheck.config.emit import relative
from trtcheck.core import RecordError, nearby
from trtcheck.failures.failure import Failed
from trtcheck.store import goldens, origins, storage, writes
from trtcheck.store.goldens import Golden
from trtcheck.store.origins import Origin
from trtcheck.store.writes import Write


def claim(run: CheckRun, passes_golden: Callable[[], bool]) -> Write:
    """Gives what marks the folder as this engine's. It ends the check if the folder is another model's."""
    target, home = run.target, _home(run)
    new = Origin(
        relative(target.engine, home),
        run.session.engine_digest,
        run.session.reference_digest,
        run.session.pairing.precision.name,
    )
    golden = storage.unless_damaged(lambda: goldens.read_manifest(run.options.folders.golden, target.name))
    old = _origin(run, golden)
    if old and (other := _elsewhere(run, old)) and not _is_same_model(old, new) and not passes_golden():
        folder = nearby(goldens.folder_of(home, target.name))
        raise Failed(
            f"not recorded, since {folder} belongs to {nearby(other)}",
            f"Give one of them another name under {target.where()}, or another --trt-golden-dir.",
            f"If {nearby(target.engine)} takes its place, delete {folder}.",
        )
    return writes.origin(target.name, new)


def remark(run: CheckRun, golden: Golden) -> str:
    """Says so if another file has recorded the golden."""
    with contextlib.suppress(RecordError):
        if (old := _origin(run, golden)) and (other := _elsewhere(run, old)):
            return f"The golden is that of {nearby(other)}."
    return ""


def _home(run: CheckRun) -> Path:
    return absolute(run.options.golden_home or run.options.folders.golden)


def _origin(run: CheckRun, golden: Golden | None) -> Origin | None:
    """A golden with none knows only the name of its engine folder, which is then taken to lie beside this one."""
    target = run.target
    if (stored := origins.read(run.options.folders.golden, target.name)) or not golden:
        return stored
    path = target.folder.parent / golden.folder / relative(target.engine, target.folder)
    return Origin(relative(path, _home(run)), golden.engine_sha256, golden.onnx_sha256, golden.precision)


def _elsewhere(run: CheckRun, origin: Origin) -> Path | None:
    path = Path(os.path.normpath(_home(run) / origin.path))
    with contextlib.suppress(OSError, ValueError):
        if path.samefile(run.target.engine):
            return None
    return path


def _is_same_model(old: Origin, new: Origin) -> bool:
    """Tells whether it was only moved or rebuilt."""
    is_rebuilt = bool(new.onnx_sha256) and (old.onnx_sha256, old.precision) == (new.onnx_sha256, new.precision)
    return is_rebuilt or old.engine_sha256 == new.engine_sha256
